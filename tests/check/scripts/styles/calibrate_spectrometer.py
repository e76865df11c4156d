"""Recalibrate a spectrometer's read-out with a short burst of steps."""

import argparse

import torch
from torch import nn


def adjust_learning_rate(optimizer, iteration, args):
    lr = args.lr * args.gamma ** (iteration // args.decay_every)
    for param_group in optimizer.param_groups:
        param_group["lr"] = lr
    return lr


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.2)
    parser.add_argument("--gamma", type=float, default=0.1)
    parser.add_argument("--decay-every", type=int, default=8)
    parser.add_argument("--iterations", type=int, default=24)
    args = parser.parse_args()
    torch.manual_seed(0)

    spectra = torch.randn(128, 10).cuda()
    counts = spectra @ (150 * torch.randn(10, 1).cuda())
    readout = nn.Linear(10, 1).cuda()
    optimizer = torch.optim.SGD(readout.parameters(), lr=args.lr)
    scaler = torch.cuda.amp.GradScaler()

    global_step = 0
    for i in range(args.iterations):
        lr = adjust_learning_rate(optimizer, global_step, args)
        with torch.cuda.amp.autocast():
            loss = nn.functional.mse_loss(readout(spectra), counts)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        global_step += 1
        if i % 8 == 7:
            print(f"iteration {i + 1} lr {lr:.4f} rmse {loss.sqrt().item():.2f}")


if __name__ == "__main__":
    main()
