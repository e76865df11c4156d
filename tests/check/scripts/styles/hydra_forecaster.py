"""Forecast the next samples of a signal. Configured with Hydra."""

from dataclasses import dataclass

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch import nn


@dataclass
class Config:
    context: int = 24
    horizon: int = 4
    lr: float = 3e-3
    steps: int = 100
    max_norm: float = 1.0
    device: str = "cuda"


ConfigStore.instance().store(name="config", node=Config)


def windows(cfg, n=32):
    t = torch.arange(cfg.context + cfg.horizon) * (0.2 + 0.3 * torch.rand(n, 1))
    series = torch.sin(t + 6.28 * torch.rand(n, 1)).to(cfg.device)
    return series[:, : cfg.context], series[:, cfg.context :]


@hydra.main(version_base=None, config_name="config")
def main(cfg):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(cfg.context, 64), nn.SiLU(), nn.Linear(64, cfg.horizon))
    net.to(cfg.device)
    optim = torch.optim.AdamW(net.parameters(), lr=cfg.lr)
    scaler = torch.cuda.amp.GradScaler()
    for step in range(1, cfg.steps + 1):
        past, future = windows(cfg)
        optim.zero_grad(set_to_none=True)
        with torch.cuda.amp.autocast():
            loss = nn.functional.huber_loss(net(past), future)
        scaler.scale(loss).backward()
        scaler.unscale_(optim)
        nn.utils.clip_grad_norm_(net.parameters(), cfg.max_norm)
        scaler.step(optim)
        if step % 25 == 0:
            print(f"[{step}/{cfg.steps}] huber={loss.item():.4f}")


if __name__ == "__main__":
    main()
