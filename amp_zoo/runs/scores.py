"""Which of a run's weights are its result, and what they scored."""

from collections.abc import Mapping
from typing import Any


def ends_with_best(summary: Mapping[str, Any], patience: int | None) -> bool:
    """Return whether the result is `best.pt`, as patience trains on past that, or `last.pt`."""
    return bool(patience and summary["best"])


def score_of(summary: Mapping[str, Any], patience: int | None) -> float | None:
    """Return the primary metric of a run's result, by which it is ranked, compared and searched."""
    if ends_with_best(summary, patience):
        return summary["best"]["value"]
    return summary["metrics"].get(summary["primary_metric"])
