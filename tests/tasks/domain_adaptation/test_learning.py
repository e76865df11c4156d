"""The figures of docs/domain_adaptation.md, as targets. Run with `scripts/test -m learning`."""

import pytest

from tests.helpers import run

pytestmark = pytest.mark.learning
SOURCE_ONLY = ["task.stages=warmup", "task.warmup.adversarial_weight=0", "data.match_tones=0"]


@pytest.mark.parametrize("precision", ["precision=fp32", "precision=amp"])
def test_the_default_run_gains_ten_points(precision):
    adapted, baseline = (run("task=domain_adaptation", precision, *x) for x in ([], SOURCE_ONLY))
    before = max(adapted["stages"][0]["metrics"]["miou"], baseline["metrics"]["miou"])
    assert adapted["metrics"]["miou"] >= before + 0.1


def test_camvid_from_day_to_dusk(real_data):
    recipe = ["experiment=camvid_dusk", f"data.root={real_data}/camvid"]
    adapted, baseline = (run(*recipe, *x)["metrics"]["miou"] for x in ([], SOURCE_ONLY))
    assert adapted >= max(0.41, baseline + 0.03)
