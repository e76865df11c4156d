"""The command line of `python -m amp_zoo.check`."""

import argparse
import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from amp_zoo.errors import UserError

DEFAULT_STEPS, DEFAULT_SECONDS = 1000, 180
DEFAULT_STEPS_OF_RANKS = 200  # ranks cannot agree on a time
DEFAULT_PATCH = Path("amp.patch")


@dataclasses.dataclass(frozen=True)
class Options:
    target: str
    arguments: list[str]
    is_module: bool
    steps: int | None
    json: Path | None
    fix: bool
    write: bool
    patch: Path | None = None
    python: str | None = None
    port: str | None = None


def limits_for(steps: int | None, is_alone: bool) -> tuple[int, float | None]:
    """Return the steps and the seconds after which to stop. 0 steps is the whole run."""
    if steps is not None:
        return steps, None
    is_alone = is_alone and int(os.environ.get("WORLD_SIZE", 1)) == 1
    return (DEFAULT_STEPS, DEFAULT_SECONDS) if is_alone else (DEFAULT_STEPS_OF_RANKS, None)


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m amp_zoo.check",
        usage="%(prog)s [OPTIONS] (SCRIPT | NOTEBOOK | -m MODULE) [ARGS ...]",
        description="Run a training script as it is, and report its faults of mixed precision. "
        "Without a GPU, CUDA is emulated on the CPU.",
        epilog="It exits with 0 (no fault), 1 (faults) or 2 (it could not check).",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help=f"stop after N optimiser steps; 0 is the whole run (default: {DEFAULT_STEPS}, or "
        f"after {DEFAULT_SECONDS} s of training; {DEFAULT_STEPS_OF_RANKS} with several ranks)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report there too")
    parser.add_argument(
        "--fix", action="store_true", help="train on with the faulty modules kept in fp32"
    )
    parser.add_argument(
        "--write",
        action="store_true",
        help="let the script change files for good, and use trackers such as W&B "
        "(`--fix --steps 0` implies it)",
    )
    parser.add_argument(
        "--patch",
        type=Path,
        metavar="FILE",
        help="run the script again with the cures, and if it then has no fault, write them there "
        "as a diff",
    )
    parser.add_argument(
        "--port",
        choices=("fp16", "bf16"),
        help="add AMP to an fp32 script, check the result, and compare the two. The diff goes to "
        f"--patch, or else {DEFAULT_PATCH}",
    )
    parser.add_argument(
        "--python",
        metavar="PATH",
        help="run the script in this interpreter, which needs only torch, from 2.9 on",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parsed = parser.parse_args(arguments)
    # All after the script's name is the script's own, also a "--" that argparse would swallow.
    words = parsed.module if parsed.module is not None else parsed.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("name a script, or a module after -m")
    if parsed.steps is not None and parsed.steps < 0:
        parser.error("--steps must be 0 or more")
    start = len(arguments) - len(parsed.module or ()) - len(parsed.script)
    start = list(arguments).index(words[0], max(start - 1, 0))
    write = parsed.write or (parsed.fix and parsed.steps == 0)
    if (parsed.patch or parsed.port) and (write or parsed.fix):
        option = "--port" if parsed.port else "--patch"
        parser.error(
            f"{option} runs the script as it is and again, so it takes no --write or --fix"
        )
    return Options(
        words[0],
        list(arguments[start + 1 :]),
        is_module=parsed.module is not None,
        steps=parsed.steps,
        json=_output_file("--json", parsed.json),
        fix=parsed.fix,
        write=write,
        patch=_output_file("--patch", parsed.patch or (parsed.port and DEFAULT_PATCH)),
        python=parsed.python,
        port=parsed.port,
    )


def port_command(options: Options, dtype: str) -> str:
    """Return the command that ports the script, with the options that it was checked with."""
    words = ["python", "-m", "amp_zoo.check", "--port", dtype]
    words += ["--steps", str(options.steps)] * bool(options.steps)
    words += ["--python", options.python] if options.python else []
    return shlex.join([*words, *["-m"] * options.is_module, options.target, *options.arguments])


def _output_file(option: str, path: Path | None) -> Path | None:
    if path and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise UserError(f"{option}: {path} must be a file in a folder that exists.")
    if path and path.suffix in (".py", ".ipynb"):
        raise UserError(f"{option} would overwrite {path}. Name a file for it, then the script.")
    return path and path.absolute()  # the script may change the working folder
