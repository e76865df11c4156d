"""Train a one-stage detector, with warm-up and an EMA of the weights."""

import argparse
import math
from copy import deepcopy

import numpy as np
import torch
import torch.nn as nn
from torch.cuda import amp


class ModelEMA:
    def __init__(self, model, decay=0.998, tau=3):
        self.ema = deepcopy(model).eval()
        self.ema.to(torch.bfloat16)
        self.updates = 0
        self.decay = lambda x: decay * (1 - math.exp(-x / tau))
        for p in self.ema.parameters():
            p.requires_grad_(False)

    def update(self, model):
        self.updates += 1
        d = self.decay(self.updates)
        msd = model.state_dict()
        for k, v in self.ema.state_dict().items():
            if v.dtype.is_floating_point:
                v.copy_(d * v.float() + (1 - d) * msd[k].detach())


def load_batch(n):
    cells = (torch.rand(n, 1, 4, 4) < 0.3).float()
    imgs = nn.functional.interpolate(cells, scale_factor=2) + 0.3 * torch.randn(n, 3, 8, 8)
    return imgs.cuda(), cells.cuda()


def train(opt):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.SiLU(), nn.Conv2d(8, 1, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=opt.lr0, momentum=0.937, nesterov=True)
    ema, scaler, BCEobj = ModelEMA(model), amp.GradScaler(), nn.BCEWithLogitsLoss()
    val_imgs, val_cells = load_batch(64)
    nb, nw = 200, 100
    for epoch in range(opt.epochs):
        for i in range(nb):
            ni = i + nb * epoch
            if ni <= nw:
                for x in optimizer.param_groups:
                    x["lr"] = float(np.interp(ni, [0, nw], [0.0, opt.lr0]))
                    x["momentum"] = float(np.interp(ni, [0, nw], [0.8, 0.937]))
            imgs, targets = load_batch(8)
            with amp.autocast():
                loss = BCEobj(model(imgs), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            ema.update(model)
        with torch.no_grad(), amp.autocast():
            val = BCEobj(ema.ema(val_imgs), val_cells)
        print(f"{epoch + 1}/{opt.epochs} obj_loss {loss.item():.4f} ema val_loss {val.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr0", type=float, default=0.01)
    train(parser.parse_args())
