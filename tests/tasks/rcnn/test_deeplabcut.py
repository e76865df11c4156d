import json
import shutil
from pathlib import Path

import pytest
import torch

from amp_zoo.data.broken_files import BrokenFiles
from amp_zoo.data.images import write_png
from amp_zoo.data.record import DataRecord
from amp_zoo.errors import UserError
from amp_zoo.tasks.rcnn.data.deeplabcut import read_project
from amp_zoo.tasks.rcnn.data.poses import augment_poses
from amp_zoo.tasks.rcnn.data.scenes import Instance, Scene
from amp_zoo.tasks.rcnn.data.skeleton import flip_order
from amp_zoo.tasks.rcnn.data.source import DataSource
from tests.helpers import job

ONE_ANIMAL = """\
scorer,Ann,Ann,Ann,Ann
bodyparts,nose,nose,tail,tail
coords,x,y,x,y
labeled-data/day1/img0.png,10.5,20.25,50,30
labeled-data/day1/img1.png,,,40,5
labeled-data/day1/img2.png,,,,
"""
THREE_CELLS = """\
scorer,,,Ann,Ann,Ann,Ann
bodyparts,,,nose,nose,tail,tail
coords,,,x,y,x,y
labeled-data,day1,img0.png,10.5,20.25,50,30
labeled-data,day1,img1.png,NaN,NaN,40,5
"""
MERGED_CELLS = """\
scorer,,,Ann,,,
bodyparts,,,nose,,tail,
coords,,,x,y,x,y
labeled-data,day1,img0.png,10.5,20.25,50,30
,,img1.png,,,40,5
"""
WITH_LIKELIHOOD = """\
scorer,Ann,Ann,Ann,Ann,Ann,Ann
bodyparts,nose,nose,nose,tail,tail,tail
coords,x,y,likelihood,x,y,likelihood
labeled-data/day1/img0.png,10.5,20.25,1,50,30,0.9
labeled-data/day1/img1.png,,,,40,5,1
"""
SPELLINGS = {
    "one cell": ONE_ANIMAL,
    "three cells": THREE_CELLS,
    "merged cells": MERGED_CELLS,
    "likelihood": WITH_LIKELIHOOD,
    "backslashes": ONE_ANIMAL.replace("/", "\\"),
    "another machine": ONE_ANIMAL.replace("labeled-data/", "C:\\work\\labeled-data\\"),
    "renamed folder": ONE_ANIMAL.replace("day1", "monday"),
    "german excel": "\ufeff"
    + ONE_ANIMAL.replace(",", ";").replace(".5", ",5").replace(".25", ",25").replace("\n", ";;\r\n")
    + ";;;;\r\n",
}
SEVERAL_ANIMALS = """\
scorer,,,Bo,Bo,Bo,Bo,Bo,Bo,Bo,Bo,Bo,Bo
individuals,,,m1,m1,m1,m1,m2,m2,m2,m2,single,single
bodyparts,,,tail,tail,nose,nose,tail,tail,nose,nose,corner,corner
coords,,,x,y,x,y,x,y,x,y,x,y
labeled-data,day2,img0.png,1,2,3,4,31,32,33,34,9,9
labeled-data,day2,img1.png,,,,,5,6,,,9,9
labeled-data,day2,img2.png,,,,,,,,,9,9
"""


def write_table(text, folder="day1", scorer="Ann"):
    folder = Path("project/labeled-data", folder)
    for number in range(3):
        write_png(folder / f"img{number}.png", torch.rand(3, 40, 60))
    (folder / f"CollectedData_{scorer}.csv").write_bytes(text.encode())
    return folder / f"CollectedData_{scorer}.csv"


def points(root="project"):
    coco = read_project(Path(root), "data.root")
    names = [coco.file_names[x].removeprefix("labeled-data/") for x in range(len(coco))]
    return {name: [x.keypoints for x in coco.instances(n)] for n, name in enumerate(names)}


DAY1 = {"day1/img0.png": [[10.5, 20.25, 2, 50, 30, 2]], "day1/img1.png": [[0, 0, 0, 40, 5, 2]]}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_each_way_of_saving_a_table_gives_the_same_points(text):
    write_table(text)
    assert points() == points("project/labeled-data") == DAY1


def test_folders_and_animals_are_joined_by_the_parts_names(caplog):
    write_table(ONE_ANIMAL), write_table(SEVERAL_ANIMALS, "day2", "Bo")
    write_table(ONE_ANIMAL.replace("day1", "day1_labeled"), "day1_labeled")
    Path("project/config.yaml").write_text("skeleton:\n- [tail, nose]\n- [tail, wing]\n")
    assert points() == DAY1 | {
        "day2/img0.png": [[3, 4, 2, 1, 2, 2], [33, 34, 2, 31, 32, 2]],
        "day2/img1.png": [[0, 0, 0, 5, 6, 2]],
    }
    classes = read_project(Path("project"), "data.root").classes
    assert (classes.keypoints, classes.skeleton) == (["nose", "tail"], [[1, 0]])
    assert "left out: corner" in caplog.text


