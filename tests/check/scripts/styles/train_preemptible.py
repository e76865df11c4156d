"""Train in short time slots, resuming from the last checkpoint in each."""

import argparse
import os

import torch
import torch.nn as nn


def run_slot(args, x, y):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    scaler = torch.cuda.amp.GradScaler()
    start = 0
    if os.path.isfile(args.checkpoint):
        checkpoint = torch.load(args.checkpoint, map_location="cpu")
        model.load_state_dict(checkpoint["state_dict"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        start = checkpoint["iteration"]
        print(f"=> loaded checkpoint (iteration {start})")

    for iteration in range(start, start + args.slot_length):
        rows = torch.randint(len(x), (64,), device="cuda")
        with torch.cuda.amp.autocast():
            loss = nn.functional.mse_loss(model(x[rows]), y[rows])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    state = {
        "iteration": iteration + 1,
        "state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    torch.save(state, args.checkpoint)
    print(f"iteration {iteration + 1} loss {loss.item():.2f} scale {scaler.get_scale():.0f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", default="preemptible_last.pth")
    parser.add_argument("--slots", type=int, default=7)
    parser.add_argument("--slot-length", type=int, default=14)
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--keep", action="store_true", help="go on from an earlier run")
    args = parser.parse_args()
    if not args.keep and os.path.exists(args.checkpoint):
        os.remove(args.checkpoint)
    torch.manual_seed(0)
    x = torch.randn(1024, 8).cuda()
    y = x @ (20 * torch.randn(8, 1).cuda()) + 100
    for _ in range(args.slots):
        run_slot(args, x, y)


if __name__ == "__main__":
    main()
