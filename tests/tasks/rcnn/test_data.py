import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis.extra.numpy import arrays
from PIL import Image
from torchvision.ops import masks_to_boxes

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import write_png
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data import datasets, transfer
from amp_zoo.tasks.rcnn.data.coco_file import read_coco
from amp_zoo.tasks.rcnn.data.scenes import decode_mask, encode_mask
from amp_zoo.tasks.rcnn.data.skeleton import mirror_order, oks_sigmas, warn_if_no_standard_sigmas
from amp_zoo.tasks.rcnn.data.source import DataSource
from amp_zoo.tasks.rcnn.sizes import Sizes
from tests.helpers import assert_identical, job
from tests.tasks.rcnn.samples import TASKS, finished_target, real_coco, small_coco, write_coco


def split_of(head, *overrides):
    config = job(TASKS[head], *overrides).task_config.data
    return DataSource(config, head, None).load_data(BrokenFiles(), DataRecord())


def target_of(split, head, index=0, size=(40, 60)):
    return finished_target(split.train[index], size, head, split.classes)


def test_polygons_run_lengths_crowds_sparse_ids_and_empty_images():
    split = split_of("mask", *write_coco(small_coco()))
    assert (split.classes.ids, split.classes.names) == ([7, 90], ["carp", "pike"])
    target = target_of(split, "mask", size=(80, 120))
    assert target["labels"].tolist() == [2, 1]
    assert target["boxes"].tolist() == [[20, 10, 60, 30], [100, 0, 110, 80]]
    assert target["masks"].sum((1, 2)).tolist() == [800, 800]
    assert masks_to_boxes(target["masks"]).tolist() == [[20, 10, 59, 29], [100, 0, 109, 79]]
    assert [x.is_crowd for x in split.validation[0].instances] == [False, False, True]
    empty = target_of(split, "mask", index=2)
    assert (empty["boxes"].shape, empty["masks"].shape) == ((0, 4), (0, 40, 60))


def test_a_flip_mirrors_and_swaps_keypoints_and_leaves_unlabelled_ones():
    split = split_of("keypoint", *write_coco(small_coco()))
    target = target_of(split, "keypoint", index=1)
    order = mirror_order(split.classes.keypoints)
    flipped = datasets.flip_target(target, 60, order)
    assert flipped["boxes"].tolist() == [[30, 5, 50, 15]]
    assert flipped["keypoints"].tolist() == [[[40, 6, 2], [0, 0, 0], [32, 14, 1]]]
    assert_identical(datasets.flip_target(flipped, 60, order), target)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("nose left_eye right_eye", [0, 2, 1]),
        ("RightEar tail LeftEar", [2, 1, 0]),
        ("snout forelegL1 forelegR1 hindlegL1 hindlegR1", [0, 2, 1, 4, 3]),
        ("r_paw l_paw lknee rknee ear.L ear.R", [1, 0, 3, 2, 5, 4]),
        ("tail collar rump", [0, 1, 2]),
        (
            "LeftEyeLeftCorner LeftEyeRightCorner RightEyeLeftCorner RightEyeRightCorner",
            [3, 2, 1, 0],
        ),
        ("nose left_eye", None),
        ("nose l_eye r_eye l_ear", None),
    ],
)
def test_flip_pairs_come_from_the_names(names, order):
    assert mirror_order(names.split()) == order


