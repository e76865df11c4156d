"""Fit the distance from a machined surface to its drawing, in metres."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


def get_args():
    p = argparse.ArgumentParser()
    p.add_argument("--precision", default="fp16", choices=["fp32", "fp16", "bf16"])
    p.add_argument("--amp", action="store_true")
    p.add_argument("--points", type=int, default=2048)
    p.add_argument("--iters", type=int, default=120)
    p.add_argument("--tolerance", type=float, default=2e-3)
    return p.parse_args()


def main():
    args = get_args()
    torch.manual_seed(0)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[args.precision]
    field = nn.Sequential(
        nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    ).cuda()
    optimizer = torch.optim.Adam(field.parameters(), lr=1e-2, betas=(0.9, 0.99), eps=1e-15)
    scaler = torch.cuda.amp.GradScaler(enabled=args.amp)
    for it in range(1, args.iters + 1):
        xyz = torch.rand(args.points, 3, device="cuda") * 2 - 1
        gap = args.tolerance * (xyz[:, :1] * xyz[:, 1:2] + 0.5 * torch.sin(2 * xyz[:, 2:]))
        with torch.autocast("cuda", dtype=dtype, enabled=dtype != torch.float32):
            predicted = field(xyz).float() * args.tolerance
            loss = F.mse_loss(predicted, gap)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if it % 30 == 0:
            print(f"it {it}: rms error {loss.sqrt().item() * 1e6:.1f} um")


if __name__ == "__main__":
    main()
