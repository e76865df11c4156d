"""Enhance audio with a waveform loss first, and a spectral loss later."""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn


class SpectralLoss(nn.Module):
    def __init__(self, n_fft=16):
        super().__init__()
        phase = 2 * math.pi * torch.arange(1, 8)[:, None] * torch.arange(n_fft) / n_fft
        self.register_buffer("basis", torch.cat([phase.cos(), phase.sin()])[:, None] / 4)

    def magnitude(self, wave):
        re, im = F.conv1d(wave, self.basis, stride=8).chunk(2, dim=1)
        return torch.sqrt(re * re + im * im + 1e-9)

    def forward(self, wave, reference):
        return F.l1_loss(self.magnitude(wave), self.magnitude(reference))


def get_clips(n=8, length=128):
    clean = torch.sin(torch.arange(length) * (0.2 + 0.4 * torch.rand(n, 1, 1)))
    mask = (torch.arange(length) < torch.randint(64, length, (n, 1, 1))).float()
    noisy = clean + 0.2 * torch.randn_like(clean)
    return (noisy * mask).cuda(), (clean * mask).cuda()


def train(a):
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Conv1d(1, 12, 7, padding=3, bias=False),
        nn.LeakyReLU(0.1),
        nn.Conv1d(12, 1, 7, padding=3, bias=False),
    ).cuda()
    spectral_loss = SpectralLoss().cuda()
    optim_g = torch.optim.AdamW(generator.parameters(), 5e-4, betas=(0.8, 0.99))
    scaler = torch.cuda.amp.GradScaler(enabled=a.fp16_run)
    for steps in range(1, a.training_steps + 1):
        noisy, clean = get_clips()
        with torch.cuda.amp.autocast(enabled=a.fp16_run):
            y_hat = generator(noisy)
            loss = wave_error = F.l1_loss(y_hat, clean)
            if steps > a.spectral_start:
                loss = loss + spectral_loss(y_hat, clean)
        optim_g.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optim_g)
        scaler.update()
        if steps % 25 == 0:
            print(
                f"Steps : {steps}, Wave Error : {wave_error.item():.4f}, scale {scaler.get_scale():g}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--training_steps", type=int, default=100)
    parser.add_argument("--spectral_start", type=int, default=20)
    parser.add_argument("--no_fp16", dest="fp16_run", action="store_false")
    train(parser.parse_args())
