import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from amp_zoo.compare.verdict import Margin, judge
from amp_zoo.errors import UserError

TRIALS = 2000


def share(verdict, true_difference, spread, seeds):
    samples = np.random.default_rng(0).normal(true_difference, spread, (TRIALS, seeds))
    return np.mean([judge(list(x), 1.0, True).verdict == verdict for x in samples])


@pytest.mark.parametrize("seeds", [2, 3, 10])
@pytest.mark.parametrize("spread", [0.1, 1.0])
def test_a_difference_at_the_margin_is_rarely_equivalent(seeds, spread):
    sampling_error = 3 * (0.05 * 0.95 / TRIALS) ** 0.5
    assert share("equivalent", -1.0, spread, seeds) <= 0.05 + sampling_error


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_no_difference_is_almost_never_worse(seeds, spread):
    assert share("worse", 0.0, spread, seeds) <= 0.005


def test_clear_cases_are_decided():
    assert share("equivalent", 0.0, 0.2, 5) > 0.99
    assert share("worse", -3.0, 0.5, 5) > 0.99
    assert share("equivalent", -3.0, 2.0, 3) < 0.002


@given(st.lists(st.integers(-300, 300), min_size=2, max_size=10, unique=True))
def test_it_is_scipys_interval_and_two_one_sided_tests(hundredths):
    differences = [x / 100 for x in hundredths]
    found = judge(differences, 1.0, True)
    expected = stats.ttest_1samp(differences, 0).confidence_interval(0.9)
    assert found.interval == pytest.approx(tuple(expected))
    above = stats.ttest_1samp(differences, -1, alternative="greater").pvalue
    below = stats.ttest_1samp(differences, 1, alternative="less").pvalue
    assert (found.verdict == "equivalent") == (max(above, below) < 0.05)


@pytest.mark.parametrize(
    ("differences", "higher_is_better", "verdict"),
    [
        ([2.0, 2.1], True, "better"),
        ([2.0, 2.1], False, "worse"),
        ([-2.0, -2.1], False, "better"),
        ([0.0, 0.0], True, "equivalent"),
        ([0.0], True, "inconclusive"),
        ([-50.0], True, "inconclusive"),
    ],
)
def test_direction_and_single_seeds(differences, higher_is_better, verdict):
    assert judge(differences, 1.0, higher_is_better).verdict == verdict


def test_the_seeds_needed_would_settle_it_if_mean_and_spread_held():
    def sample(count):
        values = np.linspace(-1, 1, count)
        return list(0.5 + values / values.std(ddof=1))

    needed = judge(sample(3), 1.0, True).seeds_needed
    assert judge(sample(needed), 1.0, True).verdict == "equivalent"
    assert judge(sample(needed - 1), 1.0, True).verdict == "inconclusive"
    assert judge([0.5, 1.5], 1.0, True).seeds_needed is None


def test_margins():
    metrics = ("epe", "psnr", "mask_ap", "keypoint_ap", "miou")
    assert [Margin.default(metric).at(2.0) for metric in metrics] == [0.1, 0.5, 0.02, 0.02, 0.02]
    assert (Margin.parse("10%").at(-3.0), Margin.parse("0.1").at(3.0)) == pytest.approx((0.3, 0.1))
    for text in ("0", "-1", "nan", "inf", "x"):
        with pytest.raises(UserError, match="positive number"):
            Margin.parse(text)
