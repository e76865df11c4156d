"""Recognise gestures from an accelerometer."""

import torch
from torch import nn


class Runner:
    max_norm = 0.5

    def __init__(self):
        self.model = nn.Sequential(
            nn.Conv1d(3, 12, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(120, 5)
        ).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=100)
        self.scaler = torch.cuda.amp.GradScaler(growth_interval=10)

    def train_step(self, x, y):
        with torch.cuda.amp.autocast():
            loss = nn.functional.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        scale = self.scaler.get_scale()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm * scale) / scale
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.model.zero_grad()
        return {"loss": round(loss.item(), 4), "grad_norm": round(norm.item(), 3)}


if __name__ == "__main__":
    torch.manual_seed(0)
    gestures, runner = torch.randn(5, 3, 24), Runner()
    for step in range(100):
        y = torch.randint(5, (32,))
        logs = runner.train_step((gestures[y] + 2 * torch.randn(32, 3, 24)).cuda(), y.cuda())
        if step % 33 == 0:
            print(step, logs)
