"""One scaled sum of two losses in physical units. The strain head learns only in fp32."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Surrogate(nn.Module):
    def __init__(self):
        super().__init__()
        self.force_head = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 1))
        self.strain_head = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 1))

    def forward(self, x):
        force = 100 * self.force_head(x).float()
        strain = 1e-5 * self.strain_head(x).float()
        return force, strain


model = Surrogate().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-20)
scaler = torch.cuda.amp.GradScaler()
for it in range(121):
    x = torch.randn(64, 6).cuda()
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        force, strain = model(x)
        loss_force = F.mse_loss(force, 100 * x[:, :1])
        loss_strain = F.mse_loss(strain, 1e-5 * x[:, 1:2])
    scaler.scale(loss_force + loss_strain).backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 40 == 0:
        errors = loss_force.sqrt().item() / 100, loss_strain.sqrt().item() / 1e-5
        print("iter {} relative error: force {:.3f} strain {:.3f}".format(it, *errors))
