"""A config file applies however it was saved, or is refused with its file, line and cause."""

import re
from pathlib import Path

import pytest

from tests.cli.test_config import shown_config
from tests.helpers import refusal

HEADER = "# @package _global_\n"
RECIPE = "defaults:\n  - override /task: perceptual\ntrainer:\n  steps: 10\n"


def save(name, content):
    path = Path("mine", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


SPELLINGS = {
    "bom": "\ufeff" + HEADER + RECIPE,
    "no header": RECIPE,
    "utf-16": (HEADER + RECIPE).encode("utf-16"),
    "crlf": (HEADER + RECIPE).replace("\n", "\r\n"),
    "comments first": "# @author A. Person, é\n" * 40 + HEADER + RECIPE,
    "document marks": f"---\n{HEADER}{RECIPE}...\n",
    "loose header": "#@package: global  # all keys\n" + RECIPE,
    "empty section": HEADER + RECIPE + "data:\n  # noise: 0.1\n",
    "dotted key": RECIPE.replace("trainer:\n  steps", "trainer.steps"),
    "leading zero": RECIPE.replace("10", "010"),
    "trailing tabs": RECIPE.replace("\n", "\t\n"),
    "tabs within lines": RECIPE.replace("steps: 10", "steps:\t10\t# few"),
    "merged anchor": RECIPE.replace("steps: 10", "<<: {steps: 3}\n  steps: 10"),
    "variable": RECIPE.replace("10", "${length}") + "length: 10\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_recipe_applies_in_any_ordinary_spelling(spelling, capsys):
    save("experiment/x.yaml", SPELLINGS[spelling])
    config = shown_config(capsys, "--config-dir", "mine", "experiment=x", "--resolve")
    assert (config["task"]["name"], config["trainer"]["steps"]) == ("perceptual", 10)


@pytest.mark.parametrize(
    ("name", "content", "key", "value"),
    [
        ("experiment/sub/x.yml", "seed: 3\n", "seed", 3),
        ("task/x.yaml", "task: {name: x, _target_: a.B}\nseed: 3\n", "seed", 3),
        ("task/x.yaml", "_target_: a.B\nwidth: 3\n", "task.width", 3),
        (
            "task/x.yaml",
            "defaults: [perceptual, _self_]\ntrainer: {steps: 3}\n",
            "trainer.steps",
            3,
        ),
        ("data/x.yaml", "defaults: [samples, _self_]\nmax_side: 333\n", "data.max_side", 333),
        (
            "data/x.yaml",
            "defaults: [samples, _self_]\ndata: {max_side: 333}\n",
            "data.max_side",
            333,
        ),
        ("precision/x.yaml", "name: amp\nkeep_fp32: [model]\n", "precision.keep_fp32", ["model"]),
        ("precision/x.yaml", "precision: {name: half}\n", "precision.name", "half"),
    ],
)
def test_files_of_every_group_apply_with_a_bom_and_no_header(name, content, key, value, capsys):
    save(name, "\ufeff" + content)
    choice = name.rpartition(".")[0].replace("/", "=", 1)
    actual = shown_config(capsys, "--config-dir", "mine", choice)
    for part in key.split("."):
        actual = actual[part]
    assert actual == value


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("trainer:\n\tsteps: 7\n", 2, "tab"),
        ("seed: 1\n# café\n".encode("cp1252"), 2, "UTF-8"),
        ("seed: 1\ntrainer: {steps: 7\n", 3, "from line 2"),
        ("trainer: {steps: 7}\ntrainer: {batch_size: 1}\n", 2, "duplicate key trainer"),
        ("seed: 1\n---\nseed: 2\n", 2, "another document"),
        ("", 1, "empty"),
        ("trainer:\n\xa0\xa0steps: 7\n", 2, "U+00A0 is no space"),
        ("seed: 1\ndevice:\xa0cpu\n", 2, "U+00A0 is no space"),
        (HEADER + "\ufeffseed: 1\n", 2, "U+FEFF"),
        ("seed: 1\ndevice: c\x00\n", 2, "character"),
        ("# A comment.\nseed: 1\ndevice: {{ device }}\n", 3, "unhashable key"),
        ("- seed: 1\n", 1, "key: value"),
        ("seed: 1\ntrainer:\n  steps:7\n", 2, "key: value"),
        ("seed: 1\ntrainer:\n  stepz: 7\n", 3, "Did you mean 'trainer.steps'?"),
        ("seed: 1\ntrainer:\nsteps: 7\n", 3, "Did you mean 'trainer.steps'?"),
        ("task:\n  optimizer:\n    lr: 0,001\n", 3, "valid number"),
        ("seed: 1\ndata:\n  crop: [64, wide]\n", 3, "data.crop"),
        ("seed: 1\nprecision: amp_bf16\n", 2, "override /precision: amp_bf16"),
        ("defaults:\n  - task: perceptual\n", 2, "override /task: perceptual"),
        ("defaults:\n  - _self_\n  - override /task: perceptul\n", 3, "task/perceptul"),
        ("seed: 1\ndevice: ${nothing}\n", 2, "nothing"),
        ("seed: 1\ndevice: ${open\n", 2, "open"),
        ("seed: 1\nextra: ???\n", 2, "extra"),
        ("seed: 1\nresume: run\n", 2, "command line"),
        ("# A recipe.\n# @package trianer\nsteps: 7\n", 2, "Did you mean 'trainer'?"),
        ("# @package experiment\ntrainer: {steps: 7}\n", 1, "experiment="),
    ],
)
def test_anything_else_gets_its_file_line_and_cause(content, line, cause, capsys):
    save("experiment/x.yaml", content)
    error = refusal(capsys, "--config-dir", "mine", "experiment=x", "--cfg", "job")
    assert re.match(rf"Error: \S*mine/experiment/x.yaml:{line}: ", error), error
    assert cause in error


@pytest.mark.parametrize("content", ["seed: !!int x", "seed: !!bool x", "trainer: &a {steps: *a}"])
def test_a_value_that_yaml_cannot_build_gets_its_file(content, capsys):
    save("experiment/x.yaml", content)
    assert "x.yaml: a value" in refusal(capsys, "--config-dir", "mine", "experiment=x")


def test_a_typed_value_is_not_blamed_on_the_file(capsys):
    save("experiment/x.yaml", RECIPE)
    error = refusal(capsys, "--config-dir", "mine", "experiment=x", "trainer.steps=0")
    assert error.startswith("Error: trainer.steps=0")


def test_a_file_that_a_built_in_one_hides_is_refused(capsys):
    save("experiment/kitti.yaml", RECIPE)
    error = refusal(capsys, "--config-dir", "mine", "experiment=kitti", "--cfg", "job")
    assert "mine/experiment/kitti.yaml" in error and "Rename" in error


@pytest.mark.parametrize(
    ("in_file", "typed", "is_untrained"),
    [
        ("checkpoint: mine", ["input=mine"], False),
        ("input: mine", [], True),
        ("checkpoint: mine", ["input=mine", "checkpoint=null"], True),
    ],
)
def test_paths_in_a_file_choose_the_model_as_typed_ones_do(in_file, typed, is_untrained, capsys):
    save("experiment/x.yaml", f"mode: predict\n{in_file}\n")
    command = ["--config-dir", "mine", "experiment=x", *typed]
    rcnn, flow = (
        shown_config(capsys, *command, f"task={task}")["task"]["model"]
        for task in ("mask_rcnn", "optic_flow")
    )
    assert rcnn["coco_classes"] == is_untrained
    assert flow["name"] == ("shared_pyramid" if is_untrained else "pwc_lite")
