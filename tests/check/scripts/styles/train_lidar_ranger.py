"""Classify lidar returns. Ranges come in millimetres, so the stem stays in fp32."""

import argparse

import torch
import torch.nn as nn


class Ranger(nn.Module):
    def __init__(self, beams=12, classes=4):
        super().__init__()
        self.stem = nn.Linear(beams, 32)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, classes))

    def forward(self, ranges):
        with torch.cuda.amp.autocast(enabled=False):
            x = self.norm(self.stem(ranges.float()))
        return self.head(x)


def run_iter(model, batch, optimizer, scaler):
    ranges, labels = (t.cuda() for t in batch)
    optimizer.zero_grad()
    with torch.cuda.amp.autocast():
        loss = nn.functional.cross_entropy(model(ranges), labels)
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return loss.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--max-iter", type=int, default=80)
    args = parser.parse_args()
    torch.manual_seed(0)
    scenes = 5_000 + 85_000 * torch.rand(4, 12)
    model = Ranger().cuda()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    scaler = torch.cuda.amp.GradScaler()
    for it in range(1, args.max_iter + 1):
        labels = torch.randint(4, (48,))
        loss = run_iter(
            model, (scenes[labels] + 8_000 * torch.randn(48, 12), labels), optimizer, scaler
        )
        if it % 20 == 0:
            print(f"Iter [{it}/{args.max_iter}] loss: {loss:.4f}")


if __name__ == "__main__":
    main()
