"""`mode=predict` for every built-in task: find the inputs, stream each clip, and write the results.

A task subclasses `FilePredictor`, and says what one image gives.
"""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from amp_zoo.data.clips import Clip, find_clips
from amp_zoo.data.files import find_files, output_names
from amp_zoo.data.growing_files import Table
from amp_zoo.data.images import IMAGE_SUFFIXES
from amp_zoo.data.movie import Movie
from amp_zoo.data.reader import ImageReader
from amp_zoo.data.splits import evenly_spaced
from amp_zoo.data.video import VIDEO_SUFFIXES, Video
from amp_zoo.engine.task import Task, records_of
from amp_zoo.errors import UserError, require_path
from amp_zoo.runs.progress import ProgressBar

log = logging.getLogger(__name__)

_PLAYBACK_RATE = 25  # of a movie whose frames have no times
_MOVIE_BYTES_PER_PIXEL = 0.03  # a cautious guess, as for 2 Mbit/s at 640×480


@dataclasses.dataclass(frozen=True)
class Result:
    """What a task makes of one image or frame.

    Attributes:
        picture: The movie's frame (3, H, W).
        write_files: Writes its own files, given their path below the folder, without a suffix.
        rows: Its rows of the table, without `frame` and `seconds`.
    """

    picture: Tensor
    write_files: Callable[[Path], None]
    rows: Sequence[Sequence[object]] = ()


Results = Generator[tuple[int, Result]]  # each with its frame's number


def sampled_stacks(clip: Clip, count: int, length: int, purpose: str) -> Iterator[Tensor]:
    """Yield up to `count` evenly spaced stacks (T, 3, H, W) of `length` frames, with a bar."""
    starts = evenly_spaced(range(max(1, len(clip) - length + 1)), count)
    with ProgressBar(purpose, len(starts)) as bar:
        for done, start in enumerate(starts):
            bar.update(done)
            with contextlib.suppress(UserError):  # a broken frame is reported when its turn comes
                yield clip.read(start, length)


