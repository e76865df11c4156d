"""Draw the README's picture: the flow that an fp32 and an AMP run find in a real stereo pair.

    python scripts/draw_overview.py FP32_RUN AMP_RUN docs/overview.png

The pair comes with scikit-image (Middlebury 2014, Scharstein et al.), and is shown at half size.
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor

import amp_zoo
from amp_zoo.data.images import resize, to_float
from amp_zoo.data.photos import stereo_pair
from amp_zoo.tasks.optic_flow.visualise import flow_colours, max_length


def half_size_pair() -> tuple[Tensor, Tensor]:
    """Return the two views (2, 3, H, W) and their true flow (2, H, W): minus the disparity."""
    views, disparity = stereo_pair()
    disparity = disparity[:-1:2, :-1:2] / 2
    views = resize(to_float(views), (disparity.shape[0], disparity.shape[1]))
    return views, torch.stack([-disparity, torch.zeros_like(disparity)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the README's picture of real flow.")
    parser.add_argument("fp32_run")
    parser.add_argument("amp_run")
    parser.add_argument("picture")
    arguments = parser.parse_args()

    views, truth = half_size_pair()
    known, longest = truth.isfinite().all(0), max_length(truth)
    panels = {"A scene that it did not train on": views[0]}
    for name, run in {"fp32": arguments.fp32_run, "amp, emulated": arguments.amp_run}.items():
        flow = amp_zoo.load(run, device="cpu").predict(*views)
        error = (flow - truth).norm(dim=0)[known].mean()
        panels[f"{name}: EPE {error:.2f}"] = flow_colours(flow, longest)
    panels["True flow (black is unknown)"] = flow_colours(truth, longest)

    figure = Figure(figsize=(12, 2.45), dpi=125, layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(image.permute(1, 2, 0).clamp(0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
