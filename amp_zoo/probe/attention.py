"""Scaled dot-product attention in fp32, in place of CUDA's kernels that only take half."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FORWARD = ("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention")
HALF_ONLY = (*_FORWARD, *(f"{name}_backward" for name in _FORWARD))
_MOST_SCORES = 1 << 26  # at a time, as a long context has no room for all of them


def in_fp32(name: str, given: dict[str, Any]) -> tuple[Tensor, ...]:
    """Return what the kernel `name` would for these arguments, without dropout.

    Forward that is the output and the log-sum-exp; the kernel's other results serve its backward.
    """
    query, key, value = given["query"], given["key"], given["value"]
    groups = query.shape[1] // key.shape[1]  # of query heads that share a key
    key, value = (x.repeat_interleave(groups, 1) for x in (key, value))
    scale = given.get("scale") or query.shape[-1] ** -0.5
    blocks = _scores(query, key, scale, given, aligns_ends="flash" in name)
    if name in _FORWARD:
        parts = [(_softmax(x) @ value, x.logsumexp(-1)) for _, x in blocks]
        return tuple(torch.cat(x, 2) for x in zip(*parts, strict=True))
    for_query, for_key, for_value = (torch.zeros_like(x) for x in (query, key, value))
    for rows, scores in blocks:
        weights, incoming = _softmax(scores), given["grad_out"][:, :, rows]
        for_weights = incoming @ value.mT
        for_scores = scale * weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True))
        for_query[:, :, rows] = for_scores @ key
        for_key += for_scores.mT @ query[:, :, rows]
        for_value += weights.mT @ incoming
    return for_query, *(x.unflatten(1, (-1, groups)).sum(2) for x in (for_key, for_value))


def _scores(
    query: Tensor, key: Tensor, scale: float, given: dict[str, Any], aligns_ends: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of queries, each with its masked scores."""
    queries, keys = query.shape[2], key.shape[2]
    count = max(_MOST_SCORES // (query.shape[0] * query.shape[1] * keys), 1)
    places = torch.arange(max(queries, keys), device=query.device)
    # Where the lengths differ, flash attention's causal mask ends in the last key.
    last_keys = places[:queries, None] + (keys - queries) * aligns_ends
    for start in range(0, queries, count):
        rows = slice(start, start + count)
        scores = scale * query[:, :, rows] @ key.mT
        if (bias := given.get("attn_bias")) is not None:
            scores += bias.expand(*query.shape[:3], keys)[:, :, rows]
        if given.get("is_causal"):
            scores.masked_fill_(places[:keys] > last_keys[rows], -math.inf)
        yield rows, scores


def _softmax(scores: Tensor) -> Tensor:
    """Like the kernels, give zeros to a query that may see no key."""
    return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)
