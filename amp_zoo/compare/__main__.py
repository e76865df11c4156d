"""`python -m amp_zoo.compare FOLDER... [--out DIR] [--check]`"""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from amp_zoo.compare.control import CONTROL
from amp_zoo.compare.publish import publish
from amp_zoo.compare.runs import find_run_folders
from amp_zoo.compare.verdict import Margin
from amp_zoo.errors import UserError
from amp_zoo.runs.folder import OUTPUTS, new_folder
from amp_zoo.runs.terminal import printing_log
from amp_zoo.settings.schema import absolute

log = logging.getLogger("amp_zoo.compare")


def main(argv: Sequence[str]) -> int:
    """Compare runs. Return 0, or 1 if `--check` finds one not proven safe, or 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="python -m amp_zoo.compare",
        description="Pair runs by seed, and judge each precision against fp32. Or rank them.",
    )
    parser.add_argument(
        "folders", nargs="+", type=absolute, metavar="FOLDER", help="a run, or a folder of runs"
    )
    parser.add_argument(
        "--out",
        type=absolute,
        metavar="DIR",
        help="for the report and TensorBoard's files; by default a new folder under outputs/",
    )
    parser.add_argument(
        "--margin",
        action="append",
        default=[],
        metavar="[TASK=]SIZE",
        help="the difference that matters: in the metric's units, or like 2%% of fp32's score",
    )
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 unless all are equivalent or better"
    )
    arguments = parser.parse_args(argv)
    with printing_log():
        try:
            margins = {
                task or None: Margin.parse(size)
                for task, _, size in (text.rpartition("=") for text in arguments.margin)
            }
            folders = find_run_folders(arguments.folders)
            out: Path = arguments.out or new_folder(OUTPUTS, "comparison")
            verdicts = [x.verdict for x in publish(folders, out, margins) if x.precision != CONTROL]
        except UserError as error:
            log.error("%s", error)
            return 2
    is_safe = bool(verdicts) and set(verdicts) <= {"equivalent", "better"}
    return 1 if arguments.check and not is_safe else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
