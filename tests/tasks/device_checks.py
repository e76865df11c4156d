"""What the flow and perceptual tests both ask of a task: its batches, host waits and graphs."""

import copy

import torch

from amp_zoo.engine.stages import stage_batches
from amp_zoo.engine.step import Step
from amp_zoo.engine.task_types import Progress
from amp_zoo.precision.tensors import map_tensors
from tests.helpers import build_task, job, run


def on(device, batch):
    return map_tensors(lambda x: x.to(device), batch)


def training_batch(task, overrides):
    """Return the first batch as a worker hands it over."""
    return stage_batches(task, job(*overrides).config, "train")[0].values


def finished(task, sample):
    """Return one sample as the network meets it."""
    batch = task.after_transfer(task.collate([sample]))
    return {name: values[0] for name, values in batch.items()}


def count_compiled_steps(monkeypatch, *overrides):
    """Run compiled `amp` on the stand-in, and return the summary and the counts of each step."""
    from counting import counted

    steps, stock = [], Step.__call__

    def counting_step(*args):
        with counted() as counts:
            result = stock(*args)
        steps.append(counts)
        return result

    monkeypatch.setattr(Step, "__call__", counting_step)
    options = ["device=cuda", "precision=amp", "precision.initial_scale=64", "trainer.workers=0"]
    return run(*overrides, *options, "trainer.compile=true"), steps


def scoring_waits(task, index=0):
    """Return the host waits of finishing, predicting and scoring one sample on the stand-in."""
    from counting import counted

    batch = on("cuda", task.collate([task.validation_data()[index]]))
    task.cuda().eval()
    with torch.no_grad(), counted() as counts:
        batch = task.after_transfer(batch)
        task.measure(batch, task(batch))
    assert counts.launches > 0
    return counts.waits


def assert_inductor_matches_eager(*overrides):
    """Compile `compute_losses` as one graph, and compare at a run's first and last step."""
    eager = build_task(*overrides)
    batch = eager.after_transfer(training_batch(eager, overrides))
    compiled = copy.deepcopy(eager)
    compiled.compute_losses = torch.compile(compiled.compute_losses, fullgraph=True, dynamic=False)
    try:
        for step in (0, 9):
            progress = Progress(step, "train", step, 10)
            losses, gradients = zip(
                *(_losses_and_gradient(x, batch, progress) for x in (compiled, eager)), strict=True
            )
            torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-6)
            # Rounding flips a few ReLUs and signs, so single elements can differ by more.
            assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()
    finally:
        torch.compiler.reset()


def _losses_and_gradient(task, batch, progress):
    task.zero_grad()
    losses = task.losses(batch, progress)
    sum(losses.values()).backward()
    return losses, torch.cat([x.grad.flatten() for x in task.parameters() if x.grad is not None])
