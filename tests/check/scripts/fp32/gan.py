"""A GAN with BCELoss, whose generator takes every second step."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
G = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)
D = nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1), nn.Sigmoid()).to(device)
criterion = nn.BCELoss()
opt_d = torch.optim.Adam(D.parameters(), lr=1e-3)
opt_g = torch.optim.Adam(G.parameters(), lr=1e-3)
ones, zeros = torch.ones(32, 1, device=device), torch.zeros(32, 1, device=device)

for step in range(16):
    real = 1 + 0.3 * torch.randn(32, 8, device=device)
    opt_d.zero_grad()
    criterion(D(real), ones).backward()  # the real half
    fake = G(torch.randn(32, 4, device=device))
    # The generator gets no gradient from this.
    loss_d = criterion(D(fake.detach()), zeros)
    loss_d.backward()
    opt_d.step()
    if step % 2 == 0:
        opt_g.zero_grad()
        loss_g = criterion(D(fake), ones)
        loss_g.backward()
        opt_g.step()
print("final", loss_d.item())
