"""What a run remembers of its files, so that it notices when they change."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Literal

from amp_zoo.errors import first_few

log = logging.getLogger(__name__)

Purpose = Literal["start", "resume", "evaluate", "recover"]
# For each sample's name, the fingerprints of its image and of its labels.
Stamps = dict[str, tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Listing:
    """The samples on each side of a run's split. A checkpoint holds it as JSON."""

    root: str
    rule: str  # how the validation samples were chosen, in the config's words
    train: Stamps
    validation: Stamps
    # The image fingerprints of samples that are no longer there, in case they come back.
    former_train: list[str]
    former_validation: list[str]

    def as_json(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    def trained(self) -> set[str]:
        """Return the fingerprint of each image that was ever on the training side."""
        return {*_images(self.train), *self.former_train}

    def held_out(self) -> set[str]:
        return {*_images(self.validation), *self.former_validation} - self.trained()


class DataRecord:
    """The files that a checkpoint was trained and scored on, and those of this run.

    The trainer hands it to the task as `task.data_record`, and the task to `data/splits.py`.

    Args:
        purpose: What the data is loaded for. To evaluate, no training file is needed. To
            "recover" is to split the files as release 0.1.0 did; see `cli/unlisted_split.py`.
        stored: The checkpoint's listing: "" if it has none, and None if it saw none of this data.
        left_out: Why the checkpoint's run left files out.
    """

    def __init__(
        self, purpose: Purpose = "start", stored: str | None = None, left_out: Sequence[str] = ()
    ) -> None:
        self.purpose, self.left_out = purpose, left_out
        self.is_unlisted = stored == ""  # the checkpoint is older than these listings
        self.changes: dict[str, str] = {}  # what has changed, for "training" and "validation"
        self.rule = ""  # by which this run chose its validation samples
        self._earlier = stored
        # Text, and not objects, whose reference counts would make each worker copy them.
        self.stored = stored or ""

    @property
    def needs_training_data(self) -> bool:
        return self.purpose in ("start", "resume")

    def earlier(self) -> Listing | None:
        """Return the checkpoint's listing."""
        if not self._earlier:
            return None
        fields = json.loads(self._earlier)
        for side in ("train", "validation"):
            fields[side] = {name: tuple(stamp) for name, stamp in fields[side].items()}
        return Listing(**{field.name: fields[field.name] for field in dataclasses.fields(Listing)})

    def note(self, root: object, rule: str, train: Stamps, validation: Stamps) -> None:
        """Remember this run's samples, and report how they differ from the checkpoint's."""
        earlier = self.earlier()
        former_train = sorted(earlier.trained() - _images(train)) if earlier else []
        former_validation = sorted(earlier.held_out() - _images(validation)) if earlier else []
        listing = Listing(str(root), rule, train, validation, former_train, former_validation)
        self.stored, self.rule = listing.as_json(), rule
        if earlier is None or earlier.rule != rule:
            return
        if self.needs_training_data:
            self._report("training", earlier.train, train)
        # With nothing held out, the training samples are scored.
        self._report("validation", earlier.validation or earlier.train, validation or train)

    def without_leaks(self) -> str:
        """Return this run's listing, less the held-out copies of training images. "" if all are."""
        listing = DataRecord(stored=self.stored).earlier()
        if listing is None:
            return ""
        trained = listing.trained()
        clean = {name: x for name, x in listing.validation.items() if x[0] not in trained}
        return dataclasses.replace(listing, validation=clean).as_json() if clean else ""

    def _report(self, side: str, before: Stamps, now: Stamps) -> None:
        gone = [name for name in before if name not in now]
        added = [name for name in now if name not in before]
        renamed = {_core(before[name]) for name in gone} & {_core(now[name]) for name in added}
        kinds = {
            "gone": [name for name in gone if _core(before[name]) not in renamed],
            "added": [name for name in added if _core(now[name]) not in renamed],
            "changed": [x for x in now if x in before and _core(now[x]) != _core(before[x])],
        }
        if renamed:
            log.info("%d %s files are recognised under new names.", len(renamed), side)
        if parts := [f"{len(x)} {kind} ({first_few(x, 2)})" for kind, x in kinds.items() if x]:
            self.changes[side] = ", ".join(parts)
            log.warning("The %s data has changed: %s.", side, self.changes[side])


def short_form(fingerprint: str) -> str:
    """Return the part of a fingerprint that does not depend on which other files there are."""
    return fingerprint.partition("+")[0]


def _core(stamp: tuple[str, str]) -> tuple[str, str]:
    return short_form(stamp[0]), stamp[1]


def _images(stamps: Stamps) -> set[str]:
    return {image for image, _ in stamps.values()}
