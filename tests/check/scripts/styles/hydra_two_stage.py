"""Train in two stages from a slow store; the second resumes the first one's checkpoint."""

import time
from dataclasses import dataclass
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from torch import nn


@dataclass
class Config:
    lr: float = 0.02
    stage_epochs: int = 2
    latency: float = 0.0005


ConfigStore.instance().store(name="two_stage", node=Config)


class RemoteRows(torch.utils.data.Dataset):
    def __init__(self, latency):
        self.x, self.latency = torch.randn(640, 8), latency
        self.y = self.x @ (4 * torch.randn(8, 1)) + 10

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        time.sleep(self.latency)
        return self.x[i], self.y[i]


class Workspace:
    def __init__(self, cfg):
        self.model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), cfg.lr)
        self.scaler = torch.amp.GradScaler("cuda")
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def save(self, path):
        torch.save({name: part.state_dict() for name, part in self.parts.items()}, path)

    def load(self, path):
        for name, state in torch.load(path, map_location="cpu").items():
            self.parts[name].load_state_dict(state)

    def epoch(self, loader):
        for x, y in loader:
            with torch.autocast("cuda"):
                loss = nn.functional.mse_loss(self.model(x.cuda()), y.cuda())
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        print(f"loss {loss.item():.3f} scale {self.scaler.get_scale():.0f}")


@hydra.main(version_base=None, config_name="two_stage")
def main(cfg):
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(RemoteRows(cfg.latency), batch_size=32, shuffle=True)
    snapshot = Path(HydraConfig.get().runtime.output_dir) / "snapshot.pt"
    for stage in range(2):
        workspace = Workspace(cfg)
        if stage:
            workspace.load(snapshot)
        for _ in range(cfg.stage_epochs):
            workspace.epoch(loader)
        workspace.save(snapshot)


if __name__ == "__main__":
    main()
