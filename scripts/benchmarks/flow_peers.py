"""The CPU time of predicting one pair's flow: ours, and OpenCV's DeepFlow and DIS."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import torch

from amp_zoo.cli.compose import import_name
from amp_zoo.data.images import resize, to_float, to_uint8
from amp_zoo.data.photos import sample_photos
from amp_zoo.errors import UserError
from benchmarks.timing import Times
from benchmarks.workloads import compose

SIZE = (480, 640)
LEVELS = 6  # for motion of up to 32 px


def flow_times(rounds: int) -> Times:
    """Return each contender's seconds, on one thread and in turns. Weights change no time."""
    try:
        cv2: Any = importlib.import_module("cv2")  # its stubs refuse None for the starting flow
        deep_flow = cv2.optflow.createOptFlow_DeepFlow()
    except (ImportError, AttributeError):
        raise UserError("--only flow needs opencv-contrib-python-headless.") from None
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    cv2.setNumThreads(1)
    torch.set_num_threads(1)

    photo = resize(to_float(sample_photos("train", 512)[0]), SIZE).clamp(0, 1)
    frames = torch.stack([photo, photo.roll((3, 9), (1, 2))])
    greys = [to_uint8(frame.mean(0)).numpy() for frame in frames]
    model = "task.model.shared_pyramid"
    job = compose(["experiment=middlebury", "data.root=.", f"{model}.levels={LEVELS}"])
    task = import_name(job.task_class)(job.task_config).eval()
    contenders: dict[str, Callable[[], object]] = {
        "ours": lambda: task({"image": frames[None]}),
        "deep_flow": lambda: deep_flow.calc(*greys, None),
        "dis": lambda: dis.calc(*greys, None),
    }
    times: Times = {name: [] for name in contenders}
    with torch.no_grad():
        for _ in range(1 + rounds):
            for name, predict in contenders.items():
                start = time.process_time()
                predict()
                times[name].append(time.process_time() - start)
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round warms up
