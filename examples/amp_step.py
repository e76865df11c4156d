"""One mixed-precision (AMP) training step, done right, in plain PyTorch. Copy what you need.

    python examples/amp_step.py

It shows loss scaling, gradient accumulation, clipping, a learning-rate schedule that waits out
skipped steps, an fp32 island, and saving the scaler. It runs in seconds, with or without a GPU.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

MAX_GRADIENT_NORM = 1.0


class RmsNorm(nn.Module):
    """Scales features to a mean square of 1. An fp32 island: it must not run in half precision."""

    def forward(self, x):
        # fp16 ends at 65,504, so x * x is inf for any x above 256. An island takes two things:
        # half inputs cast back up, which autocast does not do for you, and autocast off, so that
        # no op inside casts them down again.
        with torch.autocast(x.device.type, enabled=False):
            x = x.float()
            return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        # The weights stay fp32. Never call .half() on a model that you train: autocast makes half
        # copies for each matmul, and the small updates go into the fp32 originals.
        self.net = nn.Sequential(nn.Linear(2, 32), RmsNorm(), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, inputs, targets):
        return nn.functional.mse_loss(self.net(inputs), targets)


def make_batch(size, device):
    """Return synthetic points with coordinates in the thousands, and the cosine of their angle."""
    points = 1000 * torch.randn(size, 2, device=device)
    return points, points[:, :1] / points.norm(dim=1, keepdim=True)


def train_step(model, optimizer, scheduler, scaler, micro_batches):
    """Update the model once, from several micro-batches. Return False if the step was skipped."""
    optimizer.zero_grad()
    for inputs, targets in micro_batches:
        # Only the forward pass and the loss go inside autocast.
        with torch.autocast(inputs.device.type, torch.float16):
            loss = model(inputs, targets) / len(micro_batches)
        # Gradients under 3e-8 are 0 in fp16, so the loss is multiplied by the scale first. The
        # scale must stay the same while gradients accumulate: no unscale_ or update in this loop.
        scaler.scale(loss).backward()

    # Divide the gradients by the scale before clipping them. The other way round, they would be
    # clipped to 1 and then divided, which leaves an update 65,536 times too small.
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)

    # If a gradient is inf or NaN, step() does nothing, and update() halves the scale. A few such
    # steps are normal, at the start and whenever the scale has doubled.
    scale_before = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    was_applied = scaler.get_scale() >= scale_before

    # The schedule moves only with the weights, or skipped steps would use up its warm-up.
    if was_applied:
        scheduler.step()
    return was_applied


def build(device, initial_scale=2.0**16):
    """Return all that has state. Each of the four belongs in a checkpoint."""
    model = Regressor().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99),
        # This is for fp16. With torch.bfloat16 in the autocast block you need no scaler. But then
        # nothing skips a NaN step: check that the norm which clip_grad_norm_ returns is finite.
        "scaler": torch.amp.GradScaler(device, init_scale=initial_scale),
    }


def save(parts, path):
    # Without the scaler's state, a resumed run would skip steps until it found its scale again.
    torch.save({name: part.state_dict() for name, part in parts.items()}, path)


def load(parts, path):
    for name, state in torch.load(path, map_location="cpu", weights_only=True).items():
        parts[name].load_state_dict(state)


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = build(device, initial_scale=2.0**22)  # too high on purpose, to show skipped steps
    for step in range(300):
        micro_batches = [make_batch(32, device), make_batch(32, device)]
        if not train_step(**parts, micro_batches=micro_batches):
            print(f"step {step}: skipped, and the scale is now {parts['scaler'].get_scale():g}")
        if step == 150:  # stop, and go on from a checkpoint
            with tempfile.TemporaryDirectory() as folder:
                save(parts, Path(folder, "checkpoint.pt"))
                parts = build(device)
                load(parts, Path(folder, "checkpoint.pt"))

    # Evaluation can use autocast too. It has no backward pass, so it needs no scaler.
    with torch.no_grad(), torch.autocast(device, torch.float16):
        error = parts["model"](*make_batch(1000, device)).item()
    print(f"mean squared error: {error:.4f}, where predicting 0 gives 0.5")
    return error


if __name__ == "__main__":
    main()
