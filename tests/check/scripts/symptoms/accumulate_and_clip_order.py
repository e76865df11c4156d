"""Accumulation and clipping with AMP. It learns in fp32, and not with the scaler."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.cuda.amp.GradScaler()
centres, accumulation_steps = torch.randn(4, 12), 4

for i in range(200):
    labels = torch.randint(4, (16,))
    inputs = centres[labels] + torch.randn(16, 12)
    with torch.cuda.amp.autocast():
        loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
    scaler.scale(loss / accumulation_steps).backward()
    if (i + 1) % accumulation_steps == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if (i + 1) % 50 == 0:
        print(f"batch {i + 1} loss {loss.item():.4f}")
