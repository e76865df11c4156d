"""Self-training with two backward passes, an EMA teacher and class prototypes."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


class Trainer:
    def __init__(self, device):
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.prototypes = torch.eye(4, device=device)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)

    def step(self, source, labels, target):
        source_loss = F.cross_entropy(self.net(source), labels)
        source_loss.backward()
        with torch.no_grad():
            features = self.teacher(target)
            soft_labels = (features @ self.prototypes.T).softmax(1)
        target_loss = 0.1 * F.cross_entropy(self.net(target), soft_labels)
        target_loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

        means = soft_labels.T @ features / soft_labels.sum(0)[:, None]
        self.prototypes = 0.99 * self.prototypes + 0.01 * means
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.05)
        return source_loss.item()


device = "cuda" if torch.cuda.is_available() else "cpu"
trainer = Trainer(device)
for _ in range(30):
    source = torch.randn(256, 16, device=device)
    loss = trainer.step(source, source[:, :4].argmax(1), 0.5 * torch.randn_like(source))
print("final", loss)
