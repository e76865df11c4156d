"""In every task, the split survives changes to the files, and no image is on both of its sides."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError
from amp_zoo.tasks.domain_adaptation.data import datasets as adaptation
from amp_zoo.tasks.optic_flow.data import datasets as flow
from amp_zoo.tasks.perceptual.data import datasets as perceptual
from amp_zoo.tasks.rcnn.data.coco_layout import find_listed
from amp_zoo.tasks.rcnn.data.scenes import Classes
from amp_zoo.tasks.rcnn.data.source import DataSource
from tests.data.image_files import stored_as
from tests.helpers import job, write_video

LAYOUTS = {
    "images": ("task=perceptual", "data=images", "data.root=d/images", "data.val_share=0.2"),
    "paired": (
        *("task=perceptual", "data=paired", "data.root=d", "data.val_share=0.2"),
        *("data.input_folder=images", "data.target_folder=PNGImages"),
    ),
    "coco": ("task=mask_rcnn", "data=coco", "data.root=d/images", "data.annotations=d/a.json"),
    "penn_fudan": ("task=mask_rcnn", "data=penn_fudan", "data.root=d", "data.val_share=0.2"),
    "frames": ("data=video", "data.root=d/images", "data.val_share=0.2"),
    "label_folders": (
        *("task=domain_adaptation", "data=label_folders", "data.class_names=[a,b]", "data.root=."),
        *("data.source=d", "data.target=d", "data.validation=v", "data.size=[48,72]"),
    ),
}
GIVEN = {
    "images": ["data.val_root=v/images"],
    "paired": ["data.val_root=v"],
    "coco": ["data.val_root=v/images", "data.val_annotations=v/a.json"],
    "penn_fudan": ["data.val_root=v"],
    "frames": ["data.val_root=v/images"],
    "label_folders": [],
}
SHUFFLED = ["images", "paired", "coco", "penn_fudan"]
SPLIT = [*SHUFFLED, "frames"]
EVERY = {f"{level}": level for level in range(20)}


def lay_out(levels, root="d"):
    """Write all layouts at once. Each image is one flat grey level, by which it is known."""
    shutil.rmtree(root, ignore_errors=True)
    mask = Image.fromarray(np.eye(8, 12, dtype=np.uint8))
    for folder in ("images", "PNGImages", "labels", "PedMasks"):
        Path(root, folder).mkdir(parents=True)
    for name, level in levels.items():
        for folder in ("images", "PNGImages"):
            Image.new("L", mask.size, level).save(f"{root}/{folder}/{name}.png")
        mask.save(f"{root}/labels/{name}.png")
        mask.save(f"{root}/PedMasks/{name}_mask.png")
    content = {
        "images": [
            {"id": n, "file_name": f"{name}.png", "height": 8, "width": 12}
            for n, name in enumerate(levels)
        ],
        "annotations": [
            {"image_id": n, "category_id": 1, "segmentation": [[0, 0, 5, 0, 5, 5]]}
            for n in range(len(levels))
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    Path(root, "a.json").write_text(json.dumps(content))


@pytest.fixture
def load():
    """Return a function that gives the training images, the validation images, and the record."""
    configs = {}

    def load(layout, *overrides, purpose="start", stored=None, may_skip=False, show=grey_level):
        if (key := (layout, *overrides)) not in configs:
            configs[key] = job(*LAYOUTS[layout], *overrides).task_config.data
        config, record, broken = configs[key], DataRecord(purpose, stored), BrokenFiles(may_skip)
        if layout in ("images", "paired"):
            data = perceptual.load_data(config, broken, record)
            sides = [
                [next(x.frames()) for x in side.clips] for side in (data.train, data.validation)
            ]
        elif layout == "frames":
            split = flow.find_split(config, 2, ImageReader(broken), record)
            spans = split.train, split.validation
            sides = [
                [y for x in side for y in x.clip.read(x.frames[0], len(x.frames))] for side in spans
            ]
        elif layout == "label_folders":
            data = adaptation.load_data(config, broken, record)
            sides = [[x[n][0] for n in range(len(x))] for x in (data.source, data.validation)]
        else:
            classes = Classes([1], ["thing"]) if (layout, purpose) == ("coco", "evaluate") else None
            data = DataSource(config, "mask", classes).load_data(broken, record)
            sides = [[x[n].image for n in range(len(x))] for x in (data.train, data.validation)]
        return *([show(image) for image in side] for side in sides), record

    return load


def grey_level(image):
    return int(image[0, 0, 0])


@pytest.mark.parametrize("layout", SPLIT)
def test_files_that_go_come_or_return_move_no_other_across_the_split(layout, load, caplog):
    lay_out(EVERY)
    train, validation, record = load(layout)
    assert (len(train), len(validation), caplog.text) == (16, 4, "")
    assert load(layout, purpose="resume", stored=record.stored)[2].changes == {}

    gone = {*train[:6], validation[0]}
    lay_out({"0a": 100, "0b": 101} | {name: x for name, x in EVERY.items() if x not in gone})
    now_train, now_validation, record = load(layout, purpose="resume", stored=record.stored)
    assert (sorted(now_train), now_validation) == ([*train[6:], 100, 101], validation[1:])
    assert "The training data has changed: 6 gone" in caplog.text
    assert "2 added (0a.png, 0b.png)" in record.changes["training"]
    assert record.changes["validation"] == f"1 gone ({validation[0]}.png)"

    lay_out(EVERY)
    assert sorted(load(layout, purpose="resume", stored=record.stored)[1]) == validation


@pytest.mark.parametrize("layout", SHUFFLED)
def test_a_new_export_under_each_others_names_gives_the_same_samples_in_order(layout, load):
    lay_out(EVERY)
    *before, record = load(layout)
    lay_out({f"{(level + 7) % 20}": level for level in reversed(range(20))})
    assert list(load(layout, purpose="resume", stored=record.stored)[:2]) == before
    assert sorted(load(layout, stored=record.stored)[1]) == before[1]  # a new run from its weights
    lay_out({f"photo_{19 - level}": level for level in range(20)})
    *now, record = load(layout, purpose="resume", stored=record.stored)
    assert (now, record.changes) == (before, {})


@pytest.mark.parametrize("layout", ["images", "coco", "frames"])
def test_a_split_that_cannot_be_kept_is_refused_and_another_one_is_warned_of(layout, load, caplog):
    lay_out(EVERY)
    train, _, record = load(layout)
    assert len(load(layout, "data.val_share=0.5", purpose="resume", stored=record.stored)[1]) == 10
    assert "6 of its 10 files are also trained on" in caplog.text

    lay_out({f"{level}": level for level in train})
    with pytest.raises(UserError, match="none of the files that the checkpoint held out"):
        load(layout, purpose="resume", stored=record.stored)
    lay_out({f"other{level}": 100 + level for level in range(20)})
    with pytest.raises(UserError, match="not those that the run began with"):
        load(layout, purpose="resume", stored=record.stored)
    assert len(load(layout, purpose="evaluate", stored=record.stored)[1]) == 4
    assert "some that it was trained on are now scored" in caplog.text


def test_the_split_of_an_unlisted_run_is_made_again_when_a_listed_image_is_gone(load):
    lay_out(EVERY)
    held_out = [3, 7, 12, 15]  # as release 0.1.0 splits 20 images
    assert load("coco")[1] == held_out
    Path("d/images/0.png").unlink()
    stored = load("coco", purpose="recover", stored="")[2].without_leaks()
    assert load("coco", purpose="resume", stored=stored, may_skip=True)[1] == held_out


@pytest.mark.parametrize("layout", SPLIT)
def test_an_unlisted_run_is_not_split_without_proof(layout, load):
    lay_out(EVERY)
    with pytest.raises(UserError, match="could be scored on images that it was trained on"):
        load(layout, purpose="evaluate", stored="")


def test_a_video_is_cut_where_it_was_when_it_grows_or_shrinks(load):
    def frames(count, **options):
        Path("d/images").mkdir(parents=True, exist_ok=True)
        levels = 8 * torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1)
        write_video("d/images/v.mkv", levels.expand(-1, 3, 16, 16).contiguous(), "ffv1")
        return load("frames", show=lambda image: round(grey_level(image) / 8), **options)

    *sides, record = frames(20)
    assert sides == [list(range(16)), list(range(16, 20))]
    for count in (18, 30):
        *sides, now = frames(count, purpose="resume", stored=record.stored)
        assert sides == [list(range(16)), list(range(16, count))]
        assert "changed" in now.changes["validation"]


@pytest.mark.parametrize("layout", SHUFFLED)
def test_copies_of_an_image_stay_on_one_side(layout, load, caplog):
    lay_out({f"{number}": number % 10 for number in range(20)})
    train, validation, _ = load(layout)
    assert (len(train), len(validation), set(train) & set(validation)) == (16, 4, set())
    assert "10 images occur more than once, such as 0.png and 10.png" in caplog.text


def test_an_image_that_a_coco_file_lists_twice_stays_on_one_side(load):
    lay_out(EVERY)
    content = json.loads(Path("d/a.json").read_text())
    for image in content["images"]:
        image["file_name"] = f"{'./' * (image['id'] % 2)}{image['id'] // 2}.png"
    Path("d/a.json").write_text(json.dumps(content))
    train, validation, record = load("coco")
    assert (len(train), len(validation), set(train) & set(validation)) == (16, 4, set())
    assert load("coco", purpose="resume", stored=record.stored)[:2] == (train, validation)


def test_large_files_that_agree_in_size_and_middle_are_no_copies(load, caplog):
    Path("d/images").mkdir(parents=True)
    for level in range(10):
        image = Image.new("L", (200, 200))
        image.putpixel((0, 0), level)
        image.save(f"d/images/{level}.bmp")
    train, validation, record = load("images")
    for level in (*train, validation[0]):
        Path(f"d/images/{level}.bmp").unlink()
    assert not caplog.text
    assert load("images", purpose="evaluate", stored=record.stored)[1] == validation[1:]
    assert "overlaps" not in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_given_validation_data_is_checked_for_overlap_and_scored_alone(layout, load, caplog):
    lay_out(EVERY)
    lay_out({"1": 100, "2": 101}, "v")
    record = load(layout, *GIVEN[layout])[2]
    assert not caplog.text
    lay_out({"1": 100, "copy": 5}, "v")
    load(layout, *GIVEN[layout])
    assert "overlaps the training data: 1 of its 2 files" in caplog.text

    caplog.clear()
    shutil.rmtree("d")
    assert load(layout, *GIVEN[layout], purpose="evaluate", stored=record.stored)[1] == [100, 5]
    assert "copy.png), so the scores are too good" in caplog.text


@pytest.mark.parametrize("layout", SPLIT)
def test_the_held_out_files_alone_are_enough_to_evaluate(layout, load, caplog):
    lay_out(EVERY)
    train, validation, record = load(layout)
    for level in train:
        for name in (f"PedMasks/{level}_mask.png", f"images/{level}.png"):
            Path("d", name).unlink()
    assert load(layout, purpose="evaluate", stored=record.stored)[1] == validation
    assert not caplog.text


@pytest.mark.parametrize("layout", ["paired", "coco", "penn_fudan", "label_folders"])
def test_names_are_matched_in_any_case_and_form_of_their_accents(layout, load):
    lay_out({"Café": 1, "Über": 2})
    lay_out({"other": 3}, "v")
    for path in [*Path("d/images").iterdir(), *Path("d/PedMasks").iterdir()]:
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name).upper()))
    assert sorted(load(layout, *GIVEN[layout])[0]) == [1, 2]


@pytest.mark.parametrize("layout", ["coco", "penn_fudan", "label_folders"])
@pytest.mark.parametrize("tool_applies_exif", [True, False])
def test_all_orientations_follow_what_the_quarter_turns_prove(
    layout, tool_applies_exif, load, caplog
):
    lay_out({f"{orientation}": 0 for orientation in range(1, 9)})
    lay_out({"other": 3}, "v")
    labelled = np.arange(96, dtype=np.uint8).reshape(8, 12)

    def save(name, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = stored_as(labelled, orientation) if tool_applies_exif else labelled
        for folder in ("images", "PNGImages"):
            Image.fromarray(stored).save(f"d/{folder}/{name}.png", exif=exif)

    def are_as_labelled(*overrides):
        options = {"show": lambda image: np.array_equal(image[0], labelled)}
        return load(layout, *GIVEN[layout], *overrides, **options)[0]

    for orientation in range(1, 9):
        save(orientation, orientation)
    assert are_as_labelled() == [True] * 8
    assert "EXIF orientation" not in caplog.text

    for name in range(5, 9):
        save(name, 3)
    assert are_as_labelled(f"data.ignore_exif={not tool_applies_exif}") == [True] * 8
    assert "EXIF orientation" not in caplog.text
    assert are_as_labelled() == [True] + [tool_applies_exif] * 7
    assert "2.png has the EXIF orientation 2" in caplog.text


def relist(rename):
    content = json.loads(Path("d/a.json").read_text())
    for image in content["images"]:
        image["file_name"] = rename(image["file_name"])
    Path("d/a.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("layout", "ending"),
    [*((x, ".BMP") for x in SPLIT), ("images", "_png.rf.0a1b.tif"), ("coco", "_png.rf.0a1b.tif")],
)
def test_files_that_were_converted_to_another_format_keep_their_sides(layout, ending, load):
    lay_out(EVERY)
    train, validation, record = load(layout)
    lay_out({f"{level}": level for level in reversed(range(20)) if level not in train[:6]})
    for path in [*Path("d/images").iterdir(), *Path("d/PNGImages").iterdir()]:
        Image.open(path).save(path.with_name(path.stem + ending))
        path.unlink()
    relist(lambda name: name.replace(".png", ending))
    assert load(layout, purpose="resume", stored=record.stored)[:2] == (train[6:], validation)


def test_an_image_in_two_formats_and_its_copy_stay_on_one_side(load):
    lay_out({f"{level}": level for level in range(10)})
    for level in range(10):
        Image.open(f"d/images/{level}.png").save(f"d/images/{level}.bmp")
        shutil.copy(f"d/images/{level}.png", f"d/images/0 copy {level}.png")
    train, validation, _ = load("images")
    assert (len(train), len(validation), set(train) & set(validation)) == (24, 6, set())


def test_training_files_that_are_listed_in_another_spelling_are_not_needed_to_evaluate(load):
    lay_out({f"Photo {level}": level for level in range(20)})
    relist(lambda name: "C:\\export\\" + name.upper().replace(" ", "%20"))
    train, validation, record = load("coco")
    for level in train:
        Path(f"d/images/Photo {level}.png").unlink()
    assert load("coco", purpose="evaluate", stored=record.stored)[1] == validation


def test_names_that_passed_through_windows_are_found_but_never_twice(load):
    lay_out({"12:30": 1, "café": 2, "a": 3, "A": 4})
    lay_out({"other": 5}, "v")
    Path("d/images/12:30.png").rename("d/images/12_30.png")
    Path("d/images/café.png").rename(os.fsdecode("d/images/café.png".encode("cp1252")))
    assert load("coco", *GIVEN["coco"])[0] == [1, 2, 3, 4]
    Path("d/images/A.png").replace("d/images/a.png")  # as a disk that ignores case does
    with pytest.raises(UserError, match=r"a\.png and A\.png would both be read from"):
        load("coco", *GIVEN["coco"])


def test_predictions_keep_a_files_ids_when_it_has_gained_a_class():
    lay_out({"1": 1})
    config, image = job(*LAYOUTS["coco"]).task_config.data, Path("d/images/1.png").resolve()
    listed = find_listed(config, "mask", Classes([7], ["other"]), [image], ImageReader())
    assert [images.coco.image_id(number) for images, number in listed.values()] == [0]
