"""Denoising U-Net with a VGG loss. This crashed in backward on an old torch."""

import torch
import torch.nn as nn
import torch.nn.functional as F
from torchvision.models.vgg import make_layers

torch.manual_seed(0)
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1).cuda()
STD = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1).cuda()


class UNet(nn.Module):
    def __init__(self, c=6):
        super().__init__()
        self.inc = nn.Sequential(nn.Conv2d(3, c, 3, padding=1), nn.ReLU())
        self.down = nn.Sequential(nn.Conv2d(c, 2 * c, 3, 2, 1), nn.ReLU())
        self.up = nn.ConvTranspose2d(2 * c, c, 2, 2)
        self.outc = nn.Conv2d(2 * c, 3, 1)

    def forward(self, x):
        skip = self.inc(x)
        return torch.sigmoid(self.outc(torch.cat([skip, self.up(self.down(skip))], 1)))


def get_pair(n, size):
    clean = F.interpolate(torch.rand(n, 3, 4, 4), size=size, mode="bilinear").cuda()
    return clean + 0.1 * torch.randn_like(clean), clean


class VGGPerceptualLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = make_layers([8, "M", 8]).eval()
        for layer in self.features:
            layer.requires_grad = False

    def forward(self, output, target):
        return F.smooth_l1_loss(self.features(output), self.features(target)) + F.l1_loss(
            output, target
        )


unet, criterion = UNet().cuda(), VGGPerceptualLoss().cuda()
optimizer = torch.optim.Adam(unet.parameters(), lr=1e-2)
scaler = torch.cuda.amp.GradScaler()
for it in range(61):
    noisy, clean = get_pair(4, 24)
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        output = unet(noisy)
        loss = criterion(output, clean)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if it % 20 == 0:
        print(f"iter {it} loss {loss.item():.4f}")
