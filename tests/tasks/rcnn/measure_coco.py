"""Measure the loading of a synthetic COCO file of train2017's size, for the manual. Linux only.

    python -m tests.tasks.rcnn.measure_coco FOLDER

It writes 1 GB into FOLDER, once. Each figure is measured in a process of its own.
"""

import contextlib
import io
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, ANNOTATIONS, HEIGHT, WIDTH = 118_287, 860_001, 480, 640


def write_files(folder):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    generator, jpeg = np.random.default_rng(0), io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(jpeg, "JPEG")
    images = []
    for number in range(IMAGES):
        name = f"{number:012}.jpg"
        (folder / "images" / name).write_bytes(jpeg.getvalue() + name.encode())  # no two alike
        images.append({"id": number, "file_name": name, "height": HEIGHT, "width": WIDTH})
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    with (folder / "train.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for number in range(ANNOTATIONS):
            file.write("," * bool(number) + json.dumps(annotation(number, generator)))
        file.write("]}")


def annotation(number, generator):
    """A polygon of 4 to 42 points with two decimals, or once in 86 times a crowd's run lengths."""
    corner, side = generator.uniform(100, 300, 2), generator.uniform(10, 150)
    outline = [
        (corner + side * generator.random((generator.integers(4, 43), 2))).round(2).ravel().tolist()
    ]
    if is_crowd := number % 86 == 0:
        outline = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * WIDTH // 600] * 600}
    return {
        "segmentation": outline,
        "area": side**2 / 2,
        "iscrowd": int(is_crowd),
        "image_id": int(generator.integers(IMAGES)),
        "bbox": np.round([*corner, side, side], 2).tolist(),
        "category_id": int(generator.integers(1, 81)),
        "id": number,
    }


def mebibytes(file, field):
    return int(Path("/proc/self", file).read_text().split(f"{field}:")[1].split()[0]) >> 10


def report(name, started, before):
    seconds, now, peak = (
        time.process_time() - started,
        mebibytes("status", "VmRSS"),
        mebibytes("status", "VmHWM"),
    )
    print(f"{name}: {seconds:.1f} s of CPU; {before} MiB before, {now} after, {peak} at the peak")


def pycocotools(folder):
    from pycocotools.coco import COCO

    started, before = time.process_time(), mebibytes("status", "VmRSS")
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(folder / "train.json")
    report(f"pycocotools, {len(coco.anns)} annotations", started, before)


class WorkerMemory:
    """Unpacks each training image's annotations, and gives the memory that its process owns."""

    def __init__(self, scenes):
        self.scenes = scenes

    def __len__(self):
        return 11

    def __getitem__(self, tenth):
        for image in self.scenes.numbers[tenth - 1 :: 10] if tenth else ():
            self.scenes.images.coco.instances(image), self.scenes.images.path(image)
        self.scenes[tenth]
        return mebibytes("smaps_rollup", "Private_Dirty")


def amp_zoo(folder):
    from amp_zoo.cli.allocator import keep_freed_memory
    from amp_zoo.data.broken_files import BrokenFiles
    from amp_zoo.data.record import DataRecord
    from amp_zoo.engine.batches import Batches
    from amp_zoo.tasks.rcnn.data.datasets import TrainSamples
    from amp_zoo.tasks.rcnn.data.source import DataSource
    from amp_zoo.tasks.rcnn.sizes import Sizes
    from tests.helpers import job

    keep_freed_memory()  # as the command line does
    files = f"data.root={folder}/images", f"data.annotations={folder}/train.json"
    config = job("task=mask_rcnn", "data=coco", *files, "data.val_share=0.001").task_config.data
    started, before = time.process_time(), mebibytes("status", "VmRSS")
    source, record = DataSource(config, "mask", None), DataRecord()
    source.classes()
    report("amp_zoo, the file", started, before)
    samples = TrainSamples(source.load_data(BrokenFiles(), record), "mask", config, Sizes())
    report("amp_zoo, also finding, checking and splitting the images", started, before)
    batches = Batches(WorkerMemory(samples.scenes), list, 1, (), shuffle=False, one_epoch=True)
    owned = [batch.values[0] for batch in batches.load(range(11), workers=1)]
    print(f"A worker's own MiB after each tenth of an epoch: {owned}")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if len(sys.argv) > 2:
        {"pycocotools": pycocotools, "amp_zoo": amp_zoo}[sys.argv[2]](folder)
    else:
        if not (folder / "train.json").exists():
            write_files(folder)
        print(f"The file has {(folder / 'train.json').stat().st_size >> 20} MiB.", flush=True)
        for reader in ("pycocotools", "amp_zoo"):
            subprocess.run([sys.executable, "-m", __spec__.name, folder, reader], check=True)
