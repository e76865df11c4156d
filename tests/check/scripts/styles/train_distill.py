"""Distil a frozen teacher into a smaller student."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


def distill(teacher, student, args):
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr)
    scaler = torch.cuda.amp.GradScaler()
    for step in range(args.steps + 1):
        x = torch.randn(64, 16, device="cuda")
        with torch.no_grad():
            soft = F.softmax(teacher(x.half()).float() * 4, dim=-1)
        with torch.cuda.amp.autocast():
            loss = F.kl_div(F.log_softmax(student(x), dim=-1), soft, reduction="batchmean")
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        if step % 25 == 0:
            torch.cuda.empty_cache()
            print(f"step {step} kl {loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--steps", type=int, default=100)
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(16, 96), nn.Tanh(), nn.Linear(96, 8)).cuda().half().eval()
    student = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8)).cuda()
    distill(teacher, student, parser.parse_args())
