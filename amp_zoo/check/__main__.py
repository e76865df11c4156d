"""`python -m amp_zoo.check train.py`: check a training script for faults of mixed precision."""

import sys


def main() -> int:
    # A file in the working folder, like random.py, must not stand in for one of our imports.
    if not sys.flags.safe_path:
        del sys.path[0]
    from amp_zoo.check import options
    from amp_zoo.check.runner import run
    from amp_zoo.errors import UserError

    try:
        chosen = options.parse(sys.argv[1:])
        run.require_runnable(chosen)
        return run.check(chosen)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
