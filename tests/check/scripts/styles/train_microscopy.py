"""Sort raw 16-bit microscope tiles into three stains."""

import argparse

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self, n, hot_pixels=()):
        self.labels = torch.randint(3, (n,))
        self.tiles = (
            900 + 250 * torch.randn(n, 3, 8, 8) + 200 * F.one_hot(self.labels)[..., None, None]
        )
        for index in hot_pixels:
            self.tiles[index, 0, 3, 3] = 65535

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return {"image": self.tiles[i], "label": self.labels[i]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 12, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(12)
        self.fc = nn.Linear(12, 3)

    def forward(self, x):
        x = self.conv1(x)
        x = F.relu(self.bn1(x))
        return self.fc(x.mean((2, 3)))


@torch.no_grad()
def validate(model, loader):
    model.eval()
    hits = [model(b["image"].cuda()).argmax(1).cpu() == b["label"] for b in loader]
    return 100 * torch.cat(hits).float().mean().item()


def main(args):
    torch.manual_seed(0)
    train_loader = DataLoader(
        Tiles(960, hot_pixels=[530]), 24, num_workers=args.workers, pin_memory=True
    )
    val_loader = DataLoader(Tiles(120), 60)
    model = Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scaler = torch.cuda.amp.GradScaler()
    for epoch in range(args.epochs):
        model.train()
        for batch in train_loader:
            with torch.cuda.amp.autocast():
                logits = model(batch["image"].cuda(non_blocking=True))
                loss = F.cross_entropy(logits, batch["label"].cuda(non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(f"Epoch {epoch} loss {loss.item():.4f} * Acc@1 {validate(model, val_loader):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    main(parser.parse_args())
