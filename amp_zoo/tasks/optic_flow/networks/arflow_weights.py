"""Read a PWC-lite's weights from one of ARFlow's checkpoints, or from an export of ours.

It is tested on random weights in ARFlow's layout, and not on a published file.
"""

import re
from pathlib import Path

import torch

from amp_zoo.errors import UserError, require_path
from amp_zoo.networks.weights import Weights, read_weights

KEY = "task.model.pwc_lite.weights"

_OUR_NAMES = {
    r"feature_pyramid_extractor\.convs\.": "pyramid.",
    r"conv_1x1\.": "summaries.",
    r"flow_estimators\.predict_flow\.0\.": "decoder.head.",
    r"context_networks\.convs\.6\.0\.": "context.6.",
    r"context_networks\.convs\.": "context.",
    **{rf"flow_estimators\.conv{n + 1}\.": f"decoder.layers.{n}." for n in range(5)},
}


def read_pwc_weights(path: Path, is_arflow: bool) -> Weights:
    """Return a file's tensors under our names. `is_arflow` says which network is to take them."""
    tensors = read_weights(require_path(path, KEY), within="state_dict")
    tensors = {name.removeprefix("module."): x for name, x in tensors.items()}
    renamed = {_our_name(name): x for name, x in tensors.items()}
    has_head_bias = isinstance(renamed.get("decoder.head.bias"), torch.Tensor)
    if has_head_bias and not is_arflow:  # they would fit, and predict nonsense
        raise UserError(
            f"{KEY}: {path} is of ARFlow's network. Use experiment=sintel or experiment=kitti, "
            "which set task.model.name=arflow and its published sizes."
        )
    return Weights(str(path), renamed)


def _our_name(name: str) -> str:
    for pattern, ours in _OUR_NAMES.items():
        if match := re.match(pattern, name):
            return ours + name[match.end() :]
    return name
