"""A residual MLP for tabular data."""

import argparse

import torch
import torch.nn as nn


class ResNet(nn.Module):
    def __init__(self, d_in, d=48, n_blocks=2):
        super().__init__()
        self.first = nn.Linear(d_in, d)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(d), nn.Linear(d, d), nn.ReLU(), nn.Linear(d, d))
            for _ in range(n_blocks)
        )
        self.head = nn.Linear(d, 2)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--no-amp", dest="amp", action="store_false")
    args = parser.parse_args()
    torch.manual_seed(0)
    X = torch.randn(640, 10, device="cuda")
    Y = (X[:, 0] * X[:, 1] > 0).long()
    model = ResNet(10).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scaler = torch.cuda.amp.GradScaler(enabled=args.amp)
    for epoch in range(6):
        for x, y in zip(X.split(64), Y.split(64)):
            optimizer.zero_grad()
            torch.cuda.amp.autocast(enabled=args.amp)
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(f"(epoch) {epoch} (loss) {loss.item():.4f} (logits) {logits.dtype}")


if __name__ == "__main__":
    main()
