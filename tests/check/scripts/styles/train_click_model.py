"""Click-through model. Reports calibration: predicted clicks over observed clicks."""

import torch
from torch import nn


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, val, n=1):
        self.sum += val * n
        self.count += n

    @property
    def avg(self):
        return float(self.sum) / self.count


def main():
    torch.manual_seed(0)
    device = torch.device("cuda:0")
    truth = torch.randn(16, 1, device=device) / 4
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    predicted, observed = AverageMeter(), AverageMeter()
    for it in range(1, 701):
        x = torch.randn(64, 16, device=device)
        clicks = (torch.rand(64, 1, device=device) < torch.sigmoid(x @ truth)).float()
        with torch.autocast(device.type, dtype=torch.bfloat16):
            logits = model(x)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        predicted.update(logits.detach().sigmoid().mean(), len(x))
        observed.update(clicks.mean(), len(x))
        if it % 175 == 0:
            print(f"it {it} loss {loss.item():.4f} calibration {predicted.avg / observed.avg:.3f}")


if __name__ == "__main__":
    main()
