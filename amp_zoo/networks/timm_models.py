"""Check the name of a timm model, let it take any image size, and load its weights."""

import dataclasses
from typing import Any

import timm
import torch
from torch import nn

from amp_zoo.errors import UserError, nearest
from amp_zoo.networks.weights import HUB, Weights

TIMM_PREFIX = "tu-"  # how segmentation-models-pytorch marks timm's encoders


def require_timm_model(name: str, key: str) -> None:
    """Refuse all but timm's own names, like `convnext_tiny` or `convnext_tiny.fb_in22k`.

    timm would also take a hub repository or a folder, which a stored config must not make it read.
    """
    prefix = TIMM_PREFIX if name.startswith(TIMM_PREFIX) else ""
    known = [prefix + model for model in timm.list_models()]
    if name.split(".")[0] not in known or ":" in name:
        raise UserError(f"{key}={name} is not a model of timm.{nearest(name, known)}")
    try:
        timm.models.get_pretrained_cfg(name.removeprefix(prefix))
    except RuntimeError as error:  # an unknown tag
        raise UserError(f"{key}={name}: {error}") from error


def published_sources(name: str) -> list[str]:
    """Return where a model's pretrained weights can be downloaded, if anywhere."""
    published = timm.models.get_pretrained_cfg(name.removeprefix(TIMM_PREFIX))
    return [HUB + published.hf_hub_id] if published and published.hf_hub_id else []


def any_size_options(name: str) -> dict[str, Any]:
    """Return the arguments, if any, that free a model from the size that it was trained at."""
    name = name.removeprefix(TIMM_PREFIX)
    published = timm.models.get_pretrained_cfg(name)
    if not (published and published.fixed_input_size):
        return {}
    try:
        # On the meta device, nothing is allocated and no random number is used.
        with torch.device("meta"):
            timm.create_model(name, dynamic_img_size=True)
    except TypeError:
        return {}
    except (NotImplementedError, RuntimeError):  # it took the argument, but not the device
        pass
    return {"dynamic_img_size": True}


def load_timm_weights(weights: Weights, model: nn.Module, key: str) -> None:
    """Load a whole model's weights into what timm makes of it with `features_only`.

    That renames `stages.0` to `stages_0`, or puts everything under `model`.
    """
    if weights.tensors is None:
        return
    given = {_flattened(name): tensor for name, tensor in weights.tensors.items()}
    renamed = {x: given[_flattened(x)] for x in model.state_dict() if _flattened(x) in given}
    dataclasses.replace(weights, tensors=renamed).load_into(model, key)


def _flattened(name: str) -> str:
    return name.removeprefix("model.").replace(".", "_")
