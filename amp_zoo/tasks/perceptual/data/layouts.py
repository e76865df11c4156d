"""Find the image files in each folder layout. No image is decoded here."""

from collections.abc import Collection
from pathlib import Path

from amp_zoo.data.files import match_files
from amp_zoo.data.fingerprints import fingerprint
from amp_zoo.data.photos import photo_files
from amp_zoo.data.reader import ImageReader, list_images
from amp_zoo.data.record import DataRecord
from amp_zoo.data.splits import Sample, Splitter, sample_of, seeded_choice, seeded_rule
from amp_zoo.errors import require_path
from amp_zoo.tasks.perceptual.config import DataConfig

Files = tuple[Path, ...]  # a clean image alone, or a degraded image and its clean target


def find_split(
    config: DataConfig, reader: ImageReader, record: DataRecord
) -> tuple[list[Files], list[Files]]:
    """Return the files of each sample to train on, and of each to score."""
    if config.name == "photos":
        return [(x,) for x in photo_files("train")], [(x,) for x in photo_files("validation")]
    trained: dict[Sample, Files] = {}
    if config.val_root:
        if record.needs_training_data:
            trained = _find(config, config.root, "data.root", reader)
        scored = _find(config, config.val_root, "data.val_root", reader)
        splitter = Splitter(record, config.root, f"data.val_root={config.val_root}")
        sides = splitter.given(list(trained), list(scored))
    else:
        splitter = Splitter(record, config.root, seeded_rule(config.val_share, config.split_seed))
        trained = scored = _find(config, config.root, "data.root", reader, splitter.unneeded())
        sides = splitter.hold_out(
            list(scored), lambda count: seeded_choice(count, config.val_share, config.split_seed)
        )
    train = _checked(list(trained.values()), sides[0], reader) if record.needs_training_data else []
    return train, _checked(list(scored.values()), sides[1], reader)


def _checked(samples: list[Files], indices: list[int], reader: ImageReader) -> list[Files]:
    chosen = [samples[index] for index in indices]
    for files in zip(*chosen, strict=True):
        reader.check(files)
    return chosen


def _find(
    config: DataConfig,
    root: Path | None,
    key: str,
    reader: ImageReader,
    unneeded: Collection[str] = (),
) -> dict[Sample, Files]:
    root = require_path(root, key)
    if config.name == "images":
        return {sample_of(file, root): (file,) for file in list_images(root, key)}
    inputs, targets = root / config.input_folder, root / config.target_folder
    degraded, clean = list_images(inputs, key), list_images(targets, key)
    pairs = match_files(degraded, inputs, clean, targets, reader.broken, unneeded=unneeded)
    # A pair counts as its clean image, which several degraded ones may share.
    return {
        Sample(image.relative_to(inputs).as_posix(), target, fingerprint(image)): (image, target)
        for image, target in pairs
    }
