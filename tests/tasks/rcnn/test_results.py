import math

import pytest
import torch
import torch.nn.functional as F

from amp_zoo.tasks.rcnn import results
from amp_zoo.tasks.rcnn.data.scenes import decode_mask
from tests.helpers import DEVICES

NETWORK_SIZE, FILE_SIZE = (60, 90), (41, 59)


def detections(head="mask"):
    corners = torch.rand(7, 2, 2).sort(1).values * torch.tensor(NETWORK_SIZE[::-1])
    output = {"boxes": corners.flatten(1), "labels": torch.arange(1, 8), "scores": torch.rand(7)}
    if head == "mask":
        return output | {"masks": torch.rand(7, 1, 28, 28)}
    return output | {"keypoints": 50 * torch.rand(7, 3, 3)}


def pasted_alone(probabilities, box):
    """Sample the mask at the centre of each pixel in its box, less half a network pixel."""
    scale = torch.tensor([FILE_SIZE[1] / NETWORK_SIZE[1], FILE_SIZE[0] / NETWORK_SIZE[0]])
    low, high = box.view(2, 2) * scale
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, FILE_SIZE[::-1]), indexing="xy"), dim=-1)
    grid = 2 * (pixels + 0.5 - scale / 2 - low) / (high - low) - 1
    values = F.grid_sample(probabilities[None], grid[None], "bilinear", "border", False)[0, 0]
    return (values > 0.5) & ((pixels >= low.round()) & (pixels < high.round())).all(-1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_masks_are_pasted_as_by_grid_sample_however_many_fit_at_once(at_once, device, monkeypatch):
    monkeypatch.setattr(results, "_PASTED_PIXELS", at_once * math.prod(FILE_SIZE))
    output = detections()
    converted = results.to_results(
        {k: x.to(device) for k, x in output.items()}, NETWORK_SIZE, FILE_SIZE
    )
    assert [x["category_id"] for x in converted] == output["labels"].tolist()
    assert [x["score"] for x in converted] == output["scores"].tolist()
    masks = torch.stack([decode_mask(x["segmentation"]) for x in converted]).bool()
    expected = torch.stack(list(map(pasted_alone, output["masks"], output["boxes"])))
    assert expected.sum() > 500 and torch.equal(masks, expected)


@pytest.mark.parametrize("spoiled", ["boxes", "scores", "masks"])
def test_a_detection_that_is_not_finite_is_left_out_with_a_warning(spoiled, caplog):
    output = detections()
    output[spoiled][2] = math.nan
    labels = [x["category_id"] for x in results.to_results(output, NETWORK_SIZE, FILE_SIZE)]
    assert labels == [1, 2, 4, 5, 6, 7] and "not finite" in caplog.text


@pytest.mark.standin
@pytest.mark.parametrize("head", ["mask", "keypoint"])
def test_an_images_results_are_fetched_once(head):
    from counting import counted

    output = detections(head)
    on_device = {name: values.cuda() for name, values in output.items()}
    with counted() as counts:
        converted = results.to_results(on_device, NETWORK_SIZE, FILE_SIZE)
    assert counts.waits == {"copy to host": 1}
    assert converted == results.to_results(output, NETWORK_SIZE, FILE_SIZE)
