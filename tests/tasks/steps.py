"""Take single steps of a task, compiled or not."""

import contextlib

import torch

from amp_zoo.engine.optimizers import Optimizers
from amp_zoo.engine.options.compiling import Compiled
from amp_zoo.engine.step import Step
from amp_zoo.precision.loss_scale import LossScale
from amp_zoo.precision.policy import Policy
from amp_zoo.runs.state import RunState
from tests.helpers import job


def build_step(task, stage, precision, device):
    policy = Policy(precision, torch.device(device))
    loss_scale = LossScale(policy.device, policy.precision.scales_loss, initial=16.0)
    task.to(device).train()
    return Step(task, policy, Optimizers(task, task.optimizers(stage)), loss_scale, seed=0)


@contextlib.contextmanager
def compiled(step):
    """Compile the step's task as `trainer.compile=true` does, but let the compiler's errors out."""
    options = job("trainer.compile=true").config.trainer
    with contextlib.closing(Compiled(step.task, step.policy, options, RunState())) as parts:
        parts.start()
        yield


def flat_gradient(module):
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in module.parameters()]
    return torch.cat([x.flatten() for x in gradients])
