"""A task of your own: tell two spirals apart.

python -m amp_zoo --config-dir examples/own_task -m task=spirals precision=fp32,amp seed=0,1,2
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import amp_zoo


def draw_spirals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.arange(count) % 2, torch.rand(count, generator=generator)
    angle = 6 * radius + torch.pi * arm + 0.8 * torch.randn(count, generator=generator)
    return TensorDataset(3 * torch.view_as_real(torch.polar(radius, angle)), arm)


class Spirals(amp_zoo.Task):
    primary_metric = "accuracy"
    higher_is_better = True

    def __init__(self, width, lr, keep_fp32):  # the keys of task/spirals.yaml
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        )
        self.head = nn.Linear(width, 2)
        self.lr, self.keep_fp32 = lr, keep_fp32

    def train_data(self, stage):
        return draw_spirals(4096, seed=0)

    def validation_data(self):
        return draw_spirals(256, seed=1)

    def optimizers(self, stage):
        return {"net": torch.optim.Adam(self.parameters(), self.lr)}

    def forward(self, batch):
        return self.head(self.body(batch[0]))

    def losses(self, batch, progress):
        return {"class": F.cross_entropy(self(batch), batch[1])}

    def measure(self, batch, outputs):
        return {"accuracy": outputs.argmax(1) == batch[1]}
