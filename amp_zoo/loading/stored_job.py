"""Compose a stored run's config as the command line does, and leave a user's Hydra alone."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase

from amp_zoo.cli.arguments import Arguments, path_override
from amp_zoo.cli.compose import Job, load_job
from amp_zoo.cli.configs import config_folders, hydra_initialised
from amp_zoo.cli.stored import STORED_GROUP


def stored_job(checkpoint: Path, overrides: Sequence[str], config_dir: Path | None) -> Job:
    """Return the job of `mode=evaluate checkpoint=...`. That checks whether its code is trusted."""
    folders = config_folders(Arguments.parse([f"--config-dir={config_dir}"] if config_dir else []))
    with _running_hydra_set_aside(), hydra_initialised(folders):
        return load_job(["mode=evaluate", path_override("checkpoint", checkpoint), *overrides])


@contextlib.contextmanager
def _running_hydra_set_aside() -> Iterator[None]:
    """Hide Hydra's global state for a block, as the caller may be a Hydra application itself."""
    instances, kinds = Singleton._instances, (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    before: dict[type, Singleton] = {
        kind: instances.pop(kind) for kind in kinds if kind in instances
    }
    try:
        yield
    finally:
        ConfigStore.instance().repo.pop(STORED_GROUP, None)
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(before)
