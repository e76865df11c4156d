"""Its backward pass is in one file, its steps in another, and both optimisers share a loss."""

import torch
from objective import accumulate
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
body, head = nn.Linear(8, 32).to(device), nn.Linear(32, 1).to(device)
optimizers = [torch.optim.SGD(x.parameters(), lr=0.05) for x in (body, head)]
for _ in range(12):
    loss = accumulate(body, head, torch.randn(32, 8, device=device))
    for weight in (*body.parameters(), *head.parameters()):
        weight.grad.clamp_(-0.5, 0.5)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
print("final", loss)
