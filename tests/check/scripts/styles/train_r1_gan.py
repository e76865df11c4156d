"""A non-saturating GAN with R1 regularisation."""

import torch
from torch import autograd, nn
from torch.cuda.amp import GradScaler, autocast
from torch.nn import functional as F


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 32), nn.LeakyReLU(0.2), nn.Linear(32, n_out))


class Trainer:
    def __init__(self, r1_gamma=1.0):
        self.G, self.D = mlp(4, 2).cuda(), mlp(2, 1).cuda()
        self.g_optim = torch.optim.Adam(self.G.parameters(), 3e-3, betas=(0.0, 0.99))
        self.d_optim = torch.optim.Adam(self.D.parameters(), 6e-3, betas=(0.0, 0.99))
        self.g_scaler, self.d_scaler = GradScaler(), GradScaler()
        self.r1_gamma = r1_gamma

    def d_r1_loss(self, real_pred, real):
        (grad_real,) = autograd.grad(
            outputs=self.d_scaler.scale(real_pred.float().mean()), inputs=real, create_graph=True
        )
        grad_real = grad_real * len(real)
        return grad_real.pow(2).sum(1).mean()

    def d_step(self, real):
        real.requires_grad = True
        with autocast():
            real_pred = self.D(real)
            fake_pred = self.D(self.G(torch.randn(len(real), 4, device="cuda")).detach())
            d_loss = F.softplus(-real_pred).mean() + F.softplus(fake_pred).mean()
        d_loss = d_loss + self.r1_gamma / 2 * self.d_r1_loss(real_pred, real)
        self.d_optim.zero_grad()
        self.d_scaler.scale(d_loss).backward()
        self.d_scaler.step(self.d_optim)
        self.d_scaler.update()
        return d_loss.item()

    def g_step(self, n):
        with autocast():
            fake = self.G(torch.randn(n, 4, device="cuda"))
            g_loss = F.softplus(-self.D(fake)).mean()
        self.g_optim.zero_grad()
        self.g_scaler.scale(g_loss).backward()
        self.g_scaler.step(self.g_optim)
        self.g_scaler.update()
        return fake.detach().float()


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer, centre = Trainer(), torch.tensor([2.0, -1.0]).cuda()
    for idx in range(1, 161):
        d = trainer.d_step(centre + 0.5 * torch.randn(128, 2, device="cuda"))
        fake = trainer.g_step(128)
        if idx % 40 == 0:
            print(f"{idx}: d {d:.3f}; distance of the means {(fake.mean(0) - centre).norm():.3f}")