def test_sigmas_are_cocos_for_its_names_and_else_uniform_with_a_warning(caplog):
    assert oks_sigmas(["nose", "right_hip"], None) == [0.026, 0.107]
    assert oks_sigmas(["a", "b"], [0.1, 0.2]) == [0.1, 0.2]
    assert not caplog.text
    assert oks_sigmas(["a", "b"], None) == [0.05, 0.05]
    warn_if_no_standard_sigmas(["a", "b"])
    assert "no standard sigmas" in caplog.text
    with pytest.raises(UserError, match="1 values for 2"):
        oks_sigmas(["a", "b"], [0.1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_untidy_export_gives_the_same_targets_and_counts_what_it_drops(encoding, caplog):
    expected = target_of(split_of("mask", *write_coco(small_coco())), "mask")
    content = small_coco()
    for image in content["images"]:
        image |= {"id": str(image["id"]), "file_name": f"C:\\labelling\\{image['file_name']}"}
    first = content["annotations"][0]
    content["annotations"] += [
        first | {"segmentation": [[1, 1, 2, 2]]},
        first | {"segmentation": []},
        first | {"bbox": [60, 0, 5, 5]},
        first | {"image_id": 404},
    ]
    first["category_id"] = 90.0
    content["annotations"][1]["segmentation"] = {"size": ["40", "60"], "counts": [2000, 200, 200]}
    for key in ("area", "iscrowd", "bbox"):
        del first[key]
    split = split_of("mask", *write_coco(content, encoding))
    assert_identical(target_of(split, "mask"), expected)
    assert split.train[0].instances[0].area == 200
    for reason in ("2 annotations with no polygon", "1 annotations with a box", "unknown image_id"):
        assert reason in caplog.text


@pytest.mark.parametrize(
    ("head", "section", "change", "message"),
    [
        ("mask", "images", {"file_name": "lost.png"}, "lacks lost.png"),
        ("mask", "images", {"id": 5}, r"images\[2\].*used twice"),
        ("mask", "images", {"width": None}, r"images\[0\]"),
        ("mask", "annotations", {"bbox": [1, 2]}, r"annotations\[0\]"),
        ("mask", "annotations", {"segmentation": {"size": [40, 60], "counts": [9999]}}, "add up"),
        ("mask", "annotations", {"segmentation": [[0, 0, 1e9, 0, 1, 1]]}, "far outside"),
        ("keypoint", "annotations", {"keypoints": [1, 2, 2]}, "3 keypoint values, not 9"),
        ("keypoint", "categories", {"keypoints": ["other"]}, "different keypoints"),
        ("keypoint", "images", {"width": 61}, "p70.png is 60×40"),
    ],
)
def test_a_bad_entry_is_named(head, section, change, message):
    content = small_coco()
    content[section][0] |= change
    with pytest.raises(UserError, match=message):
        split_of(head, *write_coco(content)).train[0]


@pytest.mark.parametrize("labelled_upright", [True, False])
def test_an_exif_rotated_image_is_read_the_way_it_was_labelled(labelled_upright):
    overrides = write_coco(small_coco())
    image, exif = Image.open("images/p70.png"), Image.Exif()
    expected = torch.tensor(np.array(image)).permute(2, 0, 1)
    exif[0x0112] = 6
    stored = image.transpose(Image.Transpose.ROTATE_90) if labelled_upright else image
    stored.save("images/p70.png", exif=exif)
    assert torch.equal(split_of("mask", *overrides).train[0].image, expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(arrays(bool, (40, 60)))
def test_compressed_run_lengths_are_read_as_pycocotools_wrote_them(mask):
    mask[5, 10] = True  # inside its box
    content = small_coco()
    content["annotations"][0]["segmentation"] = encode_mask(mask)
    Path("labels.json").write_text(json.dumps(content))
    outline = read_coco(Path("labels.json"), "mask").instances(0)[0].outline
    assert np.array_equal(decode_mask(outline), mask)


def test_without_val_annotations_the_split_is_disjoint_and_the_same_for_each_seed(real_data):
    overrides = [x for x in real_coco(real_data, "mask") if "val_" not in x]

    def ids(*more):
        split = split_of("mask", *overrides, *more)
        return [set(part.numbers.tolist()) for part in (split.train, split.validation)]

    train, validation = ids()
    assert (len(train), len(validation), len(train | validation)) == (22, 6, 28)
    assert ids("seed=1") == [train, validation] != ids("data.split_seed=1")


@pytest.mark.parametrize(
    ("head", "folder", "objects"),
    [
        ("mask", "cvat", 17),
        ("mask", "roboflow", 39),
        ("mask", "label_studio", 3),
        ("mask", "labelme", 12),
        ("keypoint", "keypoints_horse10", 3),
        ("keypoint", "keypoints_zebra", 2),
    ],
)
def test_real_exports_load_whole(head, folder, objects, real_data):
    root = real_data / "coco_exports" / folder
    (file,) = root.rglob("*.json")
    images = root / "images" if (root / "images").is_dir() else file.parent
    split = split_of(
        head,
        "data=coco",
        f"data.root='{images}'",
        f"data.annotations='{file}'",
        "data.val_share=0",
    )
    targets = [target_of(split, head, index) for index in range(len(split.train))]
    assert sum(len(target["boxes"]) for target in targets) == objects


def test_penn_fudan_holds_out_the_last_30_by_name(real_data):
    root = real_data / "PennFudanPed"
    split = split_of("mask", "experiment=penn_fudan", f"data.root='{root}'")
    names = sorted((root / "PNGImages").iterdir())
    assert [image for image, _ in split.validation.files] == names[-30:]
    assert [image for image, _ in split.train.files] == names[:-30]
    scenes = [part[i] for part in (split.train, split.validation) for i in range(len(part))]
    assert sum(len(scene.instances) for scene in scenes) == 306


@pytest.mark.parametrize("head", TASKS)
def test_synthetic_objects_are_labelled_where_they_are_visible(head):
    scenes, visibilities = split_of(head).validation, set()
    for index in range(20):
        instances = scenes[index].instances
        masks = torch.stack([decode_mask(x.outline) for x in instances])
        assert masks.sum(0).max() == 1
        for instance, mask in zip(instances, masks, strict=True):
            for x, y, visibility in torch.tensor(instance.keypoints).view(-1, 3).long().tolist():
                visibilities.add(visibility)
                assert visibility == 0 or mask[y, x] == (visibility == 2)
    assert visibilities == ({0, 1, 2} if head == "keypoint" else set())


def train_samples(head, *overrides):
    config = job(TASKS[head], *overrides).task_config
    split = split_of(head, *overrides)
    return datasets.TrainSamples(split, head, config.data, Sizes.of(config, {}))


def test_image_mask_and_box_flip_together():
    overrides = write_coco(small_coco())
    image = torch.zeros(3, 40, 60)
    image[:, 5:15, 10:30] = 1
    write_png(Path("images/p0.png"), image)
    samples, lefts = train_samples("mask", *overrides, "data.short_sides=[40]"), set()
    batch = transfer.finish_batch(datasets.collate([samples[1] for _ in range(12)]))
    for image, target in zip(batch["image"], batch["target"], strict=True):
        masks, boxes = target["masks"], target["boxes"]
        assert torch.equal(masks[0].float(), image[0])
        assert torch.equal(masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1]), boxes)
        lefts.add(boxes[0, 0].item())
    assert lefts == {10, 30}


@pytest.mark.parametrize(("side", "handed", "area"), [(80, (40, 60), 800), (16, (16, 24), 32)])
def test_workers_hand_over_uint8_at_the_smaller_size(side, handed, area):
    sample = train_samples("mask", *write_coco(small_coco()), f"data.short_sides=[{side}]")[1]
    pixels, columns, _, _ = sample["scene_pixels"]
    assert (pixels.shape, columns.shape) == ((*handed, 3), (1, *handed[::-1]))
    assert pixels.dtype == columns.dtype == torch.uint8
    batch = transfer.finish_batch(datasets.collate([sample]))
    assert batch["image"][0].shape == (3, side, side * 3 // 2)
    assert batch["target"][0]["masks"].sum() == area
    assert "masks" not in sample["target"]  # a repeated step meets the same batch
    assert_identical(transfer.finish_batch(batch), batch)  # floats pass through


def test_images_are_filtered_and_grouped_as_configured():
    content = small_coco()
    content["images"][2] |= {"height": 90}
    overrides = write_coco(content)
    Image.new("RGB", (60, 90)).save("images/p5.png")
    assert train_samples("mask", *overrides).groups == [5, 5, 2]
    assert train_samples("mask", *overrides, "data.group_by_aspect=false").groups is None
    assert len(train_samples("mask", *overrides, "data.skip_empty=true")) == 2
    assert len(train_samples("keypoint", *overrides, "data.min_keypoints=3")) == 1


def test_validation_on_training_images_and_a_file_of_crowds_are_refused():
    content = small_coco()
    Path("val.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="leads to training images"):
        split_of("mask", *write_coco(content), "data.val_annotations=val.json")
    content["annotations"] = [x | {"iscrowd": 1} for x in content["annotations"]]
    with pytest.raises(UserError, match="no object but crowds"):
        split_of("mask", *write_coco(content))
