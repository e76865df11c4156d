"""Tell the ops by which a script looks at its values, or decides something by them."""

from typing import Any

import torch
from torch import Tensor

_TESTS_OF_A_NUMBER = ("_local_scalar_dense", "isnan", "isinf", "eq", "ne")
_DECISIONS = ("multinomial", "gt", "ge", "lt", "le", "argmax", "argmin", "topk", "sort", "nms")
_SUMS = ("sum", "linalg_vector_norm")


def reads_its_argument(name: str, args: Any, kwargs: Any, is_training: bool) -> bool:
    """Return whether an op's first argument is a result: it is tested, chosen from, or an image."""
    if name in _TESTS_OF_A_NUMBER:
        return args[0].numel() == 1
    is_decision = name in _DECISIONS or kwargs.get("dtype") == torch.uint8
    return (
        is_decision
        and bool(args)
        and isinstance(args[0], Tensor)
        and not _is_trained(args, is_training)
    )


def may_hide_an_overflow(name: str, args: Any, result: Any, is_training: bool) -> bool:
    """Return whether an op is a sum in fp16, whose inf a quotient could turn into a plain 0."""
    return name in _SUMS and result.dtype == torch.float16 and not _is_trained(args, is_training)


def _is_trained(args: Any, is_training: bool) -> bool:
    """Such a value is compared with its loss."""
    return is_training and args[0].requires_grad and torch.is_grad_enabled()
