"""The first code in each Python process of a checked script.

The runner starts the script as `python startup.py FOLDER`. Other Python processes get here through
the sitecustomize.py in that folder, which is on their PYTHONPATH.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parents[3]


class _PackageFinder:
    """Imports amp_zoo from where the runner has it, and none of the packages beside it."""

    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "amp_zoo":
            return None
        return importlib.util.spec_from_file_location(name, _PACKAGE / "__init__.py")


def install_hooks(folder: str) -> None:
    """Connect this process to the runner that listens in `folder`, unless that is done."""
    if "amp_zoo.check.runner.inside.link" in sys.modules:
        return
    sys.meta_path.insert(0, _PackageFinder)
    from amp_zoo.check.runner.inside import commands, drafted, link, shared_memory

    link.connect(folder)
    shared_memory.install()
    commands.install()
    if link.settings["drafts"]:
        drafted.install()
    if link.settings["protects_files"]:
        from amp_zoo.check.runner.inside import native_files, python_files, trackers

        python_files.install()
        native_files.install()
        trackers.install()


def stand_in_for_sitecustomize(folder: str) -> None:
    """Install the hooks, and then run the sitecustomize module that ours has hidden, if any."""
    sys.path[:] = [x for x in sys.path if x != folder]
    install_hooks(folder)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # this file's folder
    install_hooks(sys.argv[1])  # `python -I` has skipped sitecustomize.py
    try:
        from amp_zoo.check.runner.inside import watched
    except (ImportError, OSError, AttributeError) as error:
        from amp_zoo.check.runner.inside import link

        link.ask("gap", reason=f"the torch of {sys.executable} cannot be used: {error!r}.")
        sys.exit(2)
    watched.main()
