"""The figures of docs/results.md, as targets. Run with `scripts/test -m learning`."""

import statistics

import pytest

from tests.helpers import run

pytestmark = pytest.mark.learning


def test_the_default_run_learns_as_well_in_amp_as_in_fp32():
    errors = {"fp32": [], "amp": []}
    for precision, epes in errors.items():
        for seed in range(3):
            summary = run(f"precision={precision}", f"seed={seed}")
            metrics = summary["metrics"]
            assert metrics["epe"] <= 0.45 * metrics["zero_flow_epe"]
            assert metrics["stereo_epe"] <= 0.5 * metrics["stereo_zero_flow_epe"]
            assert summary["skipped_steps"] < 0.02 * summary["steps"]
            epes.append(metrics["epe"])
    assert statistics.mean(errors["amp"]) == pytest.approx(
        statistics.mean(errors["fp32"]), rel=0.05
    )


@pytest.mark.parametrize(("folder", "deep_flow"), [("middlebury", 0.2), ("middlebury_fast", 0.58)])
def test_one_recipe_beats_deep_flow_and_its_own_start(folder, deep_flow, real_data):
    summary = run("experiment=middlebury", f"data.root={real_data}/flow/{folder}")
    assert summary["metrics"]["epe"] < min(deep_flow, summary["initial_metrics"]["epe"])


def test_a_real_video(real_data):
    summary = run("data=video", f"data.root={real_data}/flow/video")
    before, after = summary["initial_metrics"], summary["metrics"]
    assert after["photometric_error"] < min(
        before["photometric_error"], after["zero_flow_photometric_error"]
    )


def test_motionnet_learns_in_amp():
    metrics = run("experiment=motionnet")["metrics"]
    assert metrics["epe"] < 0.8 * metrics["zero_flow_epe"]
