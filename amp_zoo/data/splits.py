"""Hold samples out for validation, and keep them held out when the files change.

A sample is recognised by its name and by its image's content, never by its position.
"""

import dataclasses
import functools
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from amp_zoo.data.fingerprints import fingerprint, fingerprints
from amp_zoo.data.names import composed, origin
from amp_zoo.data.record import DataRecord, Listing, Stamps, short_form
from amp_zoo.errors import UserError, first_few

log = logging.getLogger(__name__)

T = TypeVar("T")

Indices = tuple[list[int], list[int]]  # of the training samples, and of the validation samples


class Sample(NamedTuple):
    """An image as a run remembers it."""

    name: str  # its path below the data's root
    file: Path | str
    labels: str = ""  # a fingerprint of its labels


def sample_of(file: Path, root: Path, label_file: Path | None = None) -> Sample:
    name = file.name if file == root else file.relative_to(root).as_posix()
    return Sample(name, file, fingerprint(label_file) if label_file else "")


def seeded_choice(count: int, fraction: float, seed: int) -> set[int]:
    """Choose a random `fraction` of `count` positions: at least one, and never all.

    `seed` is not the run's, so that runs of all seeds are scored on the same samples.
    """
    if not fraction or count < 2:
        return set()
    generator = random.Random(seed)
    # random() is the one method whose sequence Python promises to keep.
    shuffled = sorted(range(count), key=lambda _: generator.random())
    return set(shuffled[: min(max(1, round(fraction * count)), count - 1)])


def seeded_rule(fraction: float, seed: int) -> str:
    return f"data.val_share={fraction} data.split_seed={seed}"


