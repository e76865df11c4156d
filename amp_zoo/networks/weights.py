"""Find and load pretrained weights.

A weights key is `pretrained` (download, or refuse), `random`, or a file's path. `auto` (download,
or warn and stay random) is no key's default, as the result would depend on the network.
"""

import dataclasses
import logging
import os
import threading
import urllib.request
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor, nn

from amp_zoo.errors import UserError, first_few, not_a_choice, require_path
from amp_zoo.settings.schema import WEIGHTS_WORDS

log = logging.getLogger(__name__)

HUB = "hf://"  # a source is a repository on the Hugging Face hub, or else a URL
PATIENCE_SECONDS = 5  # for a server's first answer; a download that has begun may take its time


@dataclasses.dataclass(frozen=True)
class Weights:
    """A `state_dict`, and where it came from."""

    source: str  # what was really loaded, for the summary
    tensors: dict[str, Tensor] | None = None  # None leaves the seeded random weights

    def load_into(self, model: nn.Module, key: str) -> None:
        """Load all of `model`'s tensors. Extra ones, like a classifier's, are ignored."""
        if self.tensors is None:
            return
        state = model.state_dict()
        expected = {k: v for k, v in state.items() if "num_batches_tracked" not in k}
        mismatched = [
            k
            for k, v in expected.items()
            if k not in self.tensors or self.tensors[k].shape != v.shape
        ]
        if mismatched:
            raise UserError(
                f"{key}: {self.source} does not fit the network. "
                f"Missing, or of another shape: {first_few(mismatched, 3)}."
            )
        model.load_state_dict({name: self.tensors[name] for name in expected}, strict=False)


def find_weights(setting: str, key: str, *published: str) -> Weights:
    """Return the weights that `setting`, the value of the config key `key`, asks for.

    `published` lists where to download from, best first.
    """
    if setting == "random":
        return Weights("random")
    if setting not in WEIGHTS_WORDS:
        path = Path(setting)
        if not path.suffix and not path.exists():
            raise UserError(not_a_choice(key, path.name, [*WEIGHTS_WORDS, "a file's path"]))
        return Weights(setting, read_weights(require_path(path, key)))
    problems = []
    for source in published:
        try:
            return Weights(source, read_weights(_download(source)))
        except Exception as error:  # every layer of the network stack has its own errors
            problems.append(f"{source} ({type(error).__name__})")
    reason = f"cannot fetch {' or '.join(problems)}" if problems else "none are published"
    if setting == "pretrained":
        raise UserError(
            f"{key}=pretrained: {reason}. Give {key}=FILE, or train from random weights with "
            f"{key}=random."
        )
    log.warning("%s=auto: %s. USING RANDOM WEIGHTS; expect worse results.", key, reason)
    return Weights("random (pretrained weights could not be had)")


def read_weights(path: Path, within: str | None = None) -> dict[str, Tensor]:
    """Read a `state_dict` from a safetensors or torch file, executing nothing.

    A checkpoint may hold it under the key `within`.
    """
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(
            f"{path} is not a file of plain tensors ({type(error).__name__})."
        ) from error
    if isinstance(tensors, dict):
        tensors = tensors.get(within, tensors)
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(x, Tensor) for name, x in tensors.items()
    ):
        raise UserError(f"{path} is not a state_dict: it holds more than named tensors.")
    return tensors


def _download(source: str) -> Path:
    """Return the cached file of a hub repository or URL, downloading it if need be."""
    if source.startswith(HUB):
        repository, file = source.removeprefix(HUB), "model.safetensors"
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
            return Path(cached)
        url = huggingface_hub.hf_hub_url(repository, file)
        _require_answer(lambda: huggingface_hub.get_hf_file_metadata(url, timeout=PATIENCE_SECONDS))
        return Path(huggingface_hub.hf_hub_download(repository, file))
    path = Path(torch.hub.get_dir()) / "checkpoints" / source.rsplit("/", 1)[1]
    if not path.exists():
        request = urllib.request.Request(source, method="HEAD", headers={"User-Agent": "torch.hub"})
        _require_answer(lambda: urllib.request.urlopen(request, timeout=PATIENCE_SECONDS).close())
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(source, str(path))
    return path


def _require_answer(ask: Callable[[], object]) -> None:
    """Raise unless `ask` returns soon. A thread waits for it, as name look-ups have no timeout."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise ConnectionError("HF_HUB_OFFLINE is set")
    outcome: list[Exception | None] = []

    def wait() -> None:
        try:
            ask()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    if error := (outcome[0] if outcome else TimeoutError()):
        raise error
