"""Tag scenes with a convolutional backbone and a linear head."""

import torch
from torch import nn
from torch.cuda.amp import GradScaler, autocast


def conv_bn(c_in, c_out):
    return nn.Sequential(
        nn.Conv2d(c_in, c_out, 3, padding=1, bias=False), nn.BatchNorm2d(c_out), nn.ReLU()
    )


class Tagger(nn.Module):
    def __init__(self, tags=3):
        super().__init__()
        self.backbone = nn.Sequential(conv_bn(3, 16), conv_bn(16, 16), conv_bn(16, 16))
        self.fc = nn.Linear(16, tags)

    @autocast(enabled=False)
    def extract_feat(self, img):
        return self.backbone(img.float())

    def forward(self, img):
        feat = self.extract_feat(img)
        return self.fc(feat.mean((2, 3)))


def main():
    torch.manual_seed(0)
    model = Tagger().cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scaler, criterion = GradScaler(), nn.BCEWithLogitsLoss()
    for it in range(1, 61):
        tags = torch.randint(2, (16, 3)).float().cuda()
        img = torch.randn(16, 3, 10, 10).cuda() + tags[..., None, None]
        with autocast():
            loss = criterion(model(img), tags)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if it % 20 == 0:
            print(
                f"iter {it} loss {loss.item():.4f} memory: {torch.cuda.max_memory_allocated() >> 20}"
            )


if __name__ == "__main__":
    main()
