"""Choose the device, and say what it lacks: a usable driver, bf16 or tensor cores."""

import logging
import os
import re
import subprocess
from pathlib import Path

import torch

from amp_zoo.errors import UserError, first_line, nearest

log = logging.getLogger(__name__)

_CURE = (
    "Install a torch that is built for this card and driver: pytorch.org/get-started lists the "
    "builds, and those for CUDA 12.6 reach back furthest. With scripts/run, put pip's arguments "
    'into AMP_ZOO_TORCH="torch torchvision --index-url URL".'
)
# These have Turing's compute capability, but not its tensor cores.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]\d0|\bT([456]\d0|1[02]00|2000)\b")


def find_device(name: str) -> torch.device:
    """Return the device that `device=` names. `auto` is CUDA if torch can use it, else the CPU."""
    if name == "auto":
        return _best_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        hint = nearest(name, ["auto", "cpu", "cuda", "mps", "xpu"])
        raise UserError(f"device={name} is not a device.{hint}") from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_present = accelerator is not None and accelerator.type == device.type
    count = torch.accelerator.device_count() if is_present else 0
    is_missing = (device.index or 0) >= count
    if device.type == "cuda" and not (count and is_missing) and (why := _why_unusable(device)):
        raise UserError(f"device={name}: {why} {_CURE}")
    if is_missing:
        raise UserError(
            f"device={name}: torch finds {count} {device.type} devices. Use device=cpu."
        )
    return device


def _best_device() -> torch.device:
    # Under torchrun, trying cuda:0 from each rank would leave all their contexts on that card.
    rank = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
    if why := _why_unusable(torch.device("cuda", rank)):
        log.warning(
            "THE GPU IS NOT USED: %s\nThis run is on the CPU, where AMP is only emulated, and "
            "slow. %s\ndevice=cpu silences this.",
            *(why, _CURE),
        )
    return torch.device("cuda" if torch.cuda.is_available() and not why else "cpu")


def _why_unusable(device: torch.device) -> str | None:
    """Say why torch cannot use the machine's NVIDIA card. None if it can, or if there is none."""
    build = f"torch {torch.__version__} is built "
    build += f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    if not torch.cuda.is_available():
        if not (card := _nvidia_card()):
            return None
        needs = " That needs driver 580 or later." if "CUDA 13" in build else ""
        return f"torch cannot use this machine's {card}. {build}.{needs}"
    try:
        torch.ones((), device=device).item()  # torch lists a card even if it has no kernels for it
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise UserError(
                f"{device} does not answer: {first_line(error)}. If an earlier run in this process "
                "met a CUDA error, start a new process."
            ) from error
        return f"{build}, with no kernels for this {torch.cuda.get_device_name(device)}."
    return None


def _nvidia_card() -> str | None:
    """Name the machine's NVIDIA card, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        name, driver = answer.stdout.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        has_card = Path("/dev/nvidia0").exists() or torch.cuda.device_count() > 0
        return "NVIDIA card" if has_card else None
    return f"{name} (driver {driver})"


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def supports_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or is_ampere_or_later(device)


def lacks_tensor_cores(device: torch.device) -> bool:
    """Return whether this is an NVIDIA card on which half precision is hardly faster."""
    if device.type != "cuda" or torch.version.hip:
        return False
    is_old = torch.cuda.get_device_capability(device) < (7, 0)
    return is_old or bool(_TURING_WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device)))


def warn_if_no_tensor_cores(device: torch.device) -> None:
    if lacks_tensor_cores(device):
        log.warning(
            "This %s has no tensor cores. AMP will save memory on it, but may be no faster than "
            "precision=fp32.",
            torch.cuda.get_device_name(device),
        )
