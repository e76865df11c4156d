"""Build any network of segmentation-models-pytorch (smp), and load its encoder's weights."""

from collections.abc import Callable
from typing import Any

import segmentation_models_pytorch as smp
import timm

from amp_zoo.errors import UserError, first_line, nearest, not_a_choice
from amp_zoo.networks.imagenet import timm_source
from amp_zoo.networks.weights import HUB, find_weights
from amp_zoo.settings import WEIGHTS_WORDS

STRIDE = 32  # an image's sides must be multiples of this
_TIMM_PREFIX = "tu-"
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def create_model(
    architecture: str, encoder: str, encoder_weights: bool | None = None, **options: Any
) -> Any:
    """Call `smp.create_model` with `task.model.architecture` and `task.model.encoder`."""
    if architecture.lower() not in (known := list(smp.MODEL_ARCHITECTURES_MAPPING)):
        raise UserError(not_a_choice("task.model.architecture", architecture, known))
    _require_known_encoder(encoder)
    try:
        return smp.create_model(architecture, encoder, encoder_weights=encoder_weights, **options)
    except Exception as error:  # smp and timm refuse a pairing in many ways
        raise UserError(
            f"task.model.architecture={architecture} cannot be built on "
            f"task.model.encoder={encoder}: {first_line(error)}."
        ) from error


def load_encoder(
    encoder: Any, name: str, setting: str, key: str, build_pretrained: Callable[[], Any]
) -> str:
    """Load the weights that the config key `key` asks for, and return where they came from.

    `build_pretrained` builds the whole network again, with `encoder_weights=True`.
    """
    weights = find_weights(setting, key, *_published_sources(name))
    if not name.startswith(_TIMM_PREFIX):
        weights.load_into(encoder, key)
    elif weights.tensors is not None and setting in WEIGHTS_WORDS:
        # Only timm knows how it renames keys for feature extraction. The file is cached now.
        encoder.load_state_dict(build_pretrained().encoder.state_dict())
    else:
        weights.load_into(encoder.model, key)
    return weights.source


def _require_known_encoder(name: str) -> None:
    if name.startswith(_TIMM_PREFIX):
        known = [_TIMM_PREFIX + model for model in timm.list_models()]
    else:
        known = smp.encoders.get_encoder_names()
    if name.split(".")[0] not in known:
        raise UserError(f"task.model.encoder={name} is not an encoder.{nearest(name, known)}")


def _published_sources(name: str) -> list[str]:
    """Return where an encoder's ImageNet weights can be downloaded, if anywhere."""
    if name in _RESNETS:
        return [timm_source(name)]
    if not name.startswith(_TIMM_PREFIX):
        settings = smp.encoders.encoders[name]["pretrained_settings"]
        return [HUB + settings["imagenet"]["repo_id"]] if "imagenet" in settings else []
    try:
        published = timm.models.get_pretrained_cfg(name.removeprefix(_TIMM_PREFIX))
    except RuntimeError as error:  # an unknown tag
        raise UserError(f"task.model.encoder={name}: {error}") from error
    return [HUB + published.hf_hub_id] if published and published.hf_hub_id else []
