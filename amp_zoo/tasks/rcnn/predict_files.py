"""`mode=predict`: write overlays and COCO's `results.json`, and for a video its tracks."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask
from torch import Tensor

from amp_zoo.data.clips import Clip
from amp_zoo.data.files import output_names
from amp_zoo.data.growing_files import JsonList
from amp_zoo.data.images import to_uint8, write_png
from amp_zoo.engine.support.predicting import FilePredictor, Result, Results
from amp_zoo.engine.task import Task
from amp_zoo.tasks.rcnn.config import RcnnConfig
from amp_zoo.tasks.rcnn.data.coco_layout import find_listed
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head
from amp_zoo.tasks.rcnn.tracking import Tracker
from amp_zoo.tasks.rcnn.visualise import Objects, confident, overlay

log = logging.getLogger(__name__)

Detections = list[dict[str, Any]]  # COCO's results, in which `category_id` is still a label


class ObjectPredictor(FilePredictor):
    """Writes the objects that `detect(image, origin)` finds.

    An image that one of the run's annotation files lists gets that file's ids and orientation.
    """

    def __init__(
        self,
        task: Task,
        source: Path,
        folder: Path,
        config: RcnnConfig,
        head: Head,
        classes: Classes,
        max_tracks: int,
        detect: Callable[[Tensor, object], Detections],
    ) -> None:
        super().__init__(task, source, folder, config.data.white_level)
        self._config, self._head, self._classes, self._detect = config, head, classes, detect
        self._category_ids, self._max_tracks = dict(enumerate(classes.ids, 1)), max_tracks
        self._results = JsonList(folder / "results.json")
        points = [f"{name}_{x}" for name in classes.keypoints for x in ("x", "y", "confidence")]
        box = ["left", "top", "width", "height"]
        self.columns = ["track", "class", "score", *box, *(points or ["area"])]

    def run(self) -> int:
        with self._results:
            return super().run()

    def find_inputs(self) -> tuple[list[Path], list[Clip]]:
        files, clips = super().find_inputs()
        self._listed = find_listed(self._config.data, self._head, self._classes, files, self.reader)
        self._image_ids = _ids_from_names(output_names(files, self.source))
        for file, (images, number) in self._listed.items():
            self._image_ids[file] = images.coco.image_id(number)
        if len(set(self._image_ids.values())) < len(files):
            log.warning("Some images share an image_id. Tell their results apart by file_name.")
        return files, clips

    def read(self, file: Path) -> Tensor:
        if file not in self._listed:
            return super().read(file)
        images, number = self._listed[file]
        return images.read(number)

    def predict_file(self, image: Tensor, file: Path, name: Path) -> Result:
        category_ids = dict(self._category_ids)
        if file in self._listed:
            category_ids |= self._listed[file][0].coco.category_ids
        found = self._detect(image, file)
        origin = {"image_id": self._image_ids[file], "file_name": f"{name.as_posix()}{file.suffix}"}
        self._record(found, origin, category_ids)
        return self._result(image, confident(found, self._config.overlay_score))

    def predict_clip(self, clip: Clip) -> Results:
        tracker, has_tracks = Tracker(self._config.overlay_score, self._max_tracks), False
        frames = self._detections(clip)
        if self._max_tracks and self._config.max_tracks is None:  # it is a guess from the labels
            frames = tracker.making_room(frames)
        for (number, frame), found in frames:
            tracked = tracker.update(number, found)
            has_tracks |= bool(tracked)
            image_id = clip.frame_name(self.source, number).as_posix()
            file = clip.files[number] if clip.files else clip.path
            name = file.name if file == self.source else file.relative_to(self.source).as_posix()
            origin = {"image_id": image_id, "file_name": name, "frame": number}
            self._record(tracked, origin, self._category_ids)
            shown = Objects(tracked, "") if tracked else confident(found, tracker.sure_score)
            yield number, self._result(frame, shown, [self._row(x) for x in tracked])
        if tracker.overfull_frames:
            log.warning(
                "%d frames show more objects than task.max_tracks=%d, so only the surest were "
                "kept. If the others are real, raise that, or set it to 0.",
                *(tracker.overfull_frames, tracker.max_tracks),
            )
        if not has_tracks:
            keys = f"task.overlay_score={tracker.sure_score:g}"
            if self._config.model.min_score > tracker.sure_score:
                keys += f" and task.model.min_score={self._config.model.min_score:g}"
            log.warning("Nothing in %s scores %s, so its table is empty.", clip.path, keys)

    def _detections(self, clip: Clip) -> Iterator[tuple[tuple[int, Tensor], Detections]]:
        for number, frame in clip.readable_frames():
            yield (number, frame), self._detect(frame, f"frame {number} of {clip.path}")

    def _record(self, found: Detections, origin: dict[str, Any], ids: Mapping[int, object]) -> None:
        self._results.add(origin | x | {"category_id": ids[x["category_id"]]} for x in found)

    def _result(self, image: Tensor, shown: Objects, rows: Sequence[list[Any]] = ()) -> Result:
        picture = overlay(to_uint8(image), shown, self._classes)
        return Result(picture, lambda name: write_png(self.folder / f"{name}.png", picture), rows)

    def _row(self, found: dict[str, Any]) -> list[Any]:
        name = self._classes.names[found["category_id"] - 1]
        of_head = found.get("keypoints") or [int(coco_mask.area(found["segmentation"]))]
        return [found["track"], name, round(found["score"], 4), *found["bbox"], *of_head]


def _ids_from_names(names: Mapping[Path, Path]) -> dict[Path, int | str]:
    """Return each file's `image_id`: its name, as a number if all are numbers, as in COCO."""
    numbers = {file: int(str(name)) for file, name in names.items() if str(name).isdecimal()}
    if len(set(numbers.values())) == len(names):
        return dict(numbers)
    return {file: name.as_posix() for file, name in names.items()}
