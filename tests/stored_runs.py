"""Copy release 0.1.0's stored runs into a test's folder."""

import shutil
import tarfile
from pathlib import Path

TASKS = ["optic_flow", "perceptual", "domain_adaptation", "mask_rcnn", "keypoint_rcnn"]
_STORED = Path(__file__).parent / "stored" / "0.1.0"


def stored_run(task):
    """Return the folder of a fresh copy of the task's run, which was trained in `amp`."""
    name = f"{task}-amp-seed0"
    if (_STORED / name).is_dir():
        shutil.copytree(_STORED / name, name)
    else:
        with tarfile.open(_STORED / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
    return Path(name).resolve()
