"""Protect files from libraries that write from native code, past Python's `open`."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

from amp_zoo.check.runner.inside import changes, link
from amp_zoo.check.runner.inside.changes import How, change_of
from amp_zoo.check.runner.inside.hooks import argument, wrap


class Writer(NamedTuple):
    """A function that writes to the path in one of its arguments.

    Attributes:
        position: Of the path among the arguments, where `self` counts.
        name: Of that argument.
        mode: The position and the name of an argument like "w", if the function can also read.
        opens_later: Whether it returns an object that opens the file only when it has data.
        is_tree: Whether the path is a folder.
    """

    position: int
    name: str
    how: How = "overwrite"
    mode: tuple[int, str] | None = None
    opens_later: bool = False
    is_tree: bool = False


_MODES: dict[str, How] = {"w": "overwrite", "wb": "overwrite", "w-": "create", "x": "create"}
_WRITERS = {
    "torch:_C.PyTorchFileWriter.__init__": Writer(1, "name"),  # torch.save, export and package
    "torch:_C.ScriptModule.save": Writer(1, "filename"),
    "torch:_C.ScriptModule._save_for_mobile": Writer(1, "filename"),
    "torch:_C.ScriptFunction.save": Writer(1, "filename"),
    "torch.autograd.profiler:profile.export_chrome_trace": Writer(1, "path"),
    "torch.distributed.rendezvous:FileStore": Writer(0, "file_name", "edit", opens_later=True),
    "torchvision.io.image:write_file": Writer(0, "filename"),  # write_png and write_jpeg too
    "torchaudio:save": Writer(0, "uri"),
    "safetensors:serialize_file": Writer(1, "filename"),
    "tokenizers:Tokenizer.save": Writer(1, "path"),
    "h5py:File.__init__": Writer(1, "name", mode=(2, "mode")),
    "cv2:imwrite": Writer(0, "filename"),
    "cv2:imwritemulti": Writer(0, "filename"),
    "cv2:VideoWriter.__init__": Writer(1, "filename"),
    "cv2:VideoWriter.open": Writer(1, "filename"),
    "av:open": Writer(0, "file", mode=(1, "mode"), opens_later=True),
    "soundfile:SoundFile.__init__": Writer(1, "file", mode=(2, "mode")),
    "faiss:write_index": Writer(1, "fname"),
    "pyarrow:OSFile.__new__": Writer(1, "path", mode=(2, "mode")),  # pandas' to_parquet too
    "pyarrow:output_stream": Writer(0, "source"),
    "pyarrow.parquet.core:ParquetWriter.__init__": Writer(1, "where"),
    "pyarrow.feather:write_feather": Writer(1, "dest"),
    "pyarrow.csv:write_csv": Writer(1, "output_file"),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": Writer(1, "sink"),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": Writer(1, "sink"),
    "pyarrow.dataset:write_dataset": Writer(1, "base_dir", "edit", is_tree=True),
    "polars:DataFrame.write_csv": Writer(1, "file"),
    "polars:DataFrame.write_parquet": Writer(1, "file"),
}
# After these a writer's file is closed, and the runner should hear so at once.
_CLOSERS = (
    "torch.serialization:save",
    "h5py:File.close",
    "cv2:VideoWriter.release",
    "pyarrow.parquet.core:ParquetWriter.close",
)
# The new files of these stay, wherever they are put.
_DOWNLOADERS = (
    "torch.hub:download_url_to_file",
    "torchvision.datasets.utils:download_url",
    "torchvision.datasets.utils:download_file_from_google_drive",
    "torchvision.datasets.utils:extract_archive",
    "huggingface_hub.file_download:hf_hub_download",
    "datasets.builder:DatasetBuilder.download_and_prepare",
    "urllib.request:urlretrieve",
)


def install() -> None:
    for target, writer in _WRITERS.items():
        wrap(target, functools.partial(_write, writer))
    for target in _CLOSERS:
        wrap(target, _close)
    for target in _DOWNLOADERS:
        wrap(target, _download)
    wrap("lmdb:open", _open_lmdb)
    wrap("sqlite3.dbapi2:connect", _connect_sqlite)


def _write(writer: Writer, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    how = writer.how
    if writer.mode:
        mode = str(argument(args, kwargs, *writer.mode) or "r")
        if mode in ("r", "rb"):
            return stock(*args, **kwargs)
        how = _MODES.get(mode, "edit")
    change = change_of(argument(args, kwargs, writer.position, writer.name), how, writer.is_tree)
    ticket = changes.begin(change)
    try:
        return stock(*args, **kwargs)
    finally:
        if not writer.opens_later:  # else the change lasts until the check ends
            changes.end(ticket, change and change.path)


def _close(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    finally:
        changes.end_closed()


def _download(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    changes.running_downloads.append(None)
    try:
        return stock(*args, **kwargs)
    finally:
        changes.running_downloads.pop()


def _open_lmdb(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = argument(args, kwargs, 0, "path")
    if path is not None and not argument(args, kwargs, 3, "readonly"):
        lock = f"{os.fsdecode(path)}-lock"  # with subdir=False
        changes.begin(change_of(path, "edit", is_tree=True), change_of(lock, "edit"))
    return stock(*args, **kwargs)


def _connect_sqlite(stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    """Connect to the file that the runner chooses, which is a copy if the database exists."""
    from urllib.parse import quote, unquote, urlsplit

    name, query = os.fsdecode(database), None
    if name.startswith("file:") and argument(args, kwargs, 6, "uri"):
        name, query = unquote(urlsplit(name).path), urlsplit(name).query
    in_memory = name in ("", ":memory:") or "mode=memory" in (query or "")
    if not in_memory and (change := change_of(name, "edit")):
        only_reads = "mode=ro" in (query or "") or "immutable=1" in (query or "")
        path = link.ask("database", change=change, only_reads=only_reads)
        if path != change.path:
            database = path if query is None else f"file:{quote(path)}?{query}"
    return stock(database, *args, **kwargs)
