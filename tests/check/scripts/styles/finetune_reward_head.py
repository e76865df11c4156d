"""Fine-tune a reward model on pairs of preferences."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class TrainConfig:
    lr: float = 3e-5
    steps: int = 400
    batch_size: int = 64
    pure_bf16: bool = True


def main(cfg):
    torch.manual_seed(0)
    taste = torch.randn(24, device="cuda")
    model = nn.Sequential(nn.Linear(24, 128), nn.GELU(), nn.Linear(128, 1, bias=False))
    for layer in (model[0], model[2]):
        nn.init.normal_(layer.weight, std=0.15)
    model.to("cuda")
    if cfg.pure_bf16:
        model.to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, weight_decay=0.0)
    history = []
    for step in range(1, cfg.steps + 1):
        a, b = torch.randn(2, cfg.batch_size, 24, device="cuda")
        prefers_a = ((a - b) @ taste > 0).float()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = F.binary_cross_entropy_with_logits((model(a) - model(b))[:, 0], prefers_a)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
        if step % 100 == 0:
            print(f"step {step}: loss {sum(history[-50:]) / 50:.4f}")


main(TrainConfig())
