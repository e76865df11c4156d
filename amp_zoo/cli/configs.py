"""Where the YAML files are."""

import contextlib
from pathlib import Path
from typing import Any

import hydra

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, and beside it in a checkout.
CONFIG_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def hydra_initialised() -> contextlib.AbstractContextManager[Any]:
    return hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3")
