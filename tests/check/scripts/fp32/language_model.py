"""A language model with accumulation, clipping, a schedule and a checkpoint."""

from pathlib import Path

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
ACCUMULATE, CLIP = 2, 1.0


def train(model, optimizer, scheduler, batches):
    for index, tokens in enumerate(batches):
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        (loss / ACCUMULATE).backward()
        if (index + 1) % ACCUMULATE == 0:
            if CLIP:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return loss.item()


def main():
    model = nn.Sequential(nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 20)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4)
    if Path("last.pt").exists():
        checkpoint = torch.load("last.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    batches = (torch.randint(20, (24, 8, 1), device=device) + torch.arange(9, device=device)) % 20
    print("final", train(model, optimizer, scheduler, batches))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


main()
