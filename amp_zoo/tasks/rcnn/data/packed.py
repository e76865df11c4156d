"""Texts and numbers in a few large arrays.

As Python objects they would take many times the memory. Each worker would also come to copy them,
since reading an object writes to its reference count.
"""

import ctypes
import platform
from collections.abc import Iterable

import numpy as np

_BLOCK = 2**20  # numbers at a time, which bounds the temporary arrays


class Texts:
    """A list of strings."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        self._bytes = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        start, stop = self._starts[index], self._starts[index + 1]
        return self._bytes[start:stop].decode(errors="surrogatepass")


class Decimals:
    """A list of floats. If all have few decimals, they are held exactly as small integers."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self._divisor = values, 1
        for dtype, divisor in ((np.uint16, 100), (np.int32, 1000)):  # COCO's own fit the first
            if (integers := _as_integers(values, dtype, divisor)) is not None:
                self._values, self._divisor = integers, divisor
                break

    def between(self, start: int, stop: int) -> list[float]:
        return (self._values[start:stop] / self._divisor).tolist()


def _as_integers(values: np.ndarray, dtype: type, divisor: int) -> np.ndarray | None:
    """Return `values` times `divisor`, or None if dividing would not give each back exactly."""
    integers: np.ndarray = np.empty(len(values), dtype)
    for start in range(0, len(values), _BLOCK):
        block = slice(start, start + _BLOCK)
        with np.errstate(invalid="ignore", over="ignore"):
            integers[block] = (values[block] * divisor).round()
        if not np.array_equal(integers[block] / divisor, values[block]):
            return None
    return integers


def release_freed_memory() -> None:
    """Hand the memory of a parsed file back to the system. glibc would keep much of it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
