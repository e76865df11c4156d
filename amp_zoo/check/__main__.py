"""`python -m amp_zoo.check train.py`: check a training script for faults of mixed precision."""

import dataclasses
import os
import sys

from amp_zoo.check import script
from amp_zoo.check.options import Options, has_usable_gpu, parse
from amp_zoo.errors import UserError


def main() -> int:
    try:
        options = parse(sys.argv[1:])
        script.require_runnable(options.target, options.is_module)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    # A file in the working folder, like random.py, must not stand in for one of our imports.
    folder = [] if sys.flags.safe_path else [sys.path.pop(0)]
    import torch

    from amp_zoo.check import command

    options = dataclasses.replace(options, emulate=not has_usable_gpu())
    if options.emulate and torch.cuda.device_count():
        command.say(
            "torch cannot use this machine's GPU. `python -m amp_zoo device=cuda` says why."
        )
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if int(os.environ.get("LOCAL_RANK", 0)) == 0:
        command.say(_announcement(options))
    sys.path[:0] = folder
    return command.check(options)


def _announcement(options: Options) -> str:
    steps, seconds = options.limits(is_alone=True)
    until = f"after {steps} optimiser steps" + (f" or {seconds:.0f} s" if seconds else "")
    return (
        f"{options.target} really runs, and writes its files as usual. "
        + (f"It is stopped {until}, before any final save. " if steps else "It runs to its end. ")
        + "There is no GPU, so CUDA is emulated on the CPU." * options.emulate
    ).rstrip()


if __name__ == "__main__":
    sys.exit(main())
