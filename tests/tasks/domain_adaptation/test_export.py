"""The exported weights, in a fresh `Segmenter`, predict what the trained task does."""

import pytest
import torch

from amp_zoo.runs.checkpoint import Checkpoint
from amp_zoo.tasks.domain_adaptation.model import Segmenter
from tests.helpers import assert_identical, build_task, run

BRIEF = [
    *("task=domain_adaptation", "task.model.weights=random", "task.stages=[warmup,distil1]"),
    *("task.warmup.share=1", "task.distil.share=1", "trainer.steps=2", "trainer.batch_size=2"),
    *("data.size=[48,64]", "data.crop=[48,48]", "data.val_samples=1", "trainer.workers=0"),
    "precision=amp_bf16",
]


@pytest.mark.parametrize("is_restarted", [False, True])
def test_the_exported_student_predicts_what_the_task_does(is_restarted):
    overrides = [*BRIEF, f"task.model.restart_weights={'random' if is_restarted else 'null'}"]
    trained = run(*overrides)["folder"]
    task = build_task(*overrides).eval()
    task.load_state_dict(Checkpoint.load(trained).model)
    folder = run("mode=export", f"checkpoint={trained}")["folder"]

    network = Segmenter("resnet18", len(task.class_names)).eval()
    network.load_state_dict(torch.load(folder / "weights.pth", weights_only=True), strict=True)
    assert network.uses_extra_norm == is_restarted
    images = torch.rand(2, 3, 48, 64)
    with torch.no_grad():
        expected = task({"image": images})["student"]
        assert_identical(network(images).logits, expected)
        # The comparison would notice if the export lost the switch.
        network.uses_extra_norm = not is_restarted
        assert not torch.equal(network(images).logits, expected)
