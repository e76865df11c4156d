"""Image classification with a timm-like engine."""

import argparse

import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset


class NativeScaler:
    state_dict_key = "amp_scaler"

    def __init__(self):
        self._scaler = torch.cuda.amp.GradScaler()

    def __call__(self, loss, optimizer, clip_grad=None, parameters=None, create_graph=False):
        self._scaler.scale(loss).backward(create_graph=create_graph)
        if clip_grad is not None:
            dispatch_clip_grad(parameters, clip_grad)
        self._scaler.step(optimizer)
        self._scaler.update()


def dispatch_clip_grad(parameters, value, mode="norm"):
    if mode == "norm":
        torch.nn.utils.clip_grad_norm_(parameters, value)
    else:
        torch.nn.utils.clip_grad_value_(parameters, value)


def train_one_epoch(epoch, model, loader, optimizer, loss_fn, args, loss_scaler):
    model.train()
    total = 0.0
    for input, target in loader:
        input, target = input.cuda(), target.cuda()
        with torch.cuda.amp.autocast():
            loss = loss_fn(model(input), target)
        optimizer.zero_grad()
        loss_scaler(loss, optimizer, clip_grad=args.clip_grad, parameters=model.parameters())
        torch.cuda.synchronize()
        total += loss.item()
    print(f"Train: {epoch} Loss: {total / len(loader):.4f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--clip-grad", type=float, default=2.0)
    args = parser.parse_args()
    torch.manual_seed(42)
    labels = torch.randint(6, (512,))
    images = torch.randn(6, 3, 8, 8)[labels] + 1.5 * torch.randn(512, 3, 8, 8)
    loader = DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(3, 12, 3, 2, 1), nn.GELU(), nn.Flatten(), nn.Linear(192, 6)
    ).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, nesterov=True)
    loss_scaler = NativeScaler()
    for epoch in range(args.epochs):
        train_one_epoch(epoch, model, loader, optimizer, nn.CrossEntropyLoss(), args, loss_scaler)


if __name__ == "__main__":
    main()
