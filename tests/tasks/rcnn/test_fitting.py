"""What a new run takes from its labels, and the scores for each class and keypoint."""

import logging
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from amp_zoo.tasks.rcnn.data.coco_file import read_coco
from amp_zoo.tasks.rcnn.data.datasets import GroundTruth
from amp_zoo.tasks.rcnn.data.scenes import Boxes, Classes, Instance
from amp_zoo.tasks.rcnn.keypoints import confidences, keypoint_errors
from amp_zoo.tasks.rcnn.metrics import average_precisions
from amp_zoo.tasks.rcnn.sizes import Sizes, fit_sizes
from tests.helpers import build_task
from tests.tasks.rcnn.samples import TASKS, small_coco, write_coco


def fitted(side, image=(1200, 1600), most=3, **given):
    boxes = Boxes(np.full((10, 2), side), np.tile(image, (10, 1)), most)
    return fit_sizes(boxes, "mask", given)


def test_large_objects_keep_the_defaults():
    sizes = fitted(300)
    assert (sizes["short_sides"], sizes["max_side"], sizes["detections"]) == ([256], 448, 30)
    assert sizes["anchor_sizes"] == [24, 48, 96, 192, 384]


def test_small_and_many_objects_get_larger_images_smaller_anchors_and_more_detections():
    assert fitted(60)["test_short_side"] == 480  # at which 60 px of 1200 are 24
    assert fitted(10, image=(320, 320))["test_short_side"] == 320  # never enlarged
    sizes = fitted(18, most=120)
    assert (sizes["test_short_side"], sizes["anchor_sizes"][0]) == (800, 12)
    assert 120 < sizes["detections"] < sizes["proposals_after_nms"]


def test_a_given_key_is_kept_and_the_others_follow_it():
    sizes = fitted(60, short_sides=(320,), detections=5)
    assert "short_sides" not in sizes and "detections" not in sizes
    assert (sizes["test_short_side"], sizes["anchor_sizes"][0]) == (320, 16)


def crowded(count):
    content = small_coco()
    first = content["annotations"][0] | {"bbox": [10, 5, 2, 2], "keypoints": [11, 6, 2] * 3}
    content["annotations"] = [first | {"id": number} for number in range(count)]
    return content


def test_the_fit_reaches_the_model_and_a_checkpoint_keeps_it(caplog):
    caplog.set_level(logging.INFO)
    task = build_task(TASKS["keypoint"], *write_coco(crowded(40)))
    task.validation_data()
    assert "up to 60 detections" in caplog.text
    facts = task.facts()
    resumed = build_task(TASKS["keypoint"], *write_coco(crowded(2)))
    resumed.data_record.purpose = "resume"
    resumed.restore_facts(facts)
    restored = type(task).restore(task.config, facts)
    for each in (task, resumed, restored):
        each.validation_data()
        assert each.model.roi_heads.detections_per_img == 60
        assert each.model.eval().rpn.post_nms_top_n() == 180
        square = each.model.rpn.anchor_generator.cell_anchors[0][1]
        assert square[2] - square[0] == 12  # 2 px of 40, at 256


def test_a_checkpoint_with_no_sizes_has_the_defaults():
    task = build_task(TASKS["keypoint"], *write_coco(crowded(40)))
    restored = type(task).restore(task.config, task.facts())
    restored.validation_data()
    assert restored.sizes == Sizes()


def test_a_category_with_no_annotation_is_no_class_but_of_an_older_run(caplog):
    content = small_coco()
    content["categories"].append({"id": 0, "name": "fish"})
    task = build_task(TASKS["mask"], *write_coco(content))
    assert task.classes.names == ["carp", "pike"]
    assert [x.label for x in task.data.train[0].instances] == [2, 1, 1]

    older = build_task(TASKS["mask"], *write_coco(content))
    older.data_record.purpose = "resume"
    older.restore_facts({"classes": {"ids": [0, 7, 90], "names": ["fish", "carp", "pike"]}})
    assert older.model.roi_heads.box_predictor.cls_score.out_features == 4
    assert [x.label for x in older.data.train[0].instances] == [3, 2, 2]
    assert "not the checkpoint's" not in caplog.text


@pytest.mark.parametrize("box", [None, [], [0, 0, 0, 0]])
def test_keypoints_with_no_box_get_one(box):
    content = small_coco()
    points = [10, 2, 2, 30, 12, 1, 0, 0, 0]
    content["annotations"] = [{"image_id": 70, "category_id": 7, "keypoints": points, "bbox": box}]
    write_coco(content)
    (instance,) = read_coco(Path("labels.json"), "keypoint").instances(0)
    assert instance.box == (7, 0, 26, 15)  # 3 px around the points, cut at the image's top


def animal(left, label=1, hides_tail=False):
    tail = [0, 0, 0] if hides_tail else [left + 15, 15, 2]
    return Instance(label, (left, 0, 20, 20), 400, keypoints=[left + 5, 5, 2, *tail])


def found(left, score=0.9, label=1, nose=(0, 0), tail=(0, 0)):
    points = [left + 5 + nose[0], 5 + nose[1], 1, left + 15 + tail[0], 15 + tail[1], 1]
    return {"category_id": label, "bbox": [left, 0, 20, 20], "score": score, "keypoints": points}


def test_the_error_is_that_of_each_objects_surest_detection_over_its_labelled_points():
    truth = GroundTruth((40, 200), [animal(0), animal(50, hides_tail=True), animal(100)])
    results = [found(0, 0.3), found(50, nose=(0, 1)), found(0, nose=(3, 4), tail=(6, 0))]
    assert keypoint_errors([(truth, results)], ["nose", "tail"]) == {
        "keypoint_error": (5 + 6 + 1) / 3,
        "keypoint_missed": 1 / 3,
        "keypoint_error/nose": 3,
        "keypoint_error/tail": 6,
    }
    assert math.isnan(keypoint_errors([(truth, [])], ["nose", "tail"])["keypoint_error"])


def test_each_labelled_class_gets_its_ap_however_many_objects_an_image_has():
    lefts = range(0, 30 * 25, 30)  # COCO scores 20 poses an image
    truth = GroundTruth((40, 900), [*map(animal, lefts), animal(800, label=2)])
    classes = Classes([4, 5, 6], ["fly", "ant", "bee"], ["nose", "tail"])
    scores = average_precisions([(truth, [*map(found, lefts)])], "keypoint", classes, [0.05] * 2)
    assert scores["keypoint_ap/fly"] == pytest.approx(1) and scores["keypoint_ap/ant"] == 0
    assert scores["keypoint_ap"] == pytest.approx(0.5) and "keypoint_ap/bee" not in scores


def test_confidence_is_the_probability_near_the_peak_whatever_the_logits_offset():
    heatmaps = torch.zeros(1, 3, 56, 56)
    heatmaps[0, :2, 10, 10] = heatmaps[0, 1, 40, 40] = 30
    heatmaps[0, 2, 28, 28] = 1e-3
    expected = torch.tensor([[1, 0.5, 49 / 56**2]])
    for offset in (0, -100):
        torch.testing.assert_close(confidences(heatmaps + offset), expected, atol=1e-4, rtol=0)
