import contextlib
import gc
import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

from amp_zoo.data.record import DataRecord
from amp_zoo.engine.task import records_of
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data.coco_file import read_coco
from amp_zoo.tasks.rcnn.data.scenes import decode_mask, encode_mask
from tests.helpers import build_task
from tests.tasks.rcnn.samples import TASKS, small_coco, write_coco
from tests.tasks.rcnn.test_data import split_of, target_of

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
LABELS = Path("labels.json")


@pytest.mark.parametrize(
    ("head", "kind"), [("mask", "instances"), ("keypoint", "person_keypoints")]
)
def test_each_annotation_is_what_pycocotools_reads(head, kind, real_data):
    path = real_data / f"coco/annotations/{kind}_train2017.json"
    with contextlib.redirect_stdout(io.StringIO()):
        ours, theirs = read_coco(path, head), COCO(path)
    assert [ours.image_id(image) for image in range(len(ours))] == list(theirs.imgs)
    for image in range(len(ours)):
        expected = theirs.imgToAnns[ours.image_id(image)]
        for instance, entry in zip(ours.instances(image), expected, strict=True):
            assert ours.classes.ids[instance.label - 1] == entry["category_id"]
            assert (list(instance.box), instance.area) == (entry["bbox"], entry["area"])
            assert instance.is_crowd == entry["iscrowd"]
            if head == "keypoint":
                assert instance.keypoints == entry["keypoints"]
            else:
                assert instance.rle(ours.size(image))["counts"] == theirs.annToRLE(entry)["counts"]


@pytest.mark.parametrize("last", [10.1, -0.5, 655.36, 10.123, 10.123456789, "10.5"])
def test_coordinates_are_kept_to_the_last_bit(last):
    content = small_coco()
    content["annotations"][0]["segmentation"] = [[0.07, 5, 30.29, 5, 30, last], [1, 2]]
    content["annotations"][0]["bbox"] = [0, 0, 31, 40]
    LABELS.write_text(json.dumps(content))
    outline = read_coco(LABELS, "mask").instances(0)[0].outline
    assert outline == [[0.07, 5, 30.29, 5, 30, float(last)]]


@pytest.mark.parametrize("area", [-200, None, float("nan")])
def test_an_area_that_is_none_is_measured(area):
    content = small_coco()
    content["annotations"][0]["area"] = area
    LABELS.write_text(json.dumps(content))
    assert read_coco(LABELS, "mask").instances(0)[0].area == 200


def test_a_loaded_file_holds_no_python_object_for_an_image_or_annotation():
    """Workers would copy such objects as they count references to them."""
    content = small_coco()
    content["images"] += [content["images"][0] | {"id": 100 + n} for n in range(2000)]
    content["annotations"] += [
        content["annotations"][0] | {"image_id": 100 + n} for n in range(2000)
    ]
    overrides = write_coco(content)
    split_of("mask", *overrides)  # fills the caches of imports
    gc.collect()
    before = sys.getallocatedblocks()
    split = split_of("mask", *overrides)
    gc.collect()
    assert sys.getallocatedblocks() - before < 1500
    assert pickle.loads(pickle.dumps(split.train))[2002].instances == split.train[2002].instances


def test_a_malformed_mask_past_those_checked_at_the_start_is_named_when_it_is_read(monkeypatch):
    monkeypatch.setattr("amp_zoo.tasks.rcnn.data.outlines.CHECKED_AT_THE_START", 0)
    content, mask = small_coco(), np.eye(40, 60)
    content["annotations"][0]["segmentation"] = encode_mask(mask)
    content["annotations"][3]["segmentation"] = {"size": [40, 60], "counts": "99"}
    LABELS.write_text(json.dumps(content))
    coco = read_coco(LABELS, "mask")
    assert np.array_equal(decode_mask(coco.instances(0)[0].outline), mask)
    with pytest.raises(UserError, match=r"labels\.json.*p0\.png.*do not add up"):
        coco.instances(1)


@pytest.mark.parametrize("size", [{"height": None, "width": None}, {"height": 0, "width": 0}, {}])
def test_an_unlabelled_image_without_a_size_is_left_out(size, caplog):
    content = small_coco()
    content["images"].insert(1, {"id": 8, "file_name": "lost.png"} | size)
    split = split_of("mask", *write_coco(content))
    assert [len(split.train[index].instances) for index in range(3)] == [3, 1, 0]
    assert "1 images that have no size and no annotation: images[1] (lost.png)" in caplog.text


@pytest.mark.parametrize(
    "listed", ["my%20p.png", "/data/local-files/?d=set%5Cmy%20p.png", "C:\\Set\\MY P.PNG"]
)
def test_a_listed_name_is_found_as_urls_and_windows_spell_it(listed):
    content = small_coco()
    content["images"][0]["file_name"] = listed
    overrides = write_coco(content)
    Path("images/p70.png").rename("images/my p.png")
    assert split_of("mask", *overrides).train.path(0).name == "my p.png"


