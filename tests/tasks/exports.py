"""Train a task briefly and export it, for the tests that compare their predictions."""

import torch

from amp_zoo.runs.checkpoint import Checkpoint
from tests.helpers import build_task, run

BRIEF = ("trainer.steps=2", "trainer.batch_size=2", "data.val_samples=1", "precision=amp_bf16")


def train_and_export(*overrides):
    """Return the trained task, in eval mode, and the weights that `mode=export` wrote for it."""
    trained = run(*overrides, *BRIEF)
    assert trained["weights_sha256"] != trained["initial_weights_sha256"]
    task = build_task(*overrides).eval().requires_grad_(False)
    task.load_state_dict(Checkpoint.load(trained["folder"]).model)
    folder = run("mode=export", f"checkpoint={trained['folder']}")["folder"]
    return task, torch.load(folder / "weights.pth", weights_only=True)
