"""The control, `fp32_nudged`: what it does to a run, and what a comparison makes of it."""

import numpy as np
import pytest
import torch
from scipy import stats

import amp_zoo
from tests.compare.test_compare import compare, write_run


class Pretrained(amp_zoo.Task):
    """Learns nothing, so it ends on the weights that it starts from. It notes its random draws."""

    def __init__(self):
        super().__init__()
        self.weight, self.draws = torch.nn.Parameter(torch.zeros(1000)), []

    def load_pretrained(self):
        self.weight.data.fill_(3.0)  # fp16 holds it exactly, so rounding would not move it
        return {}

    def stages(self):
        return {"first": 1, "second": 1}

    def train_data(self, stage):
        return torch.arange(8.0)

    def optimizers(self, stage):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def losses(self, batch, progress):
        self.draws.append(torch.rand(()).item())
        return 0 * self.weight.sum()


def fit(folder, precision="fp32_nudged", seed=0, steps=2):
    task = Pretrained()
    options = {"precision": precision, "seed": seed, "steps": steps, "device": "cpu"}
    return task, amp_zoo.Trainer(task, folder, **options).fit(resume=True, raise_on_failure=True)


def test_the_nudge_is_one_seeded_rounding_error_and_changes_nothing_else():
    (plain, twin), (nudged, summary) = fit("fp32", "fp32"), fit("nudged")
    half_spacing = np.spacing(np.float16(1)) / 2
    errors = (nudged.weight / plain.weight - 1).detach()
    assert [errors.min(), errors.max()] == pytest.approx([-half_spacing, half_spacing], rel=0.02)
    assert nudged.draws == plain.draws
    for key in ("batches_sha256", "initial_weights_sha256"):
        assert summary[key] == twin[key]
    assert fit("again")[0].weight.equal(nudged.weight)
    assert not fit("other", seed=1)[0].weight.equal(nudged.weight)
    resumed, summary = fit("nudged", steps=3)
    assert (summary["steps"], resumed.weight.equal(nudged.weight)) == (3, True)


CONTROL = np.array([0.02, -0.03, 0.01, -0.02, 0.03])


def write_sweep(differences, control=CONTROL):
    for precision, gaps in {"fp32": [0] * 5, "amp": differences, "fp32_nudged": control}.items():
        for seed, gap in enumerate(gaps):
            write_run(precision, seed, 1 + seed + gap)


@pytest.mark.parametrize(
    ("differences", "size", "lean"),
    [
        ([-0.03, 0.02, 0.02, 0.01, -0.02], "not shown to exceed", "no proof of bias"),
        ([0.2, -0.21, 0.19, -0.2, 0.22], "larger than", "no proof of bias"),
        ([-0.2, -0.21, -0.19, -0.2, -0.22], "larger than", "a bias downward"),
        ([0.2, 0.21, 0.19, 0.2, 0.22], "larger than", "a bias upward"),
        ([0.001, 0.0, -0.001, 0.0, 0.0], "smaller than", "no proof of bias"),
    ],
)
def test_the_gap_is_held_against_the_controls_by_paired_tests(differences, size, lean):
    write_sweep(differences)
    amp, control = compare()
    assert (control["precision"], control["seeds"]) == ("fp32_nudged", [0, 1, 2, 3, 4])
    excess = stats.ttest_rel(np.abs(differences), np.abs(CONTROL)).confidence_interval(0.9)
    bias = stats.ttest_rel(differences, np.mean([0 * CONTROL, CONTROL], 0)).confidence_interval(0.9)
    assert amp["control"]["gap"] == pytest.approx(np.abs(differences).mean())
    assert amp["control"]["control_gap"] == pytest.approx(np.abs(CONTROL).mean())
    assert amp["control"]["bias"] == pytest.approx(np.mean(differences) - CONTROL.mean() / 2)
    assert amp["control"]["excess_interval"] == pytest.approx(list(excess))
    assert amp["control"]["bias_interval"] == pytest.approx(list(bias))
    assert size in amp["notes"][-2] and lean in amp["notes"][-1]


@pytest.mark.parametrize(("control", "seeds"), [([0.9], None), ([0.9, -0.9], [0, 1])])
def test_only_shared_seeds_count_and_the_controls_own_verdict_fails_no_check(control, seeds):
    write_sweep([0.0] * 5, control)
    amp, control = compare("--check")
    assert (amp["verdict"], control["verdict"]) == ("equivalent", "inconclusive")
    assert (amp["control"] and amp["control"]["seeds"]) == seeds
    assert sum("(2 seeds;" in note for note in amp["notes"]) == (2 if seeds else 0)
