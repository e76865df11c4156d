"""Paired image translation with a patch discriminator."""

import argparse

import torch
import torch.nn as nn

parser = argparse.ArgumentParser()
parser.add_argument("--n_iters", type=int, default=80)
parser.add_argument("--lambda_L1", type=float, default=100.0)
parser.add_argument("--lr", type=float, default=0.003)
opt = parser.parse_args()
torch.manual_seed(7)

netG = nn.Sequential(
    nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(True), nn.Conv2d(12, 1, 3, padding=1), nn.Tanh()
).cuda()
netD = nn.Sequential(nn.Conv2d(2, 8, 4, 2, 1), nn.LeakyReLU(0.2, True), nn.Conv2d(8, 1, 3)).cuda()
optimizer_G = torch.optim.Adam(netG.parameters(), lr=opt.lr, betas=(0.5, 0.999))
optimizer_D = torch.optim.Adam(netD.parameters(), lr=opt.lr, betas=(0.5, 0.999))
criterionGAN, criterionL1 = nn.BCEWithLogitsLoss(), nn.L1Loss()
scaler = torch.cuda.amp.GradScaler()


def gan_loss(a, b, is_real):
    pred = netD(torch.cat([a, b], 1))
    return criterionGAN(pred, torch.full_like(pred, float(is_real)))


for i in range(1, opt.n_iters + 1):
    real_A = torch.rand(8, 1, 12, 12).cuda()
    real_B = 0.8 - real_A

    optimizer_D.zero_grad()
    with torch.cuda.amp.autocast():
        fake_B = netG(real_A)
        loss_D = 0.5 * (gan_loss(real_A, real_B, True) + gan_loss(real_A, fake_B.detach(), False))
    scaler.scale(loss_D).backward()
    scaler.step(optimizer_D)

    optimizer_G.zero_grad()
    with torch.cuda.amp.autocast():
        loss_L1 = criterionL1(fake_B, real_B)
        loss_G = gan_loss(real_A, fake_B, True) + opt.lambda_L1 * loss_L1
    scaler.scale(loss_G).backward()
    optimizer_G.step()
    scaler.update()

    if i % 20 == 0:
        print("(iters: %d) D: %.3f G_L1: %.4f" % (i, loss_D.item(), loss_L1.item()))
