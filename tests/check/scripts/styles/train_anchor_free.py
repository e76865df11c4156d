"""Train a detector, with warm-up, growing accumulation and an EMA."""

import argparse
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn


class ModelEMA:
    def __init__(self, model, decay=0.9999, tau=200):
        self.ema = deepcopy(model).eval().requires_grad_(False)
        self.updates = 0
        self.decay = lambda x: decay * (1 - math.exp(-x / tau))

    def update(self, model):
        self.updates += 1
        d, msd = self.decay(self.updates), model.state_dict()
        for k, v in self.ema.state_dict().items():
            if v.dtype.is_floating_point:
                v *= d
                v += (1 - d) * msd[k].detach()


def load_batch(n):
    cells = (torch.rand(n, 1, 4, 4) < 0.3).float()
    imgs = 100 * nn.functional.interpolate(cells, scale_factor=2) + 150 * torch.rand(n, 3, 8, 8)
    return imgs.to(torch.uint8).cuda(), cells.cuda()


@torch.no_grad()
def validate(model, imgs, cells):
    pred = deepcopy(model).half()(imgs.half() / 255).float()
    return ((pred > 0) == cells.bool()).float().mean().item()


def train(opt):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 2, 2, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 1, 1)
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.937, nesterov=True)
    lf = lambda x: (1 - x / opt.epochs) * 0.9 + 0.1  # noqa: E731
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_lambda=lf)
    ema, scaler = ModelEMA(model), torch.cuda.amp.GradScaler(enabled=True)
    val_set, nb, nw, last_opt_step = load_batch(64), 50, 60, -1
    for epoch in range(opt.epochs):
        mloss = torch.zeros(1, device="cuda")
        for i in range(nb):
            ni = i + nb * epoch
            if ni <= nw:
                accumulate = max(1, np.interp(ni, [0, nw], [1, 32 / opt.batch_size]).round())
                for x in optimizer.param_groups:
                    x["lr"] = float(np.interp(ni, [0, nw], [0.0, x["initial_lr"] * lf(epoch)]))
            imgs, targets = load_batch(opt.batch_size)
            with torch.cuda.amp.autocast(True):
                loss = nn.functional.binary_cross_entropy_with_logits(
                    model(imgs.float() / 255), targets
                )
            scaler.scale(loss * opt.batch_size).backward()
            if ni - last_opt_step >= accumulate:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=10.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                ema.update(model)
                last_opt_step = ni
            mloss = (mloss * i + loss.detach()) / (i + 1)
        scheduler.step()
        print(
            f"{epoch + 1}/{opt.epochs} obj {mloss.item():.4f} accuracy {validate(ema.ema, *val_set):.3f}"
        )
        Path(opt.project).mkdir(parents=True, exist_ok=True)
        torch.save(
            {"epoch": epoch, "ema": deepcopy(ema.ema).half().state_dict()},
            Path(opt.project) / "last.pt",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--project", default="runs/anchor_free")
    train(parser.parse_args())
