"""Write small synthetic data sets in the published layouts, file formats and image sizes.

Images are mosaics of the bundled photos, so they take about as long to decode as real ones. The
annotations are random and do not match the images: these files are for timing, not for learning.
"""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from amp_zoo.data.photos import photo_files
from amp_zoo.tasks.domain_adaptation.data.layouts import CITYSCAPES_CLASSES
from amp_zoo.tasks.optic_flow.data.formats import write_flo

Size = tuple[int, int]  # width and height, as Pillow has them

_COLOUR_PHOTOS = ("astronaut", "chelsea", "coffee", "ihc", "rocket")
_TILE = 256
_COCO_SIZES = [(640, 480), (640, 427), (640, 480), (480, 640)]
_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_KEYPOINTS = ["nose", *(f"{side}_{joint}" for joint in _JOINTS for side in ("left", "right"))]


class Writer:
    """Each public method writes one data set, and returns the overrides that name its files.

    Every side of an image is divided by `shrink`.
    """

    def __init__(self, root: Path, shrink: int = 1) -> None:
        self.root, self.shrink = root, shrink
        self.random = np.random.default_rng(0)

    def sintel(self) -> list[str]:
        width, height = size = self._shrunk(1024, 436)
        for scene in ("scene_1", "scene_2"):
            for number, frame in enumerate(self._clip(size, 5), start=1):
                frame.save(self._path(f"training/clean/{scene}/frame_{number:04}.png"))
            flow = torch.tensor([-2.0, 0.0])[:, None, None].expand(2, height, width)
            for number in range(1, 5):
                write_flo(self._path(f"training/flow/{scene}/frame_{number:04}.flo"), flow)
        return ["data=sintel", f"data.root='{self.root}'"]

    def kitti(self) -> list[str]:
        """Without true flow, which training does not read."""
        for scene in range(6):
            for number, frame in enumerate(self._clip(self._shrunk(1242, 375), 2), start=10):
                frame.save(self._path(f"training/image_2/{scene:06}_{number}.png"))
        return ["data=kitti", f"data.root='{self.root}'"]

    def images(self) -> list[str]:
        """JPEG files like COCO's, on which perceptual losses are usually trained."""
        for number in range(36):
            self._write_jpeg(number)
        return ["data=images", f"data.root='{self.root}'"]

    def coco_instances(self) -> list[str]:
        categories = [{"id": number, "name": f"class_{number}"} for number in range(1, 81)]
        return self._coco(categories, objects_per_image=7)

    def coco_keypoints(self) -> list[str]:
        person = {"id": 1, "name": "person", "keypoints": _KEYPOINTS}
        return self._coco([person], objects_per_image=4)

    def gta5_cityscapes(self) -> list[str]:
        source, target = self._shrunk(1914, 1052), self._shrunk(2048, 1024)
        for number in range(1, 5):
            self._mosaic(source).save(self._path(f"GTA5/images/{number:05}.png"))
            labels = self._label_map(source)
            labels.putpalette(self.random.bytes(3 * 35))
            labels.save(self._path(f"GTA5/labels/{number:05}.png"))
        for number, split in enumerate(["train"] * 4 + ["val"]):
            stem = f"{split}/city/city_{number:06}_000019"
            self._mosaic(target).save(self._path(f"Cityscapes/leftImg8bit/{stem}_leftImg8bit.png"))
            labels = self._label_map(target)
            labels.save(self._path(f"Cityscapes/gtFine/{stem}_gtFine_labelIds.png"))
        return ["data=gta5_cityscapes", f"data.root='{self.root}'"]

    def _coco(self, categories: list[dict[str, Any]], objects_per_image: int) -> list[str]:
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(32):
            name, size = self._write_jpeg(number)
            images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
            # As in COCO, most images have few objects and some have many.
            for _ in range(self.random.geometric(1 / objects_per_image)):
                category = categories[self.random.integers(len(categories))]
                ids = {"id": len(annotations), "image_id": number, "category_id": category["id"]}
                annotations.append(ids | self._object(size, "keypoints" in category))
        file = self._path("annotations/train2017.json")
        content = {"images": images, "annotations": annotations, "categories": categories}
        file.write_text(json.dumps(content))
        return ["data=coco", f"data.root='{self.root}/train2017'", f"data.annotations='{file}'"]

    def _object(self, size: Size, has_keypoints: bool) -> dict[str, Any]:
        outline = self._polygon(size)
        corner, sides = outline.min(0), np.ptp(outline, axis=0)
        annotation = {
            "bbox": [*corner, *sides],
            "segmentation": [outline.flatten().tolist()],
            "iscrowd": 0,
        }
        if has_keypoints:
            points = corner + sides * self.random.random((len(_KEYPOINTS), 2))
            is_labelled = self.random.random((len(_KEYPOINTS), 1)) < 0.7
            rows = np.column_stack([points, np.full(len(points), 2)]) * is_labelled
            annotation["keypoints"] = rows.round().flatten().tolist()
        return annotation

    def _polygon(self, size: Size) -> np.ndarray:
        """Return 24 points (x, y) around a blob that spans 4% to 70% of the image."""
        radii = np.array(size) * np.exp(self.random.uniform(np.log(0.02), np.log(0.35)))
        centre = self.random.uniform(radii, size - radii)
        angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        return (centre + radii * circle * self.random.uniform(0.6, 1, (24, 1))).round(2)

    def _label_map(self, size: Size) -> Image.Image:
        labels = Image.new("L", size, 7)  # road
        for _ in range(60):
            raw_id = int(self.random.choice([0, *CITYSCAPES_CLASSES]))
            ImageDraw.Draw(labels).polygon(self._polygon(size).flatten().tolist(), raw_id)
        return labels

    def _write_jpeg(self, number: int) -> tuple[str, Size]:
        name, size = f"{number:012}.jpg", self._shrunk(*_COCO_SIZES[number % len(_COCO_SIZES)])
        self._mosaic(size).save(self._path(f"train2017/{name}"), quality=96, subsampling=0)
        return name, size

    def _clip(self, size: Size, length: int) -> list[Image.Image]:
        """Return the frames of a camera that pans by 2 pixels a frame."""
        width, height = size
        scene = self._mosaic((width + 2 * length, height))
        return [scene.crop((2 * n, 0, 2 * n + width, height)) for n in range(length)]

    def _mosaic(self, size: Size) -> Image.Image:
        mosaic, photos = Image.new("RGB", size), _photos()
        for top in range(0, size[1], _TILE):
            for left in range(0, size[0], _TILE):
                photo = photos[self.random.integers(len(photos))]
                x, y = (int(self.random.integers(side - _TILE)) for side in photo.size)
                mosaic.paste(photo.crop((x, y, x + _TILE, y + _TILE)), (left, top))
        return mosaic

    def _shrunk(self, width: int, height: int) -> Size:
        return width // self.shrink, height // self.shrink

    def _path(self, name: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


@functools.cache
def _photos() -> list[Image.Image]:
    files = [*photo_files("train"), *photo_files("validation")]
    return [Image.open(file).convert("RGB") for file in files if file.stem in _COLOUR_PHOTOS]
