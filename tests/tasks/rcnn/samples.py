import json
from pathlib import Path

import torch

from amp_zoo.data.images import write_png
from amp_zoo.tasks.rcnn.data import datasets, transfer

TASKS = {"mask": "task=mask_rcnn", "keypoint": "task=keypoint_rcnn"}
BRIEF = ["trainer.steps=2", "data.val_samples=2", "precision.initial_scale=16", "trainer.workers=0"]


def real_coco(real_data, head):
    """Overrides for the real COCO sample."""
    root, kind = real_data / "coco", {"mask": "instances", "keypoint": "person_keypoints"}[head]
    return [
        *(
            TASKS[head],
            "data=coco",
            f"data.root='{root}/train2017'",
            f"data.val_root='{root}/val2017'",
        ),
        f"data.annotations='{root}/annotations/{kind}_train2017.json'",
        f"data.val_annotations='{root}/annotations/{kind}_val2017.json'",
    ]


def finished_target(scene, size, head, classes):
    """The target that the model gets for `scene`, resized to `size`."""
    sample = {
        "scene_pixels": datasets.load_scene(scene, size, head, is_flipped=False),
        "target": datasets.make_target(scene, size, head, classes),
    }
    return transfer.finish_batch(datasets.collate([sample]))["target"][0]


def small_coco():
    """Three 40×60 images: one with two objects and a crowd, one with one object, one empty."""
    skeleton = {"keypoints": ["tip", "left_fin", "right_fin"], "skeleton": [[1, 2], [1, 3]]}
    square = {
        "bbox": [10, 5, 20, 10],
        "segmentation": [[10, 5, 30, 5, 30, 15, 10, 15]],
        "keypoints": [20, 6, 2, 28, 14, 1, 0, 0, 0],
        "area": 200,
        "iscrowd": 0,
    }
    columns = {
        "bbox": [50, 0, 5, 40],
        "segmentation": {"size": [40, 60], "counts": [2000, 200, 200]},
    }
    annotations = [
        square | {"image_id": 70, "category_id": 90},
        square | columns | {"image_id": 70, "category_id": 7},
        square | columns | {"image_id": 70, "category_id": 7, "iscrowd": 1},
        square | {"image_id": 0, "category_id": 7},
    ]
    return {
        "images": [
            {"id": x, "file_name": f"p{x}.png", "height": 40, "width": 60} for x in (70, 0, 5)
        ],
        "categories": [{"id": 90, "name": "pike"} | skeleton, {"id": 7, "name": "carp"} | skeleton],
        "annotations": [x | {"id": number} for number, x in enumerate(annotations)],
    }


def write_coco(content, encoding="utf-8"):
    for number in (70, 0, 5):
        write_png(Path(f"images/p{number}.png"), torch.rand(3, 40, 60))
    Path("labels.json").write_text(json.dumps(content), encoding=encoding)
    files = ["data.annotations=labels.json", "data.val_annotations=labels.json"]
    return ["data=coco", "data.root=images", *files]
