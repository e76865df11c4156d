"""Start from an ImageNet backbone, or from torchvision's COCO models with new heads."""

import logging
from collections import OrderedDict
from typing import Any

from torch import Tensor
from torchvision.models.detection import (
    KeypointRCNN_ResNet50_FPN_Weights,
    MaskRCNN_ResNet50_FPN_Weights,
)

from amp_zoo.errors import UserError, first_few
from amp_zoo.networks.imagenet import timm_source
from amp_zoo.networks.timm_models import load_timm_weights, published_sources
from amp_zoo.networks.weights import Weights, find_weights
from amp_zoo.settings.schema import WEIGHTS_WORDS
from amp_zoo.tasks.own_parts.network import OWN_WEIGHTS
from amp_zoo.tasks.rcnn.config import RESNETS, ModelConfig
from amp_zoo.tasks.rcnn.data.scenes import Classes, Head

log = logging.getLogger(__name__)

_KEY = "task.model.weights"
_COCO_MODELS = {
    "mask": MaskRCNN_ResNet50_FPN_Weights.COCO_V1,
    "keypoint": KeypointRCNN_ResNet50_FPN_Weights.COCO_V1,
}
_PER_CLASS = ("roi_heads.box_predictor.", "roi_heads.mask_predictor.mask_fcn_logits.")
_PER_KEYPOINT = "roi_heads.keypoint_predictor."
_BATCH_NORM_EPSILON = 1e-5
_PERSON_BONES = [
    *([0, 1], [0, 2], [1, 3], [2, 4]),  # the face
    *([5, 6], [5, 11], [6, 12], [11, 12]),  # the trunk
    *([5, 7], [7, 9], [6, 8], [8, 10], [11, 13], [13, 15], [12, 14], [14, 16]),
]


def coco_classes(head: Head) -> Classes:
    """Return the classes of torchvision's COCO model, with COCO's own ids."""
    meta = _COCO_MODELS[head].meta
    names = {id_: x for id_, x in enumerate(meta["categories"]) if id_ and x != "N/A"}
    skeleton = (meta["keypoint_names"], _PERSON_BONES) if head == "keypoint" else ()
    return Classes(list(names), list(names.values()), *skeleton)


def load_pretrained(
    model: Any, config: ModelConfig, head: Head, classes: Classes, is_own: bool = False
) -> tuple[dict[str, str], bool]:
    """Load the starting weights. Return their sources, and whether the backbone is pretrained.

    A user's backbone (`is_own`) never counts as that: its own code loads it, and freezes it.
    """
    published = [_COCO_MODELS[head].url] if config.backbone == "resnet50" else []
    if config.coco_classes:
        whole = _find_coco_model(config.weights, published, head)
    else:
        whole = find_weights(config.weights, _KEY, *published)
    if whole.tensors is not None:
        _load_with_new_heads(model, whole.tensors, whole.source, head, classes)
        return {"model": whole.source}, not is_own
    if is_own:
        return {"model": whole.source, "backbone": OWN_WEIGHTS}, False
    key = "task.model.backbone_weights"
    if config.backbone in RESNETS:
        source = timm_source(config.backbone, config.backbone_tag)
        backbone = find_weights(config.backbone_weights, key, source)
        backbone.load_into(model.backbone.body, key)
    else:
        backbone = find_weights(config.backbone_weights, key, *published_sources(config.backbone))
        load_timm_weights(backbone, model.backbone.body, key)
    return {"model": whole.source, "backbone": backbone.source}, backbone.tensors is not None


def _find_coco_model(setting: str, published: list[str], head: Head) -> Weights:
    """Return weights trained on COCO's classes. With others, the heads would be random."""
    needed = (
        f"With no checkpoint=, torchvision's ResNet-50 model is used: {_COCO_MODELS[head].url}. "
        "If it cannot be downloaded here, give a copy as task.model.weights=FILE."
    )
    try:
        whole = find_weights("pretrained" if setting == "auto" else setting, _KEY, *published)
    except UserError as error:
        if setting not in WEIGHTS_WORDS:
            raise
        raise UserError(f"COCO's weights cannot be had. {needed}") from error
    if not _has_coco_heads(whole.tensors or {}, head):
        raise UserError(f"{_KEY}={setting} was not trained on COCO's classes. {needed}")
    return whole


def _has_coco_heads(tensors: dict[str, Tensor], head: Head) -> bool:
    rows = len(tensors.get(f"{_PER_CLASS[0]}cls_score.bias", ()))
    return rows == len(_COCO_MODELS[head].meta["categories"])


def _load_with_new_heads(
    model: Any, tensors: dict[str, Tensor], source: str, head: Head, classes: Classes
) -> None:
    """Load a whole model. Classes that COCO has too keep their rows, and others start afresh."""
    meta, fresh = _COCO_MODELS[head].meta, model.state_dict()
    coco_names, weights = meta["categories"], OrderedDict(tensors)
    rows = {0: 0} | {
        n: coco_names.index(x) for n, x in enumerate(classes.names, 1) if x in coco_names
    }
    rows = rows if _has_coco_heads(tensors, head) else {}
    for name, initial in fresh.items():
        if name.startswith(_PER_CLASS) and name in tensors:
            swapped = initial.clone().unflatten(0, (len(classes.ids) + 1, -1))
            if rows and initial.shape[1:] == tensors[name].shape[1:]:
                trained = tensors[name].unflatten(0, (len(coco_names), -1))
                swapped[list(rows)] = trained[list(rows.values())].to(swapped)
            weights[name] = swapped.flatten(0, 1)
        elif name.startswith(_PER_KEYPOINT) and classes.keypoints != meta["keypoint_names"]:
            weights[name] = initial
    if "rpn.head.conv.weight" in tensors:  # an old key, by which the published files are known
        weights |= _scales_for_our_epsilon(tensors)

    try:  # torchvision renames the old keys as it loads
        missing = model.load_state_dict(weights, strict=False).missing_keys
    except RuntimeError as error:
        missing = [line.split()[3].rstrip(":") for line in str(error).splitlines()[1:]]
    if missing := [name for name in missing if "num_batches_tracked" not in name]:
        raise UserError(
            f"task.model.weights: {source} does not fit the model ({first_few(missing, 2)}). "
            f"torchvision's weights need the sizes of experiment=finetune_{head}."
        )
    kept = max(0, len(rows) - 1)
    log.info("Heads: %d classes keep COCO's weights, %d are new.", kept, len(classes.ids) - kept)


def _scales_for_our_epsilon(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rescale the published BatchNorm weights, which assume an epsilon of 0, for our epsilon."""
    scales = {}
    for name, variance in tensors.items():
        if name.endswith(".running_var"):
            key = name.replace("running_var", "weight")
            ratio = (1 + _BATCH_NORM_EPSILON / variance.double()).where(variance > 0, 1)
            scales[key] = (tensors[key] * ratio.sqrt()).to(variance)
    return scales
