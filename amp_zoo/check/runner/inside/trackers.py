"""Switch off experiment trackers and uploads, in ways that let the script run on.

Only W&B, MLflow and the Hub are tested. A script that reads from its tracker needs `--write`.
"""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from amp_zoo.check.runner.inside import link
from amp_zoo.check.runner.inside.hooks import argument, wrap

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
# An argument, like `wandb.init(mode="online")`, would win over the variable.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "wandb:init": {"mode": "disabled"},
    "comet_ml:Experiment.__init__": {"disabled": True},
    "comet_ml:start": {"online": False},
    "neptune:Run.__init__": {"mode": "debug"},
    "neptune_scale:Run.__init__": {"mode": "disabled"},
    "swanlab:init": {"mode": "disabled"},
}
_LOGINS = ("wandb:login", "swanlab:login", "comet_ml:login")
_MLFLOW_ADDRESSES = (
    "mlflow.tracking._tracking_service.utils:get_tracking_uri",
    "mlflow.tracking._tracking_service.utils:_resolve_tracking_uri",
    "mlflow.tracking._model_registry.utils:_resolve_registry_uri",
)
_HUB_WRITES = (
    *("create_repo", "delete_repo", "move_repo", "update_repo_settings", "super_squash_history"),
    *("create_branch", "delete_branch", "create_tag", "delete_tag", "preupload_lfs_files"),
    *("create_commit", "upload_file", "upload_folder", "upload_large_folder"),
    *("delete_file", "delete_files", "delete_folder"),
)
# These also read from the repository, which was never made.
_PUSHES = (
    "transformers.utils.hub:PushToHubMixin.push_to_hub",
    "diffusers.utils.hub_utils:PushToHubMixin.push_to_hub",
    "datasets.arrow_dataset:Dataset.push_to_hub",
    "datasets.dataset_dict:DatasetDict.push_to_hub",
)


def install() -> None:
    os.environ.update(_VARIABLES)
    for target, values in _ARGUMENTS.items():
        wrap(target, functools.partial(_call_with, values))
    for target in _LOGINS:
        wrap(target, lambda *args, **kwargs: True)
    for target in _MLFLOW_ADDRESSES:
        wrap(target, _local_mlflow_address)
    for target in _PUSHES:
        wrap(target, lambda *args, **kwargs: _say_not_pushed())
    for name in _HUB_WRITES:
        wrap(f"huggingface_hub.hf_api:HfApi.{name}", _pretend_to_push)
        wrap(f"huggingface_hub.hf_api:{name}", _pretend_to_push)
    # Aim has no switch, and writes its database from native code.
    scratch = {"run_hash": None, "repo": _scratch("aim")}
    wrap("aim.sdk.run:Run.__init__", functools.partial(_call_with, scratch))


def _scratch(name: str) -> str:
    return f"{link.settings['folder']}/{name}"


def _call_with(values: dict[str, Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("read_only") or kwargs.get("mode") == "read-only":
        return stock(*args, **kwargs)
    import inspect  # slow, and few processes get here

    names = list(inspect.signature(stock).parameters)[: len(args)]
    args = tuple(values.get(names[i], x) if i < len(names) else x for i, x in enumerate(args))
    return stock(*args, **{**kwargs, **{x: values[x] for x in values if x not in names}})


def _local_mlflow_address(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Put a scratch folder in a server's place. A local store is protected like any file."""
    address = stock(*args, **kwargs)
    text = str(address or "")
    if text.startswith(("file:", "sqlite:")) or not (
        "://" in text or text.startswith("databricks")
    ):
        return address
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return Path(_scratch("mlflow")).as_uri()


def _say_not_pushed() -> None:
    link.ask("note", text="Nothing was pushed to the Hugging Face Hub. --write allows that.")


def _pretend_to_push(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return what the Hub would have, as far as callers read it."""
    from concurrent.futures import Future

    _say_not_pushed()
    hub = sys.modules["huggingface_hub.hf_api"]
    args = tuple(x for x in args if not isinstance(x, hub.HfApi))
    name = argument(args, kwargs, 0, "repo_id") or "unnamed"
    url = f"{hub.constants.ENDPOINT}/{name if '/' in name else f'user/{name}'}"
    if stock.__name__ == "create_repo":
        return hub.RepoUrl(url)
    commit = hub.CommitInfo(f"{url}/commit/0", commit_message="", commit_description="", oid="0")
    if not kwargs.get("run_as_future"):
        return commit
    future: Future[Any] = Future()
    future.set_result(commit)
    return future
