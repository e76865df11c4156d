"""`task.network`: a user's network in place of the built-in one."""

import math
from collections.abc import Collection, Sequence

from torch import nn

from amp_zoo.errors import UserError
from amp_zoo.networks.weights import find_weights
from amp_zoo.settings.schema import WEIGHTS_WORDS
from amp_zoo.tasks.own_parts.building import build, describe
from amp_zoo.tasks.own_parts.config import Section

NETWORK_KEY = "task.network"
OWN_WEIGHTS = "as task.network built them"  # for `load_pretrained` to report


def build_network(section: Section) -> nn.Module:
    """Instantiate the user's network. The task then checks its contract, with `trial_run`."""
    network = build(section, NETWORK_KEY)
    if not isinstance(network, nn.Module):
        raise UserError(
            f"{NETWORK_KEY}: {section['_target_']} must return a torch.nn.Module, "
            f"and returned {describe(network)}."
        )
    return network


def load_own_weights(network: nn.Module, setting: str, key: str) -> str:
    """Load a file's weights into the whole network, if `setting` names one. Return the source."""
    if setting in WEIGHTS_WORDS:
        return OWN_WEIGHTS
    weights = find_weights(setting, key)
    weights.load_into(network, key)
    return weights.source


def size_multiple_of(network: nn.Module) -> int:
    """Return what the sides of the network's input must be multiples of: by default 32."""
    multiple = getattr(network, "size_multiple", 32)
    if type(multiple) is not int or multiple < 1:
        raise UserError(f"{NETWORK_KEY}: its size_multiple must be 1 or more, and is {multiple!r}.")
    return multiple


def trial_size(multiple: int) -> tuple[int, int]:
    """Return a small height and width. They are odd multiples, which shows if more is needed."""
    return multiple * (math.ceil(65 / multiple) | 1), multiple * (math.ceil(97 / multiple) | 1)


def fp32_set_with(
    network: nn.Module, name: str, configured: Sequence[str], built_in: Collection[str] = ()
) -> tuple[str, ...]:
    """Return the task's fp32 set, with a user's network in place of the built-in one.

    Args:
        network: The user's. Its attribute `keep_fp32`, if any, has patterns relative to itself.
        name: Its name among the task's modules, such as "model.net".
        configured: The value of `task.keep_fp32`.
        built_in: The patterns that name layers of the built-in network. They are left out.
    """
    own = getattr(network, "keep_fp32", None) or ()
    own = [own] if isinstance(own, str) else own
    if not (isinstance(own, list | tuple) and all(isinstance(x, str) for x in own)):
        raise UserError(
            f"{NETWORK_KEY}: its keep_fp32 must be a list of module names, and is {describe(own)}."
        )
    kept = [pattern for pattern in configured if pattern not in built_in]
    return (*kept, *(f"{name}.{pattern}" if pattern else name for pattern in own))