def test_the_projects_scorer_wins_and_others_fill_in():
    write_table(ONE_ANIMAL)
    write_table(ONE_ANIMAL.replace("10.5", "11").replace(",,,40,5", ",,,,"), scorer="Zoe")
    assert points() == DAY1
    Path("project/config.yaml").write_text("scorer: Zoe\n")
    assert points() == DAY1 | {"day1/img0.png": [[11, 20.25, 2, 50, 30, 2]]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20.25", "2.025.000", "line 4: 2.025.000 is not a number"),
        ("10.5,20.25,50", "105,2025,500", "2 of its 3 points lie outside"),
        ("10.5", "10,5", "line 4 has 6 cells"),
        ("coords,x,y,x,y\n", "", "no rows bodyparts and coords"),
        ("tail,tail", "nose,nose", "two columns for x of nose"),
    ],
)
def test_a_damaged_table_is_named_with_its_fault(old, new, message):
    write_table(ONE_ANIMAL.replace(old, new))
    with pytest.raises(UserError, match=rf"CollectedData_Ann\.csv.*{message}"):
        points()


def test_labels_that_are_only_in_an_h5_are_not_passed_over():
    write_table(ONE_ANIMAL).with_suffix(".h5").touch()
    table = write_table(SEVERAL_ANIMALS, "day2", "Bo")
    table.rename(table.with_suffix(".h5"))
    with pytest.raises(UserError, match=r"CollectedData_Bo\.h5 has no \.csv"):
        points()


def load(*overrides, may_skip=False):
    config = job("task=keypoint_rcnn", "data=deeplabcut", *overrides).task_config.data
    return DataSource(config, "keypoint", None).load_data(BrokenFiles(may_skip), DataRecord())


def test_a_missing_frame_is_named_or_left_out():
    write_table(ONE_ANIMAL), write_table(SEVERAL_ANIMALS, "day2", "Bo")
    Path("project/labeled-data/day2/img0.png").unlink()
    with pytest.raises(UserError, match=r"lacks labeled-data/day2/img0\.png"):
        load("data.root=project")
    split = load("data.root=project", may_skip=True)
    assert len(split.train) + len(split.validation) == 3


def test_another_project_is_scored_by_the_parts_names():
    write_table(SEVERAL_ANIMALS, "day2", "Bo")
    shutil.move("project", "other")
    write_table(ONE_ANIMAL)
    Path("project/config.yaml").touch()
    split = load("data.root=project/config.yaml", "data.val_root=other")
    assert split.validation[0].instances[0].keypoints == [3, 4, 2, 1, 2, 2]


def test_parts_with_no_side_in_their_names_are_not_flipped():
    assert flip_order(["ear1", "ear2", "tail"], None) is None
    assert flip_order(["leftear", "rightear", "tail"], None) == [1, 0, 2]


def test_augmented_points_stay_on_what_they_mark():
    image = torch.zeros(3, 60, 90, dtype=torch.uint8)
    image[0, 18:22, 28:32] = image[1, 33:37, 53:57] = 255
    scene = Scene(
        image, [Instance(1, (25, 15, 35, 25), 1, keypoints=[30, 20, 2, 55, 35, 2, 0, 0, 0])]
    )
    config, noses = job("task=keypoint_rcnn", "data=deeplabcut").task_config.data.augment, set()
    for _ in range(8):
        view = augment_poses(scene, config)
        (moved,) = view.instances
        for channel in (0, 1):
            spot = (view.image[channel] > 0.6 * view.image[channel].max()).nonzero()
            point = (spot.float().mean(0) + 0.5).flip(0).tolist()
            assert moved.keypoints[3 * channel : 3 * channel + 2] == pytest.approx(point, abs=0.6)
            assert moved.box[0] < point[0] < moved.box[0] + moved.box[2]
        assert moved.keypoints[6:] == [0, 0, 0]
        noses.add(round(moved.keypoints[1]))
    assert len(noses) > 3


def test_a_real_project_has_the_points_of_its_coco_twin(real_data):
    twin = json.loads((real_data / "mice/as_coco.json").read_text())["annotations"]
    ours = [animals[0] for animals in points(real_data / "mice").values()]
    assert len(ours) == 116
    for found, expected in zip(ours, twin, strict=True):
        assert found == pytest.approx(expected["keypoints"], abs=0.006)
