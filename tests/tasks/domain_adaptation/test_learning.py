"""The figures of docs/results.md, as targets. Run with `scripts/test -m learning`."""

import pytest

from tests.helpers import run

pytestmark = pytest.mark.learning
SELF_TRAINING = ["task.stage1.rectify=false", "task.stage1.consistency_weight=0"]


def miou_by_stage(*overrides):
    summary = run(*overrides)
    scores = {stage["name"]: stage["metrics"]["miou"] for stage in summary["stages"]}
    print(overrides, scores)
    return scores, summary["folder"]


@pytest.mark.parametrize(("precision", "seed"), [("fp32", 0), ("amp", 0), ("amp", 1), ("amp", 2)])
def test_proda_beats_self_training_which_beats_the_source_alone(precision, seed):
    """Self-training moves BatchNorm's statistics as ProDA does, so the gap is not theirs."""
    default = ["task=domain_adaptation", f"precision={precision}", f"seed={seed}"]
    proda, folder = miou_by_stage(*default)
    prepared = f"checkpoint={folder}/checkpoints/after-prototypes.pt"
    self_training, _ = miou_by_stage(
        prepared, f"seed={seed}", "task.stages=stage1", "trainer.steps=120", *SELF_TRAINING
    )
    source, _ = miou_by_stage(
        *(*default, "task.stages=[warmup,batch_norm]"),
        *("task.warmup.adversarial_weight=0", "trainer.steps=320"),
    )
    assert proda["stage1"] >= self_training["stage1"] + 0.05
    assert self_training["stage1"] > source["warmup"]
    assert min(source["batch_norm"], proda["distil2"]) >= source["warmup"] + 0.1


def test_camvid_dusk_beats_the_source_alone(real_data):
    recipe = ["experiment=camvid_dusk", f"data.root={real_data}/camvid"]
    source_only = ["task.warmup.adversarial_weight=0", "data.match_tones=0"]
    adapted, baseline = (run(*recipe, *x)["metrics"]["miou"] for x in ([], source_only))
    assert adapted >= max(0.41, baseline + 0.03)


def test_camvid_dinov2_ends_above_its_warmup(real_data):
    scores, _ = miou_by_stage("experiment=camvid_dinov2", f"data.root={real_data}/camvid")
    assert scores["distil2"] > max(0.58, scores["warmup"])
