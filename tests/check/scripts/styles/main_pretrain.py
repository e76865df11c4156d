"""Masked-patch pretraining."""

import argparse
import math
import sys

import torch
import torch.nn as nn


class NativeScalerWithGradNormCount:
    def __init__(self):
        self._scaler = torch.cuda.amp.GradScaler()

    def __call__(self, loss, optimizer, parameters=None, update_grad=True):
        self._scaler.scale(loss).backward()
        if not update_grad:
            return None
        self._scaler.unscale_(optimizer)
        norm = torch.norm(torch.stack([torch.norm(p.grad.detach()) for p in parameters]))
        self._scaler.step(optimizer)
        self._scaler.update()
        return norm


class MaskedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(48, 64), nn.LayerNorm(64), nn.GELU())
        self.decoder_pred = nn.Linear(64, 48)

    def forward(self, patches, mask_ratio):
        mask = (torch.rand_like(patches[..., :1]) < mask_ratio).float()
        pred = self.decoder_pred(self.encoder((patches * (1 - mask)).flatten(1))).view_as(patches)
        return ((pred - patches) ** 2 * mask).sum() / len(patches)


def adjust_learning_rate(optimizer, epoch, args):
    if epoch < args.warmup_epochs:
        lr = args.lr * epoch / args.warmup_epochs
    else:
        progress = (epoch - args.warmup_epochs) / (args.epochs - args.warmup_epochs)
        lr = args.lr * 0.5 * (1.0 + math.cos(math.pi * progress))
    for param_group in optimizer.param_groups:
        param_group["lr"] = lr


def main(args):
    torch.manual_seed(0)
    data = (6 * torch.randn(1024, 2) @ torch.randn(2, 48)).view(-1, 8, 6)
    loader = torch.utils.data.DataLoader(
        data, 32, shuffle=True, num_workers=1, pin_memory=True, persistent_workers=True
    )
    model = MaskedAutoencoder().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95))
    loss_scaler = NativeScalerWithGradNormCount()
    for epoch in range(args.epochs):
        for data_iter_step, samples in enumerate(loader):
            if data_iter_step % args.accum_iter == 0:
                adjust_learning_rate(optimizer, data_iter_step / len(loader) + epoch, args)
            with torch.cuda.amp.autocast():
                loss = model(samples.to(args.device, non_blocking=True), mask_ratio=0.5)
            loss_value = loss.item()
            if not math.isfinite(loss_value):
                print("Loss is {}, stopping training".format(loss_value))
                sys.exit(1)
            loss /= args.accum_iter
            update = (data_iter_step + 1) % args.accum_iter == 0
            loss_scaler(loss, optimizer, parameters=model.parameters(), update_grad=update)
            if update:
                optimizer.zero_grad()
            torch.cuda.synchronize()
        memory = torch.cuda.max_memory_allocated() / 2**20
        print(f"Epoch: [{epoch}] loss: {loss_value:.4f} max mem: {memory:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", default=8, type=int)
    parser.add_argument("--warmup_epochs", default=2, type=int)
    parser.add_argument("--accum_iter", default=2, type=int)
    parser.add_argument("--lr", default=1e-2, type=float)
    parser.add_argument("--device", default="cuda")
    main(parser.parse_args())
