import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from amp_zoo.tasks.rcnn import results
from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import decode_mask
from tests.helpers import DEVICES, build_task, job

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


def pasted_by_torchvision(output, network_size=NETWORK_SIZE):
    transform = GeneralizedRCNNTransform(0, 0, [0.0] * 3, [1.0] * 3).eval()
    return transform.postprocess([dict(output)], [network_size], [FILE_SIZE])[0]["masks"]


def test_masks_can_be_pasted_as_torchvision_does():
    outputs = [detections() for _ in range(20)]
    output = {name: torch.cat([x[name] for x in outputs]) for name in outputs[0]}
    # The whole image, a box within one pixel, and two in the corners.
    output["boxes"][:4] = torch.tensor(
        [[0, 0, 90, 60], [5.1, 5.1, 5.2, 5.2], [0, 0, 3, 3], [88, 58, 90, 60]]
    )
    expected = pasted_by_torchvision(output)
    actual = results.to_detections(output, NETWORK_SIZE, FILE_SIZE, "torchvision")["masks"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    exact = results.to_detections(output, NETWORK_SIZE, FILE_SIZE)["masks"]
    assert (exact - expected).abs().max() > 0.5


@torch.no_grad()
def test_the_key_reaches_scoring_prediction_and_the_traced_model():
    sizes = ("data.test_short_side=82", "task.model.detections=3", "task.model.fpn_channels=8")
    backbone = "task.model.backbone=test_resnet"
    task = build_task("task=mask_rcnn", "task.mask_pasting=torchvision", backbone, *sizes).eval()
    image, seen = torch.rand(3, *FILE_SIZE), {}

    def infer(batch):
        seen.update(task.after_transfer(batch))
        return task(seen)

    predictor = task.predictor()
    predicted = predictor.predict([image], infer)["masks"]
    expected = pasted_by_torchvision(task(seen)[0], (82, 118))
    torch.testing.assert_close(predicted, expected)
    torch.testing.assert_close(predictor.traceable([image])["masks"], expected, rtol=0, atol=1e-3)
    _, scored = task.measure(seen | {"target": [GroundTruth(FILE_SIZE, [])]}, task(seen))
    masks = torch.stack([decode_mask(x["segmentation"]) for x in scored]).bool()
    assert masks.any() and torch.equal(masks, expected[:, 0] > 0.5)


def test_only_the_reference_recipe_pastes_as_torchvision_does():
    for recipe, pasting in [("coco_mask", "torchvision"), ("finetune_mask", None)]:
        assert job(f"experiment={recipe}").task_config.mask_pasting == pasting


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
