"""The check of an export passes rounding errors, and nothing else."""

import pytest
import torch

from amp_zoo.export.agreement import Disagreement, require_agreement


def detections(count=20):
    torch.manual_seed(0)
    return {
        "boxes": 100 * torch.rand(count, 4),
        "labels": torch.arange(count) % 3 + 1,
        "scores": torch.rand(count),
        "masks": torch.rand(count, 1, 8, 8),
    }


def test_floats_may_differ_by_rounding_only():
    flow = 0.01 * torch.randn(2, 9, 9)
    require_agreement({"flow": flow + 1e-6}, {"flow": flow})
    for wrong in (flow * 1.01, flow.flip(0), flow[:, :1], flow * torch.nan):
        with pytest.raises(Disagreement, match="flow"):
            require_agreement({"flow": wrong}, {"flow": flow})


def test_few_class_ids_may_differ():
    expected = torch.zeros(100, 100, dtype=torch.int64)
    actual = expected.clone()
    actual[0, :5] = 1
    require_agreement({"classes": actual}, {"classes": expected})
    actual[0] = 1
    with pytest.raises(Disagreement, match=r"1\.0% of its classes"):
        require_agreement({"classes": actual}, {"classes": expected})


def test_detections_may_come_in_another_order_or_lack_one():
    require_agreement({name: x.flip(0)[1:] for name, x in detections().items()}, detections())
    require_agreement(detections(0), detections(0))


@pytest.mark.parametrize("name", detections())
def test_each_output_of_the_detections_is_compared(name):
    expected = detections()
    with pytest.raises(Disagreement, match="20 of 20"):
        require_agreement(expected | {name: expected[name] + 1}, expected)


@pytest.mark.parametrize("kept", [0, 10])
def test_lost_or_added_detections_are_noticed(kept):
    some = {name: x[:kept] for name, x in detections().items()}
    for pair in ((some, detections()), (detections(), some)):
        with pytest.raises(Disagreement):
            require_agreement(*pair)
