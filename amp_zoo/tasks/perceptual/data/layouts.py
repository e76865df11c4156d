"""Find the image files in each folder layout. No image is decoded here."""

from pathlib import Path

from amp_zoo.broken_files import BrokenFiles
from amp_zoo.data.files import match_files
from amp_zoo.data.images import find_images
from amp_zoo.data.photos import photo_files
from amp_zoo.data.splits import seeded_split
from amp_zoo.errors import require_path
from amp_zoo.tasks.perceptual.config import DataConfig

Files = tuple[Path, ...]  # a clean image alone, or a degraded image and its clean target


def find_split(config: DataConfig, broken: BrokenFiles) -> tuple[list[Files], list[Files]]:
    """Return the files of each sample to train on, and of each to score."""
    if config.name == "photos":
        return [(x,) for x in photo_files("train")], [(x,) for x in photo_files("validation")]
    files = _find(config, require_path(config.root, "data.root"), "data.root", broken)
    if config.val_root:
        return files, _find(config, config.val_root, "data.val_root", broken)
    return seeded_split(files, config.val_share, config.split_seed)


def _find(config: DataConfig, root: Path, key: str, broken: BrokenFiles) -> list[Files]:
    if config.name == "images":
        return [(file,) for file in find_images(root, key, broken)]
    inputs, targets = root / config.input_folder, root / config.target_folder
    degraded, clean = find_images(inputs, key, broken), find_images(targets, key, broken)
    return list(match_files(degraded, inputs, clean, targets, broken))
