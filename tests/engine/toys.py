"""Tasks that train in milliseconds, yet have all the state that a step can damage."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import amp_zoo


class NoisyImages:
    """Draws from all three global generators."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.randn(1, 6, 6) + random.random() + np.random.rand()
        return {"x": noise + index % 2, "y": index % 2}


class Classifier(amp_zoo.Task):
    primary_metric = "error"
    keep_fp32 = ("head",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
        )
        self.head = nn.Linear(64, 2)

    def train_data(self, stage):
        return NoisyImages()

    def validation_data(self):
        return NoisyImages()

    def optimizers(self, stage):
        return {"model": torch.optim.AdamW(self.parameters(), lr=0.01, fused=True)}

    def learning_rate_factor(self, progress):
        return 1 - progress.fraction

    def forward(self, batch):
        return self.head(self.body(batch["x"]))

    def losses(self, batch, progress):
        logits = self(batch)
        return {"class": F.cross_entropy(logits, batch["y"]), "size": 0.1 * logits.square().mean()}

    def measure(self, batch, outputs):
        return {"error": F.cross_entropy(outputs, batch["y"])}


class Adversarial(Classifier):
    """Two stages, two optimisers, three parts, an EMA teacher and a buffer that is reassigned.

    `poison` maps a step to a function that spoils one of its losses.
    """

    def __init__(self, poison=None):
        super().__init__()
        self.critic = nn.Linear(2, 1)
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(2))
        self.register_buffer("stages_begun", torch.tensor(0))
        self.poison = poison or {}

    def stages(self):
        return {"first": 1, "second": 2}

    def begin_stage(self, stage, infer):
        self.stages_begun += 1
        self.centre = infer({"x": torch.randn(4, 1, 6, 6)}).mean(0).to(self.centre)

    def student(self):
        return [*self.body.parameters(), *self.head.parameters()]

    def optimizers(self, stage):
        return {
            "student": torch.optim.SGD(self.student(), lr=0.01, momentum=0.9, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), lr=0.01, fused=True),
        }

    def losses(self, batch, progress):
        yield self.Part({"class": F.cross_entropy(self(batch), batch["y"])})
        logits = self(batch)
        self.centre = 0.9 * self.centre + 0.1 * logits.detach().mean(0)
        yield self.Part({"fool": self.critic(logits).square().mean()}, self.student())
        critic = (self.critic(logits.detach()) - 1).square().mean()
        spoil = self.poison.get(progress.step, lambda loss: loss)
        yield self.Part({"critic": spoil(critic)}, self.critic.parameters())

    def after_step(self, progress):
        self.teacher.weight.lerp_(self.head.weight, 0.1)


def nan_gradient(loss):
    """Adds √0, which is finite, and has no finite slope."""
    return loss + (loss * 0).sqrt()


def fit(task, folder="run", resume=False, **options):
    options = {"device": "cpu", "steps": 9, "batch_size": 4, **options}
    return amp_zoo.Trainer(task, folder, **options).fit(resume=resume)
