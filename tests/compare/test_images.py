"""The tasks' images say which part is the prediction and which the truth."""

import pytest
import torch
from PIL import ImageDraw

from amp_zoo.compare import report
from amp_zoo.tasks.domain_adaptation import visualise as segmentation
from amp_zoo.tasks.optic_flow import visualise as flow
from amp_zoo.tasks.perceptual import visualise as perceptual
from amp_zoo.tasks.rcnn import visualise as rcnn


@pytest.fixture
def captions(monkeypatch):
    """The left edge of each text that is drawn, by text."""
    drawn, draw = {}, ImageDraw.ImageDraw.text

    def record(pen, position, text, *arguments, **keywords):
        drawn[text] = position[0]
        return draw(pen, position, text, *arguments, **keywords)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return drawn


def grey(level):
    return torch.full((3, 20, 30), level)


@pytest.mark.parametrize(
    "draw",
    [
        lambda image, prediction, truth: perceptual.tensorboard_images(image, prediction, truth),
        lambda image, prediction, truth: segmentation.tensorboard_images(
            image, {"student": prediction}, truth
        ),
    ],
)
def test_the_data_is_shown_pixel_for_pixel_in_the_order_that_the_report_names(draw):
    tag, panels = next(iter(draw(grey(0.0), grey(0.25), grey(0.5)).items()))
    assert panels.equal(torch.cat([grey(0.0), grey(0.25), grey(0.5)], dim=2))
    assert report._IMAGE_TITLES[tag].endswith("prediction and truth, from left to right")


def test_flow_is_captioned_and_gets_more_room_than_the_occlusion_map(captions):
    still, unknown = torch.zeros(2, 20, 30), torch.full((2, 20, 30), torch.nan)
    images = flow.tensorboard_images(grey(0.0), grey(0.0), still, unknown, torch.ones(1, 20, 30))
    assert [images["flow"][0, -1, captions[name]] for name in ("prediction", "truth")] == [1, 0]
    heights = {name: x.shape[1] / x.shape[2] for name, x in images.items()}  # at the same width
    assert heights["occlusion"] < 0.6 * heights["flow"]


def test_an_overlay_that_is_empty_for_low_scores_says_so(captions):
    image = torch.full((3, 96, 640), 128, dtype=torch.uint8)
    shown = rcnn.overlay(image, rcnn.confident([{"score": 0.31}, {"score": 0.1}], 0.5), None)
    assert " ".join(captions) == "prediction: all scores are below 0.5; the best is 0.31"
    assert shown.shape == image.shape and not shown.equal(image)
