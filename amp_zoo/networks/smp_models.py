"""Build any network of segmentation-models-pytorch (smp), and load its encoder's weights."""

from collections.abc import Callable
from typing import Any

import segmentation_models_pytorch as smp
import timm
from timm.data import constants

from amp_zoo.errors import UserError, first_line, nearest, not_a_choice
from amp_zoo.networks import timm_models
from amp_zoo.networks.imagenet import Normalise, timm_source
from amp_zoo.networks.timm_models import TIMM_PREFIX
from amp_zoo.networks.weights import HUB, find_weights
from amp_zoo.settings.schema import WEIGHTS_WORDS

STRIDE = 32  # an image's sides must be multiples of this
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
# By the start of its name, each encoder of smp's own that was not trained with ImageNet's mean and
# standard deviation. smp has them only on the hub, which a run may be unable to reach.
_NORMALISATIONS = {
    ("dpn",): (constants.IMAGENET_DPN_MEAN, constants.IMAGENET_DPN_STD),
    ("inception", "xception", "timm-tf_efficientnet_lite"): ((0.5,) * 3, (0.5,) * 3),
}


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
            f"task.model.architecture={architecture} cannot take "
            f"task.model.encoder={encoder}: {first_line(error)}."
        ) from error


def normalise_for(encoder: str) -> Normalise:
    """Return the normalisation that an encoder's published weights were trained with."""
    _require_known_encoder(encoder)
    if encoder.startswith(TIMM_PREFIX):
        published = timm.models.get_pretrained_cfg(encoder.removeprefix(TIMM_PREFIX))
        return Normalise(published.mean, published.std) if published else Normalise()
    values = (x for starts, x in _NORMALISATIONS.items() if encoder.startswith(starts))
    return Normalise(*next(values, ()))


def load_encoder(
    encoder: Any, name: str, setting: str, key: str, build_pretrained: Callable[[], Any]
) -> str:
    """Load the weights that the config key `key` asks for, and return where they came from.

    `build_pretrained` builds the whole network again, with `encoder_weights=True`.
    """
    weights = find_weights(setting, key, *_published_sources(name))
    if not name.startswith(TIMM_PREFIX):
        weights.load_into(encoder, key)
    elif weights.tensors is not None and setting in WEIGHTS_WORDS:
        # timm also converts published files of older layouts. The file is cached now.
        encoder.load_state_dict(build_pretrained().encoder.state_dict())
    else:
        timm_models.load_timm_weights(weights, encoder.model, key)
    return weights.source


def _require_known_encoder(name: str) -> None:
    known = smp.encoders.get_encoder_names()
    if name.startswith(TIMM_PREFIX):
        timm_models.require_timm_model(name, "task.model.encoder")
    elif name not in known:
        raise UserError(f"task.model.encoder={name} is not an encoder.{nearest(name, known)}")


def _published_sources(name: str) -> list[str]:
    """Return where an encoder's ImageNet weights can be downloaded, if anywhere."""
    if name in RESNETS:
        return [timm_source(name)]
    if name.startswith(TIMM_PREFIX):
        return timm_models.published_sources(name)
    settings = smp.encoders.encoders[name]["pretrained_settings"]
    return [HUB + settings["imagenet"]["repo_id"]] if "imagenet" in settings else []
