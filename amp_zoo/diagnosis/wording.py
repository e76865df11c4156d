"""Write the cures for a model's faults as code."""

import json
from collections.abc import Sequence

import torch

CUSTOM_FWD = '@torch.amp.custom_fwd(device_type="cuda")'
CUSTOM_BWD = '@torch.amp.custom_bwd(device_type="cuda")'
_TORCH_NAMES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}


def share_in_half(share: float | None, dtype: str) -> str:
    return f"{share or 0:.1%} of the FLOPs stay in {dtype}"


def hydra_override(names: Sequence[str]) -> str:
    """Return an fp32 set for a task, quoting the names that Hydra would read as numbers."""
    words = [
        x if x[:1].isalpha() and x.replace(".", "_").isidentifier() else f'"{x}"' for x in names
    ]
    return f"'precision.keep_fp32=[{','.join(words)}]'"


def autocast_block(dtype: str, names: Sequence[str]) -> str:
    arguments = f"dtype={_TORCH_NAMES[dtype]}, keep_fp32={json.dumps(names)}"
    return f"with amp_zoo.autocast(model, {arguments}):"


def keep_fp32_call(model: str, names: Sequence[str]) -> str:
    return f"amp_zoo.keep_fp32({model}, {json.dumps(names)})"


def fp32_island(source: str) -> str:
    return (
        "# Not checked. Call .float() on its half inputs, before they are too large or small.\n"
        f'with torch.autocast("cuda", enabled=False):\n    {source}'
    )


def custom_function_cure(name: str) -> str:
    return (
        f"{CUSTOM_FWD}  # on {name}.forward\n{CUSTOM_BWD}  # on its backward, which has no autocast"
    )


def float_cure(model: str, dtype: torch.dtype, is_trained: bool = True) -> str:
    """Return the cure for half weights."""
    scaler = "\n# ... and a GradScaler, as fp16 needs one" * (is_trained and dtype == torch.float16)
    return (
        f"{model}.float()  # or leave the cast out: autocast makes the half copies\n"
        f'with torch.autocast("cuda", dtype={dtype}):\n'
        f"    ...  # the forward pass, on fp32 inputs{scaler}"
    )
