"""The rewritten inference, run eagerly, against torchvision's own."""

import pytest
import torch

from amp_zoo.data.images import resize
from amp_zoo.data.photos import sample_photos
from amp_zoo.tasks.rcnn import traceable
from tests.helpers import build_task

SMALL = ("task.model.fpn_channels=8", "task.model.box_width=8", "task.model.head_widths=[8]")


@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn"])
@torch.no_grad()
def test_it_detects_what_torchvision_does(name):
    model = build_task(f"task={name}", *SMALL).eval().model
    # The second image has fewer anchors than the RPN may propose. In the third nothing is found.
    for size, min_score in [((90, 141), 0.05), ((20, 31), 0.05), ((64, 64), 1.0)]:
        model.roi_heads.score_thresh = min_score
        image = resize(sample_photos("train", 512)[0] / 255, size)
        (expected,), actual = model([image]), traceable.detect(model, image)
        is_kept = actual.pop("is_kept")
        assert is_kept.any() == (min_score < 1)
        actual = {key: values[is_kept] for key, values in actual.items()}
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