def evenly_spaced(items: Sequence[T], limit: int | None) -> list[T]:
    """Return at most `limit` items, evenly spaced. None keeps all."""
    count = min(len(items), limit or len(items))
    return [items[index * len(items) // count] for index in range(count)]


@dataclasses.dataclass
class Splitter:
    """Makes or checks one split of the data at `root`, and notes it in the run's record.

    `rule` says how the validation samples are chosen. Under the checkpoint's own rule, each
    sample that it knows keeps its side.
    """

    record: DataRecord
    root: Path | None
    rule: str

    def __post_init__(self) -> None:
        self._earlier = earlier = self.record.earlier()
        self._trained = earlier.trained() if earlier else set()
        self._held_out = earlier.held_out() if earlier else set()
        # The checkpoint's listing, if its split is to be kept.
        self.kept: Listing | None = earlier if earlier and earlier.rule == self.rule else None

    @functools.cached_property
    def _sides_by_origin(self) -> dict[str, bool]:
        """Whether each of the checkpoint's files was held out, for those converted since."""
        assert self.kept is not None
        held_out = dict.fromkeys(map(origin, self.kept.validation), True)
        return held_out | dict.fromkeys(map(origin, self.kept.train), False)

    def hold_out(self, samples: Sequence[Sample], choose: Callable[[int], set[int]]) -> Indices:
        """Split samples. `choose(count)` gives the positions to hold out, of `count` images.

        Copies of one image stay on one side. With nothing held out, all samples are on both.
        """
        images = self.identify(samples)
        copies = _copies(samples, images)
        if repeated := [indices for indices in copies if len(indices) > 1]:
            log.warning(
                "%d images occur more than once, such as %s. Copies stay on one side of the split.",
                *(len(repeated), " and ".join(samples[x].name for x in repeated[0][:2])),
            )
        if self.record.is_unlisted or len(copies) == 1:  # an older run's split knew no copies
            copies = [[index] for index in range(len(samples))]
        chosen = {index for position in choose(len(copies)) for index in copies[position]}
        held_out = self.keep_sides(samples, images, chosen)
        train = [index for index in range(len(samples)) if index not in held_out]
        validation = sorted(held_out)
        if not validation:
            log.warning("Nothing is held out: scores are those of the training data.")
        train, validation = self._finish(samples, images, train, validation)
        return train, validation or train

    def given(self, train: Sequence[Sample], validation: Sequence[Sample]) -> Indices:
        """Note a split that the user has made, and warn if its sides overlap."""
        samples = [*train, *validation]
        sides = list(range(len(train))), list(range(len(train), len(samples)))
        first, second = self._finish(samples, self.identify(samples), *sides)
        return first, [index - len(train) for index in second]

    def unneeded(self) -> set[str]:
        """Return the names of the samples that may be missing: to evaluate, the training ones."""
        if self.record.needs_training_data or self.kept is None or not self.kept.validation:
            return set()
        return set(self.kept.train)

    def identify(self, samples: Sequence[Sample]) -> list[str]:
        """Return the fingerprint of each sample's image."""
        ambiguous = {short_form(x) for x in self._trained | self._held_out if "+" in x}
        return fingerprints([sample.file for sample in samples], ambiguous)

    def keep_sides(
        self, samples: Sequence[Sample], images: Sequence[str], chosen: set[int]
    ) -> set[int]:
        """Return the indices to hold out: those of the checkpoint's split, or else `chosen`.

        A file that the checkpoint does not know could be a changed copy of one that it was trained
        on. So it is held out only in a new run.
        """
        if self.record.is_unlisted and chosen and self.record.purpose != "recover":
            raise UserError(
                f"The checkpoint does not list its files, and neither their times nor its score "
                f"prove that {self.root} is as it was. So it could be scored on images that it was "
                "trained on. Restore the files, or give others to score as data.val_root."
            )
        if self.kept is None or not self.kept.validation or self._is_other_data(samples, images):
            return chosen
        sides = [
            self._was_held_out(x.name, image) for x, image in zip(samples, images, strict=True)
        ]
        unknown = {index for index, side in enumerate(sides) if side is None}
        held_out = {index for index, side in enumerate(sides) if side}
        if self.record.purpose == "start":
            held_out |= unknown & chosen
        elif unknown and self.record.purpose == "evaluate":
            names = first_few([samples[index].name for index in sorted(unknown)], 2)
            log.warning("%d files are new, and not scored: %s.", len(unknown), names)
        if not held_out:
            raise UserError(
                f"{self.root} has none of the files that the checkpoint held out for validation "
                f"({first_few(list(self.kept.validation), 2)}). Restore them, or give other "
                "validation data."
            )
        if len(held_out) == len(samples) and self.record.needs_training_data:
            raise UserError(f"{self.root} has only files that are held out for validation.")
        return held_out

    def note(self, train: Stamps, validation: Stamps) -> None:
        """Record the split, and warn of validation images that are or were trained on."""
        self.record.note(self.root, self.rule, train, validation)
        trained = self._trained | {image for image, _ in train.values()}
        if leaked := [name for name, (image, _) in validation.items() if _among(image, trained)]:
            log.warning(
                "The validation data overlaps the training data: %d of its %d files are also "
                "trained on (%s), so the scores are too good.",
                *(len(leaked), len(validation), first_few(leaked, 2)),
            )

    def _is_other_data(self, samples: Sequence[Sample], images: Sequence[str]) -> bool:
        assert self.kept is not None
        known_images = self._trained | self._held_out
        if any(_among(image, known_images) for image in images):
            return False
        if 2 * sum(origin(x.name) in self._sides_by_origin for x in samples) > len(samples):
            return False
        if self.record.purpose == "resume" and str(self.root) == self.kept.root:
            raise UserError(
                f"The files in {self.root} are not those that the run began with, so it is unknown "
                "which were held out. Restore them, or start a new run with checkpoint=."
            )
        log.log(
            logging.INFO if self.record.purpose == "start" else logging.WARNING,
            "The checkpoint knows none of these files, so they are split afresh. If they are its "
            "own images, renamed and encoded again, some that it was trained on are now scored.",
        )
        return True

    def _was_held_out(self, name: str, image: str) -> bool | None:
        """Return the side that a sample had, or None. Content counts before the name."""
        assert self.kept is not None
        name = composed(name)
        if name in self.kept.validation and _among(image, self.kept.validation[name][:1]):
            return True
        if _among(image, self._trained):
            return False
        if _among(image, self._held_out) or name in self.kept.validation:
            return True
        return False if name in self.kept.train else self._sides_by_origin.get(origin(name))

    def _finish(
        self, samples: Sequence[Sample], images: list[str], train: list[int], validation: list[int]
    ) -> Indices:
        """Put both sides in their old order, on which batches and scores depend, and note them."""
        if self.kept and self.record.purpose != "start":
            train = _in_order(train, samples, images, self.kept.train)
            validation = _in_order(validation, samples, images, self.kept.validation)
        self.note(stamps(train, samples, images), stamps(validation, samples, images))
        return train, validation


def stamps(indices: Iterable[int], samples: Sequence[Sample], images: Sequence[str]) -> Stamps:
    """Return what the record keeps of these samples, but for those whose file is missing."""
    return {composed(samples[i].name): (images[i], samples[i].labels) for i in indices if images[i]}


def _among(image: str, known: Collection[str]) -> bool:
    return image in known or short_form(image) in known


def _copies(samples: Sequence[Sample], images: Sequence[str]) -> list[list[int]]:
    """Group the indices of samples that have one content, or one name but for the format."""
    copy_of = list(range(len(samples)))  # each points to an earlier copy, or to itself

    def first_copy(index: int) -> int:
        while copy_of[index] != index:
            index = copy_of[index]
        return index

    contents = [image or sample.name for sample, image in zip(samples, images, strict=True)]
    for keys in (contents, [origin(sample.name) for sample in samples]):
        first_with: dict[str, int] = {}
        for index, key in enumerate(keys):
            if (other := first_with.setdefault(key, index)) != index:
                earlier, later = sorted((first_copy(index), first_copy(other)))
                copy_of[later] = earlier
    groups = defaultdict(list)  # in the order of first occurrence
    for index in range(len(samples)):
        groups[first_copy(index)].append(index)
    return list(groups.values())


def _in_order(
    indices: list[int], samples: Sequence[Sample], images: Sequence[str], earlier: Stamps
) -> list[int]:
    """Sort samples as the earlier listing had them, with new ones last."""
    names = {index: composed(samples[index].name) for index in indices}
    if list(dict.fromkeys(names.values())) == list(earlier):  # repeated entries keep their places
        return indices
    by_name = {name: place for place, name in enumerate(earlier)}
    by_origin = {origin(name): place for name, place in by_name.items()}
    by_image = {short_form(image): place for place, (image, _) in enumerate(earlier.values())}

    def place(index: int) -> int:
        name, image = names[index], images[index]
        if name in earlier and _among(image, earlier[name][:1]):
            return by_name[name]
        return by_image.get(short_form(image), by_origin.get(origin(name), len(earlier)))

    return sorted(indices, key=place)
