"""Store a short run of each task, as the amp_zoo on `sys.path` writes it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python make_archives.py NEW_FOLDER

A ResNet-18 and its optimiser take 135 MB. So all but a few channels start at zero, where they
stay, and each run folder packs into an archive that is small enough for git.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from amp_zoo.cli.compose import import_name
from amp_zoo.cli.main import main

LIVE_CHANNELS = 8
RCNN = (
    *("task.model.backbone_weights=random", "task.model.fpn_channels=8", "task.model.box_width=8"),
    *("task.model.head_widths=[8]", "task.optimizer.lr=0.01", "trainer.steps=80"),
)
RUNS = {
    "optic_flow": (
        "optic_flow.task.OpticFlow",
        *("task.model.pwc_lite.pyramid=[4,4]", "task.model.pwc_lite.decoder=[4,4]"),
        *("task.model.pwc_lite.context=[]", "data.crop=[32,32]", "trainer.steps=4"),
    ),
    "shared_pyramid": (
        "optic_flow.task.OpticFlow",
        *("task.model.shared_pyramid.pyramid=[4,4]", "task.model.shared_pyramid.decoder=[4,4]"),
        *("task.model.shared_pyramid.context=[]", "data.crop=[32,32]", "trainer.steps=4"),
    ),
    "perceptual": (
        "perceptual.task.Perceptual",
        *("task.model.weights=random", "task.loss.weights=random", "task.loss.layers=[relu1_2]"),
        *("task.model.decoder=[8,8,8,8,8]", "data.max_side=64", "trainer.steps=20"),
    ),
    "mask_rcnn": ("rcnn.task.MaskRcnn", *RCNN),
    "keypoint_rcnn": ("rcnn.task.KeypointRcnn", *RCNN),
    "domain_adaptation": (
        "domain_adaptation.task.DomainAdaptation",
        *("task.model.weights=random", "task.model.discriminator_width=1", "trainer.steps=24"),
        *("task.stages=[warmup,soft_labels,prototypes,stage1]", "trainer.batch_size=2"),
    ),
}


def task_of(name):
    return "optic_flow" if name == "shared_pyramid" else name


def start_thin(task_class):
    load_pretrained = task_class.load_pretrained

    @torch.no_grad()
    def load_and_thin_out(task):
        sources = load_pretrained(task)
        for name, parameter in task.named_parameters():
            if any(part in name for part in ("backbone", "encoder", "features", "head.")):
                if len(parameter) >= 64:
                    parameter[LIVE_CHANNELS:] = 0
                if parameter.dim() == 4 and parameter.shape[1] >= 64:
                    parameter[:, LIVE_CHANNELS:] = 0
        return sources

    task_class.load_pretrained = load_and_thin_out


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    for name, (class_name, *overrides) in RUNS.items():
        start_thin(import_name(f"amp_zoo.tasks.{class_name}"))
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            folder = Path(f"{name}-amp-seed0")
            common = ("device=cpu", "precision.initial_scale=64", "data.val_samples=4")
            assert main([f"task={task_of(name)}", *overrides, *common, f"output_dir={folder}"]) == 0
            with tarfile.open(target / f"{folder}.tar.xz", "w:xz") as archive:
                for file in ("config.yaml", "summary.json", "checkpoints/last.pt"):
                    archive.add(folder / file, filter=anonymous)
