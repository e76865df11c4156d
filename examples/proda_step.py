"""An AMP step with several backward passes, an EMA teacher and prototypes, in plain PyTorch.

    python examples/proda_step.py

This is the shape of ProDA's self-training (Zhang et al., 2021), on synthetic 2-D points so that it
runs in seconds. Read amp_step.py first. Three things are new here:

1. Each backward pass is scaled, but the optimiser steps and the scaler updates only once.
2. The teacher and the prototypes are fp32. In fp16, their small moves would round away.
3. They move only after a step that was applied. So do the BatchNorm statistics.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

CLASSES, FEATURES = 3, 16
TURN = 0.85  # the angle by which the target domain is rotated, in radians
MOMENTUM = 0.99  # of the teacher and of the prototypes


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, FEATURES), nn.BatchNorm1d(FEATURES), nn.ReLU())
        self.head = nn.Linear(FEATURES, CLASSES)

    def forward(self, points):
        features = self.body(points)
        return features, self.head(features)


class ProDA(nn.Module):
    """A student, its exponential moving average (EMA), and each class's mean feature."""

    def __init__(self):
        super().__init__()
        self.student = Classifier()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        self.register_buffer("prototypes", torch.zeros(CLASSES, FEATURES))

    def source_loss(self, points, labels):
        _, logits = self.student(points)
        return F.cross_entropy(logits, labels)

    def target_loss(self, points, pseudo_labels):
        _, logits = self.student(points)
        return 0.5 * F.cross_entropy(logits, pseudo_labels)

    @torch.no_grad()
    def pseudo_label(self, points):
        """Label points by the teacher, each class weighted by how near its prototype is."""
        features, logits = self.teacher(points)
        # An fp32 island: |f|² − 2 f·η + |η|² is a small difference of large numbers. In half, its
        # rounding would change which prototype is the nearest.
        with torch.autocast(points.device.type, enabled=False):
            features = features.float()
            squares = (features * features).sum(1, keepdim=True) - 2 * features @ self.prototypes.T
            distances = (squares + (self.prototypes * self.prototypes).sum(1)).clamp(min=0).sqrt()
            return features, (logits.float().log_softmax(1) - distances).argmax(1)

    @torch.no_grad()
    def update_averages(self, features, pseudo_labels):
        """Move the prototypes toward this batch's class means, and update the teacher."""
        members = F.one_hot(pseudo_labels, CLASSES).T.float()
        counts = members.sum(1, keepdim=True)
        moved = self.prototypes.lerp(members @ features / counts.clamp(min=1), 1 - MOMENTUM)
        self.prototypes.copy_(moved.where(counts > 0, self.prototypes))
        for average, weight in zip(
            self.teacher.parameters(), self.student.parameters(), strict=True
        ):
            average.lerp_(weight, 1 - MOMENTUM)
        copy_buffers(self.teacher, self.student.buffers())


@torch.no_grad()
def copy_buffers(network, values):
    for buffer, value in zip(network.buffers(), values, strict=True):
        buffer.copy_(value)


def train_step(model, optimizer, scaler, source, labels, target):
    """Learn from labelled source and unlabelled target points. Return False on a skipped step."""
    device_type = source.device.type
    # BatchNorm updates its statistics in forward, before anyone knows if the step will be skipped.
    statistics_before = [buffer.clone() for buffer in model.student.buffers()]
    optimizer.zero_grad()

    # First pass. backward() frees its graph, so the two passes never take memory together.
    with torch.autocast(device_type, torch.float16):
        loss = model.source_loss(source, labels)
    scaler.scale(loss).backward()

    # Second pass, with the same scale. Its gradients add to the first's; no retain_graph is needed.
    with torch.autocast(device_type, torch.float16):
        features, pseudo_labels = model.pseudo_label(target)
        loss = model.target_loss(target, pseudo_labels)
    scaler.scale(loss).backward()

    # One step and one update. The scale falls exactly when step() has skipped.
    scale_before = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    was_applied = scaler.get_scale() >= scale_before

    # A skipped step's features may hold inf or NaN, and an average would never lose them again.
    if was_applied:
        model.update_averages(features, pseudo_labels)
    else:
        copy_buffers(model.student, statistics_before)
    return was_applied


def make_points(count, turn, device):
    """Return points in three clusters around a circle, and their labels."""
    labels = torch.randint(CLASSES, (count,), device=device)
    angles = labels * 2 * torch.pi / CLASSES + turn
    centres = 2 * torch.stack([angles.cos(), angles.sin()], dim=1)
    return centres + 0.4 * torch.randn(count, 2, device=device), labels


def warm_up(model, optimizer, device):
    """Train on the source alone, in fp32, so that the first pseudo-labels are of some use."""
    for _ in range(50):
        optimizer.zero_grad()
        model.source_loss(*make_points(64, 0.0, device)).backward()
        optimizer.step()
    model.teacher.load_state_dict(model.student.state_dict())


def target_accuracy(model, device):
    points, labels = make_points(2000, TURN, device)
    _, logits = model.teacher(points)
    return (logits.argmax(1) == labels).float().mean().item()


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ProDA().to(device)
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.05, momentum=0.9)
    warm_up(model, optimizer, device)
    before = target_accuracy(model, device)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**22)  # too high, to show skipped steps
    for step in range(400):
        source, labels = make_points(64, 0.0, device)
        target, _ = make_points(64, TURN, device)  # its labels are not used
        if not train_step(model, optimizer, scaler, source, labels, target):
            print(f"step {step}: skipped, and the scale is now {scaler.get_scale():g}")

    after = target_accuracy(model, device)
    print(f"accuracy on the target: {before:.1%} after the warm-up, and {after:.1%} at the end")
    return before, after


if __name__ == "__main__":
    main()
