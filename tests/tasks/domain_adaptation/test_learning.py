"""The figures of docs/domain_adaptation.md, as targets. Run with `scripts/test -m learning`."""

import pytest

from tests.helpers import run

pytestmark = pytest.mark.learning
SOURCE_ONLY = ["task.stages=warmup", "task.warmup.adversarial_weight=0", "data.match_tones=0"]
PLAIN_SELF_TRAINING = ["task.stage1.rectify=false", "task.stage1.consistency_weight=0"]


@pytest.mark.parametrize("precision", ["precision=fp32", "precision=amp"])
def test_stage1_beats_the_warmup_and_plain_self_training(precision):
    """The `batch_norm` stage is left out, since on its own it closes most of the domain gap.

    Stage 1 updates BatchNorm statistics too, so beating the warm-up is not enough. Plain
    self-training updates them alike, and lacks only denoising and structure learning.
    """
    stages = "task.stages=[warmup,soft_labels,prototypes]"
    warmup = run("task=domain_adaptation", precision, stages, "trainer.steps=200")
    checkpoint = warmup["folder"] / "checkpoints/last.pt"
    stage1 = [f"checkpoint={checkpoint}", precision, "task.stages=stage1", "trainer.steps=60"]
    before = warmup["metrics"]["miou"]
    self_training = run(*stage1, *PLAIN_SELF_TRAINING)["metrics"]["miou"]
    proda = run(*stage1)["metrics"]["miou"]
    print(f"mIoU: warm-up {before:.3f}, self-training {self_training:.3f}, ProDA {proda:.3f}")
    assert proda >= before + 0.1
    assert proda >= self_training + 0.04


def test_camvid_from_day_to_dusk(real_data):
    recipe = ["experiment=camvid_dusk", f"data.root={real_data}/camvid"]
    adapted, baseline = (run(*recipe, *x)["metrics"]["miou"] for x in ([], SOURCE_ONLY))
    assert adapted >= max(0.41, baseline + 0.03)
