"""Lift 2D joints to 3D."""

import argparse

import torch
import torch.nn as nn
import torch.optim as optim


class LinearModel(nn.Module):
    def __init__(self, joints=8, size=64):
        super().__init__()
        self.w1 = nn.Linear(2 * joints, size)
        self.block = nn.Sequential(nn.Linear(size, size), nn.ReLU())
        self.w2 = nn.Linear(size, 3 * joints)

    def forward(self, x):
        y = self.w1(x).relu()
        return self.w2(y + self.block(y))


def train(batches, model, optimizer, scaler):
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        with torch.autocast(device_type="cuda", dtype=torch.float16):
            outputs = model(inputs.cuda(non_blocking=True))
            loss = (outputs - targets.cuda(non_blocking=True)).pow(2).sum(1).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

        losses.append(loss.item())
        optimizer.step()
    return sum(losses) / len(losses)


def main(opt):
    torch.manual_seed(0)
    poses = torch.randn(640, 5) @ torch.randn(5, 24)
    batches = list(zip(poses[:, :16].split(32), poses.split(32)))
    model = LinearModel().cuda()
    optimizer = optim.Adam(model.parameters(), lr=opt.lr)
    scaler = torch.amp.GradScaler()
    for epoch in range(opt.epochs):
        print(
            ">>> epoch: {} | loss: {:.4f}".format(
                epoch + 1, train(batches, model, optimizer, scaler)
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args())