class FilePredictor:
    """Writes a task's predictions into `folder`: files for an image, a movie and table for a clip.

    Attributes:
        columns: The table's, after `frame` and `seconds`. With none, there is no table.
        writes_frames: The task's choice for `predict.per_frame=null`.
        bytes_per_pixel: About how large one frame's own files are.
    """

    columns: Sequence[str] = ()
    writes_frames = False
    bytes_per_pixel = 1.5

    def __init__(self, task: Task, source: Path, folder: Path, white_level: float | None) -> None:
        self.source, self.folder = require_path(source, "input"), folder
        self.reader = ImageReader(task.broken_file_log, white_level)
        options = records_of(task).predict
        self._frame_rate = options.frame_rate
        if options.per_frame is not None:
            self.writes_frames = options.per_frame

    def predict(self, image: Tensor, origin: object) -> Result:
        """Return the result for an image (3, H, W). `origin` names it in an error."""
        raise NotImplementedError

    def read(self, file: Path) -> Tensor:
        return self.reader.read(file)

    def predict_file(self, image: Tensor, file: Path, name: Path) -> Result:
        return self.predict(image, file)

    def predict_clip(self, clip: Clip) -> Results:
        for number, frame in clip.readable_frames():
            yield number, self.predict(frame, f"frame {number} of {clip.path}")

    def find_inputs(self) -> tuple[list[Path], list[Clip]]:
        """Return the single images and the clips. With a frame rate, folders are clips too."""
        if self._frame_rate and (found := find_clips(self.source, self.reader)):
            clips = [clip for clip in found if len(clip.files) != 1]
            return [clip.files[0] for clip in found if len(clip.files) == 1], clips
        files = find_files(self.source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
        if not files:
            kinds = ", ".join(sorted(IMAGE_SUFFIXES))
            raise UserError(f"input: {self.source} holds no image ({kinds}) and no video.")
        images, clips = [x for x in files if x.suffix.lower() in IMAGE_SUFFIXES], []
        self.reader.check(images)
        for file in (x for x in files if x.suffix.lower() in VIDEO_SUFFIXES):
            with self.reader.broken.skippable():
                clips.append(Clip(file, Video(file), self.reader))
        return images, clips

    def run(self) -> int:
        """Write everything. Return the number of images and frames that have a result."""
        images, clips = self.find_inputs()
        names = output_names(images, self.source)
        self._refuse_shared_names(names, clips)
        self._require_room(clips)
        return self._write_images(names) + sum(map(self._write_clip, clips))

    def _write_images(self, names: dict[Path, Path]) -> int:
        count = 0
        with ProgressBar("image", len(names)) as bar:
            for done, (file, name) in enumerate(names.items(), 1):
                image = None
                with self.reader.broken.skippable():
                    image = self.read(file)
                if image is not None:
                    self.predict_file(image, file, name).write_files(name)
                    count += 1
                bar.update(done)
        return count

    def _write_clip(self, clip: Clip) -> int:
        name, count = clip.output_name(self.source), 0
        rate = self._frame_rate or clip.frame_rate
        log.info("%s: %d frames.", clip.path, len(clip))
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(ProgressBar("frame", len(clip)))
            for number, result in stack.enter_context(contextlib.closing(self.predict_clip(clip))):
                if not count:  # a clip with no readable frame leaves no files
                    movie = Movie(self.folder / f"{name}.mp4", rate or _PLAYBACK_RATE)
                    table = Table(self.folder / f"{name}.csv", ["frame", "seconds", *self.columns])
                    for file in (movie, table) if self.columns else (movie,):
                        stack.enter_context(file)
                seconds = number / self._frame_rate if self._frame_rate else clip.seconds(number)
                movie.add(result.picture, number / _PLAYBACK_RATE if seconds is None else seconds)
                if self.columns:
                    start = number, None if seconds is None else round(seconds, 6)
                    table.add([*start, *row] for row in result.rows)
                if self.writes_frames:
                    result.write_files(clip.frame_name(self.source, number))
                count += 1
                bar.update(number + 1)
        return count

    def _refuse_shared_names(self, images: dict[Path, Path], clips: Sequence[Clip]) -> None:
        """Refuse inputs such as clip.mp4 and clip.avi, whose results would replace each other."""
        movies: dict[Path, Path] = {}
        for clip in clips:
            name = clip.output_name(self.source)
            if (owner := movies.setdefault(name, clip.path)) != clip.path:
                raise UserError(f"{owner} and {clip.path} would both write {name}.mp4.")
        videos = {clip.output_name(self.source): clip for clip in clips if not clip.files}
        frames = output_names([file for clip in clips for file in clip.files], self.source)
        for name in (images | frames).values() if self.writes_frames else ():
            stem, _, number = str(name).rpartition("_")
            video = videos.get(Path(stem))
            if video and number.isdecimal() and video.frame_name(self.source, int(number)) == name:
                raise UserError(f"The image {name} is named like a frame of {video.path}.")

    def _require_room(self, clips: Sequence[Clip]) -> None:
        """Refuse now, and not hours from now, what would fill the disk."""
        pixels = 0
        for clip in clips:
            with contextlib.closing(clip.readable_frames()) as frames:
                pixels += next((len(clip) * frame[0].numel() for _, frame in frames), 0)
        movies = pixels * _MOVIE_BYTES_PER_PIXEL
        needed = movies + pixels * self.bytes_per_pixel * self.writes_frames
        existing = next(x for x in (self.folder, *self.folder.absolute().parents) if x.exists())
        free = shutil.disk_usage(existing).free
        if needed > free:  # the same command's earlier results will be replaced
            free += sum(file.lstat().st_size for file in self.folder.rglob("*"))
        if needed > free:
            cure = "Choose an output_dir on another disk."
            if self.writes_frames:
                cure = f"With predict.per_frame=false they need about {movies / 1e9:.2g} GB."
            raise UserError(
                f"The predictions need about {needed / 1e9:.3g} GB, and {existing} has "
                f"{free / 1e9:.3g} GB free. {cure}"
            )
