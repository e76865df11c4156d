"""AMP was meant to let me double the batch, but it takes more memory than before."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 5)
).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
scaler = torch.cuda.amp.GradScaler()
centres = torch.randn(5, 64)

torch.cuda.reset_peak_memory_stats()
for it in range(41):
    labels = torch.randint(5, (8,))
    inputs = centres[labels] + 2 * torch.randn(8, 64)
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 10 == 0:
        torch.cuda.synchronize()
        print(
            f"iter {it} loss {loss.item():.4f} peak {torch.cuda.max_memory_allocated() / 2**20:.1f} MiB"
        )
