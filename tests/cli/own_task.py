"""A user's config folder, with a task that trains in milliseconds."""

from pathlib import Path

import torch

import amp_zoo

OWN = ("--config-dir", "my conf", "task=bowl", "device=cpu")
YAML = """\
task:
  name: bowl
  _target_: tests.cli.own_task.Bowl
  aim: 1.0
  shape: {depth: 1}
trainer: {steps: 1, batch_size: 1}
"""


def write_own_task():
    Path("my conf/task").mkdir(parents=True)
    Path("my conf/task/bowl.yaml").write_text(YAML)


class Bowl(amp_zoo.Task):
    """One step takes its weight to `aim`. The best aim is 3, and one below 0 fails."""

    primary_metric = "score"

    def __init__(self, aim, shape=None, maximise=False, network=None, data=None):
        super().__init__()
        self.aim, self.higher_is_better = aim, maximise
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.extra = torch.nn.Parameter(torch.zeros(2 if shape else 1))

    def train_data(self, stage):
        return torch.zeros(1)

    def validation_data(self):
        return torch.zeros(1)

    def optimizers(self, stage):
        return torch.optim.SGD([self.weight], lr=1.0)

    def losses(self, batch, progress):
        if self.aim < 0:
            raise RuntimeError("The aim is negative.")
        return (self.weight - self.aim).square() / 2

    def forward(self, batch):
        return self.weight

    def measure(self, batch, outputs):
        distance = (outputs - 3).abs()
        return {"score": 10 - distance if self.higher_is_better else distance}
