"""This task's contracts for a user's network and extra loss terms. See docs/own_parts.md."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError
from amp_zoo.tasks.domain_adaptation.config import AdaptationConfig, DataConfig, ModelConfig
from amp_zoo.tasks.domain_adaptation.data.views import IGNORED
from amp_zoo.tasks.domain_adaptation.segmentation import (
    Segmentation,
    SegmentationNetwork,
    stretch_to_multiple,
)
from amp_zoo.tasks.own_parts.building import build, dummy_images, explain, trial_run
from amp_zoo.tasks.own_parts.config import Section
from amp_zoo.tasks.own_parts.losses import ExtraLosses
from amp_zoo.tasks.own_parts.network import (
    NETWORK_KEY,
    build_network,
    load_own_weights,
    size_multiple_of,
)

_CLASS_COUNT = "num_classes"
_BACKBONE_NAMES = ("backbone", "encoder")
_BUILT_IN_TERMS = (
    *("source", "adversarial", "discriminator", "target_ce", "reverse_ce", "regulariser"),
    *("consistency", "strong_ce", "distil_ce", "distil_kl"),
)


class OwnSegmenter(SegmentationNetwork):
    """Holds the user's network as `net`, and turns its outputs into a `Segmentation`."""

    def __init__(self, section: Section, class_count: int, data: DataConfig) -> None:
        super().__init__()
        self.net = build_network(_with_class_count(section, class_count))
        self._multiple = size_multiple_of(self.net)
        self.width = check_network(self.net, NETWORK_KEY, class_count, data, self._multiple)

    def forward(self, images: Tensor) -> Segmentation:
        return _as_segmentation(self.net(stretch_to_multiple(images, self._multiple)))

    def backbone_parameters(self) -> list[nn.Parameter]:
        children = dict(self.net.named_children())
        backbone = next((children[x] for x in _BACKBONE_NAMES if x in children), self.net)
        return list(backbone.parameters())

    def load_pretrained(self, config: ModelConfig, key: str) -> str:
        """Load a file's weights into the whole network. Without one it stays as it was built."""
        return load_own_weights(self.net, getattr(config, key), f"task.model.{key}")


def _with_class_count(section: Section, class_count: int) -> Section:
    """Add `num_classes` to the section, if its target has that parameter and is not given it."""
    target = build({"_target_": section["_target_"], "_partial_": True}, NETWORK_KEY)
    try:
        names = list(inspect.signature(target).parameters)
    except ValueError:  # a built-in function may have no signature
        return section
    is_open = _CLASS_COUNT in names[len(section.get("_args_", ())) :]
    return {_CLASS_COUNT: class_count, **section} if is_open else section


def _as_segmentation(output: Any) -> Segmentation:
    if isinstance(output, Mapping):
        return Segmentation(output["features"], output["logits"])
    if hasattr(output, "logits"):
        return Segmentation(output.features, output.logits)
    logits, features = output
    return Segmentation(features, logits)


def check_network(
    network: nn.Module, key: str, class_count: int, data: DataConfig, multiple: int = 1
) -> int:
    """Try a network on a crop and on a whole image, and return its number of features."""
    contract = (
        "a segmentation network takes RGB images (N, 3, H, W), and returns logits "
        f"(N, {class_count}, h, w) and features (N, C, h, w), as a pair or a dict with those keys."
    )

    def fits(output: Any, count: int) -> bool:
        try:
            maps = _as_segmentation(output)
            is_map = [x.ndim == 4 and len(x) == count and x.is_floating_point() for x in maps]
        except (AttributeError, KeyError, TypeError, ValueError):
            return False
        return all(is_map) and maps.logits.shape[1] == class_count

    crops = [stretch_to_multiple(dummy_images(2, 3, *data.crop), multiple)]
    trial_run(network, crops, key, contract, lambda x: fits(x, 2))
    try:
        teacher = copy.deepcopy(network).eval()
    except Exception as error:  # a user's attribute can raise anything
        raise UserError(
            f"{key}: the teachers are copies of the network, but copy.deepcopy raised "
            f"{explain(error)}"
        ) from error
    # Through `__call__`, so that it is tried in eval mode alone: only crops are trained on.
    whole = [stretch_to_multiple(dummy_images(1, 3, *data.size), multiple)]
    output = trial_run(teacher.__call__, whole, key, contract, lambda x: fits(x, 1))
    return _as_segmentation(output).features.shape[1]


def build_extra_losses(config: AdaptationConfig, class_count: int) -> ExtraLosses:
    """Build the user's terms, and try each on logits and labels of a crop's size."""
    terms = ExtraLosses(config.extra_losses, _BUILT_IN_TERMS)
    if terms:
        logits = dummy_images(2, class_count, *config.data.crop)
        labels = logits.argmax(1).index_fill(1, torch.tensor(0), IGNORED)
        terms.check([logits, labels], f"(logits, labels), in which {IGNORED} is to be ignored")
    return terms
