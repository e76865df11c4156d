"""Predict distances in millimetres from image features, through their logarithm."""

import argparse
import copy

import torch
from torch import nn


class DepthHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, 32), nn.ELU(), nn.Linear(32, 1))

    def forward(self, features):
        return torch.exp(self.layers(features) + 10.5)


@torch.inference_mode()
def evaluate(model, features, depth, half=True):
    model = copy.deepcopy(model).eval()
    if half:
        model, features = model.half(), features.half()
    pred = model(features).float()
    return ((pred - depth).abs() / depth).mean().item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    features = torch.randn(768, 12).cuda()
    depth = torch.exp(10.5 + features @ torch.randn(12, 1).cuda() / 4)
    model = DepthHead().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scaler = torch.amp.GradScaler("cuda")
    for epoch in range(args.epochs):
        for x, d in zip(features[:640].split(40), depth[:640].split(40)):
            with torch.amp.autocast("cuda"):
                loss = (model(x).log() - d.log()).pow(2).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        abs_rel = evaluate(model, features[640:], depth[640:])
        print(f"epoch {epoch} loss {loss.item():.4f} abs_rel {abs_rel:.4f}")


if __name__ == "__main__":
    main()
