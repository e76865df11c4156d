"""Person re-identification baseline."""

import time

import torch
from torch import nn
from torch.cuda import amp
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self, identities=10, length=384):
        self.looks = torch.randn(identities, 3, 12, 6)
        self.noise = torch.randn(length, 3, 12, 6)

    def __len__(self):
        return len(self.noise)

    def __getitem__(self, index):
        pid = index % len(self.looks)
        return self.looks[pid] + self.noise[index], pid


def do_train(model, train_loader, optimizer, epochs):
    scaler = amp.GradScaler()
    xent = nn.CrossEntropyLoss(label_smoothing=0.05)
    for epoch in range(1, epochs + 1):
        start = time.time()
        for img, pid in train_loader:
            optimizer.zero_grad()
            img, target = img.to("cuda"), pid.to("cuda")
            with amp.autocast(enabled=True):
                score = model(img)
                loss = xent(score, target)
            scaler.scale(loss)
            loss.backward()
            scaler.step(optimizer)
            scaler.update()
            acc = (score.max(1)[1] == target).float().mean()
        torch.cuda.synchronize()
        print(f"Epoch[{epoch}] Loss: {loss.item():.3f}, Acc: {acc:.3f}, {time.time() - start:.1f}s")


if __name__ == "__main__":
    torch.manual_seed(1234)
    loader = DataLoader(Crops(), batch_size=32, shuffle=True, num_workers=2, pin_memory=True)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(320, 10)
    ).to("cuda")
    do_train(model, loader, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), epochs=5)
