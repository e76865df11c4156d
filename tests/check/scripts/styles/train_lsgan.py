"""A least-squares GAN."""

import argparse

import torch
import torch.nn as nn

parser = argparse.ArgumentParser()
parser.add_argument("--niter", type=int, default=200)
parser.add_argument("--nz", type=int, default=4)
opt = parser.parse_args()
torch.manual_seed(5)
device = torch.device("cuda:0")

netG = nn.Sequential(nn.Linear(opt.nz, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
netD = nn.Sequential(
    nn.utils.spectral_norm(nn.Linear(2, 32)), nn.LeakyReLU(0.2), nn.Linear(32, 1)
).to(device)
optimizerD = torch.optim.Adam(netD.parameters(), lr=6e-3, betas=(0.5, 0.999))
optimizerG = torch.optim.Adam(netG.parameters(), lr=1.5e-3, betas=(0.5, 0.999))
criterion = nn.MSELoss()
scaler = torch.cuda.amp.GradScaler()
centre = torch.tensor([1.5, -1.0], device=device)
ones, zeros = torch.ones(64, 1, device=device), torch.zeros(64, 1, device=device)

for i in range(opt.niter + 1):
    netD.zero_grad()
    with torch.cuda.amp.autocast():
        errD_real = criterion(netD(centre + 0.5 * torch.randn(64, 2, device=device)), ones)
    scaler.scale(errD_real).backward()
    with torch.cuda.amp.autocast():
        fake = netG(torch.randn(64, opt.nz, device=device))
        errD_fake = criterion(netD(fake.detach()), zeros)
    scaler.scale(errD_fake).backward()
    scaler.step(optimizerD)

    netG.zero_grad()
    with torch.cuda.amp.autocast():
        errG = criterion(netD(fake), ones)
    scaler.scale(errG).backward()
    scaler.step(optimizerG)
    scaler.update()

    if i % 50 == 0:
        gap = (fake.detach().float().mean(0) - centre).norm().item()
        print(
            "[%d/%d] Loss_D: %.4f Loss_G: %.4f gap: %.3f"
            % (i, opt.niter, (errD_real + errD_fake).item(), errG.item(), gap)
        )