def test_brush_masks_marked_as_crowds_are_trained_and_scored_on_with_a_key():
    content = small_coco()
    content["annotations"] = [x | {"iscrowd": 1} for x in content["annotations"]]
    with pytest.raises(UserError, match=r"data\.crowds_as_objects=true"):
        split_of("mask", *write_coco(content))
    split = split_of("mask", *write_coco(content), "data.crowds_as_objects=true")
    assert target_of(split, "mask")["masks"].sum((1, 2)).tolist() == [200] * 3
    assert not any(x.is_crowd for x in split.validation[0].instances)


def test_training_goes_on_with_each_name_under_its_old_label(caplog):
    tiny = [TASKS["mask"], "task.model.fpn_channels=16", "task.model.box_width=16"]
    trained = build_task(*tiny, *write_coco(small_coco()))
    content = small_coco()
    for entry in content["annotations"]:
        entry["category_id"] = {90: 1, 7: 2}[entry["category_id"]]
    content["categories"] = [{"id": n, "name": x} for n, x in enumerate(["unused", "pike", "carp"])]

    def resumed():
        task = build_task(*tiny, *write_coco(content))
        records_of(task).data = DataRecord("resume")
        task.restore_facts(trained.facts())
        return task

    task = resumed()
    task.load_state_dict(trained.state_dict())
    assert "matched by name" in caplog.text
    assert task.facts() == trained.facts()
    assert torch.equal(target_of(task.data, "mask")["labels"], torch.tensor([2, 1]))
    content["categories"][1]["name"] = "perch"
    with pytest.raises(UserError, match=r"no category 1 \(perch\)"):
        resumed()


EMPTY_MASKS = {
    "in 0..1": {"segmentation": [[0.2, 0.1, 0.5, 0.1, 0.5, 0.4, 0.2, 0.4]]},
    "relative to the box": {"segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]]},
    "a line": {"segmentation": [[10, 5, 20, 10, 30, 15]]},
    "around the box": {"segmentation": [[0, 0, 50, 0, 50, 3, 3, 3, 3, 30, 0, 30]]},
    "no run": {"segmentation": {"size": [40, 60], "counts": [2400]}},
    "runs elsewhere": {"segmentation": {"size": [40, 60], "counts": [2000, 200, 200]}},
    "box in 0..1": {"bbox": [0.2, 0.1, 0.3, 0.3]},
}


@pytest.mark.parametrize("kind", EMPTY_MASKS)
def test_a_rare_empty_mask_is_left_out_and_many_are_refused(kind, caplog):
    content = small_coco()
    good = content["annotations"][0]
    content["annotations"] = [good] * 30 + [good | EMPTY_MASKS[kind]]
    LABELS.write_text(json.dumps(content))
    assert [x.area for x in read_coco(LABELS, "mask").instances(0)] == [200] * 30
    assert "left out 1 annotations with a mask that has no pixel" in caplog.text
    content["annotations"] += content["annotations"][-1:] * 9
    LABELS.write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"10 of its 40 .* no pixel .* annotations\[30\]"):
        read_coco(LABELS, "mask")


def test_an_empty_mask_past_those_checked_at_the_start_is_left_out(monkeypatch):
    monkeypatch.setattr("amp_zoo.tasks.rcnn.data.outlines.CHECKED_AT_THE_START", 0)
    content = small_coco()
    content["annotations"][3]["segmentation"] = encode_mask(np.zeros((40, 60)))
    LABELS.write_text(json.dumps(content))
    assert read_coco(LABELS, "mask").instances(1) == []


def test_keypoints_in_0_to_1_are_refused():
    content = small_coco()
    for entry in content["annotations"]:
        entry["keypoints"] = [0.3, 0.15, 2, 0.45, 0.35, 1, 0, 0, 0]
    LABELS.write_text(json.dumps(content))
    with pytest.raises(UserError, match="4 of its 4 annotations with keypoints have none inside"):
        read_coco(LABELS, "keypoint")


@pytest.mark.parametrize("head", ["mask", "keypoint"])
@pytest.mark.parametrize("shift", [-1, 1])
def test_category_ids_that_are_off_by_one_are_refused(head, shift):
    content = small_coco()
    content["categories"][0]["id"] = 8
    for entry, id_ in zip(content["annotations"], (8, 7, 7, 7), strict=True):
        entry["category_id"] = id_ + shift
    LABELS.write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"category_id [69], which is not listed.*off by one"):
        read_coco(LABELS, head)


def test_a_list_of_categories_may_be_cut_down(caplog):
    content = small_coco()
    del content["categories"][0]
    LABELS.write_text(json.dumps(content))
    assert len(read_coco(LABELS, "mask").annotations) == 3
    assert "1 annotations with an unknown category_id" in caplog.text
