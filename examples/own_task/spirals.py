"""A task of your own: tell two spirals apart.

python -m amp_zoo --config-dir examples/own_task -m task=spirals precision=fp32,amp seed=0,1,2
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import amp_zoo


def make_spirals(count, seed):
    """Return synthetic points on two noisy spiral arms, each with the number of its arm."""
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.arange(count) % 2, torch.rand(count, generator=generator)
    angle = 6 * radius + torch.pi * arm + 0.8 * torch.randn(count, generator=generator)
    return TensorDataset(3 * torch.view_as_real(torch.polar(radius, angle)), arm)


class Spirals(amp_zoo.Task):
    """A task holds the networks, data, optimiser and loss. The engine adds autocast and scaling."""

    primary_metric = "accuracy"  # chooses best.pt, and is what precisions are compared on
    higher_is_better = True

    def __init__(self, width, lr, keep_fp32):  # the keys of task/spirals.yaml
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        )
        self.head = nn.Linear(width, 2)
        self.lr, self.keep_fp32 = lr, keep_fp32

    def train_data(self, stage):
        # A data set, and not a DataLoader: the engine shuffles and batches it.
        return make_spirals(4096, seed=0)

    def validation_data(self):
        return make_spirals(256, seed=1)

    def optimizers(self, stage):
        return {"net": torch.optim.Adam(self.parameters(), self.lr)}

    def forward(self, batch):
        return self.head(self.body(batch[0]))

    def losses(self, batch, progress):
        # This runs under autocast. Each named term is logged, and their sum is minimised.
        return {"class": F.cross_entropy(self(batch), batch[1])}

    def measure(self, batch, outputs):
        # One validation sample, with forward()'s output. The metric is the mean over all.
        return {"accuracy": outputs.argmax(1) == batch[1]}
