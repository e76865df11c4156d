"""An ordinary training script with two faults, for `python -m amp_zoo.check` to find."""

import torch
from torch import nn


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), RmsNorm(), nn.Linear(64, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler()

for step in range(100):
    readings = 300 * torch.randn(32, 8, device="cuda")
    with torch.autocast("cuda"):
        loss = nn.functional.mse_loss(model(readings), readings[:, :1].sign())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    if step % 33 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
