"""What common programs do to the paths in their arguments."""

import dataclasses
import itertools
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from amp_zoo.check.runner.files.versions import walk
from amp_zoo.check.runner.inside.changes import How

# An unknown program may only read what it is given, so no more than this is copied for it.
MOST_BYTES, MOST_FILES = 2**28, 2000

_READERS = {
    *("cat", "head", "tail", "less", "wc", "grep", "egrep", "rg", "cut", "tr", "diff", "cmp", "jq"),
    *("ls", "tree", "du", "df", "stat", "file", "test", "[", "[[", "readlink", "realpath", "which"),
    *("md5sum", "sha1sum", "sha256sum", "shasum", "md5", "zcat", "ffprobe", "basename", "dirname"),
    *("echo", "printf", "sleep", "date", "uname", "nvidia-smi", "tensorboard", "ldconfig", "ldd"),
    *("fi", "done", "esac", "}", "set", "true", "false", "exit", "wait", "kill", "popd"),
}
_WRITE_ONLY_THEIR_OUTPUT = re.compile(
    r"sort|shuf|curl|wget|nvcc|ptxas|(.*-)?(g?cc|[gc]\+\+|clang.*)"
)
_OUTPUT_OPTIONS = ("-o", "-O", "--out", "--output", "--output-document")
_SUFFIXES = {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz", "zstd": ".zst", "pigz": ".gz"}
_SUFFIXES |= {"gunzip": ".gz", "bunzip2": ".bz2", "unxz": ".xz", "unzstd": ".zst"}
_SYSTEM = re.compile(r"/(usr/(?!src)|bin|sbin|lib|etc|dev|proc|sys)|.*/(site|dist)-packages/")


class Target(NamedTuple):
    """A path that a command may change. `moves_to` is its new name, if it gets one."""

    path: Path
    how: How
    is_tree: bool = True
    moves_to: Path | None = None


@dataclasses.dataclass
class Command:
    """A program with its arguments.

    Attributes:
        is_hooked: Whether it gets the environment through which Python finds our hooks.
        notes: Gets a sentence for each thing that cannot be protected.
    """

    words: list[str]
    folder: Path
    is_hooked: bool
    notes: list[str]

    @property
    def name(self) -> str:
        return Path(self.words[0]).name

    @property
    def operands(self) -> list[str]:
        return [x for x in self.words[1:] if x and not x.startswith("-") and _can_be_a_path(x)]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / x for x in self.operands]

    def has(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, x) for x in self.words[1:])

    def values(self, *options: str) -> list[Path]:
        """Return the paths that are given like `-o PATH` or `--output=PATH`."""
        values = [x for option, x in itertools.pairwise(self.words) if option in options]
        values += [x.partition("=")[2] for x in self.words if x.partition("=")[0] in options]
        return [self.folder / x for x in values if x and _can_be_a_path(x)]


def targets_of(command: Command) -> list[Target]:
    if command.name in _READERS:
        return []
    if _is_python(command):
        if command.is_hooked and not re.match(r"-[A-Za-z]*[IES]", "".join(command.words[1:2])):
            return []
        command.notes.append(
            f"`{' '.join(command.words[:2])}` ignores PYTHONPATH, so only the files that its "
            "arguments name were protected."
        )
    if _WRITE_ONLY_THEIR_OUTPUT.fullmatch(command.name):
        return [Target(x, "edit", False) for x in command.values(*_OUTPUT_OPTIONS)]
    return _PROGRAMS.get(command.name, _unknown)(command)


def _is_python(command: Command) -> bool:
    if re.fullmatch(r"(python|pypy)[\d.]*", command.name):
        return True
    name = command.words[0]
    program = shutil.which(command.folder / name if "/" in name else name)
    if program is None or not os.access(program, os.R_OK):
        return False
    with Path(program).open("rb") as file:
        return bool(re.match(rb"#!.*python", file.read(200)))


def _can_be_a_path(word: str) -> bool:
    return "\n" not in word and all(len(os.fsencode(x)) < 256 for x in word.split("/"))


def _remove(command: Command) -> list[Target]:
    # `rm -r link/` empties the folder that the link points to.
    followed = [(command.folder / x).resolve() for x in command.operands if x.endswith("/")]
    return [Target(x, "remove") for x in command.paths + followed]


def _edit(command: Command) -> list[Target]:
    return [Target(x, "edit", command.has(r"-\w*R\w*|--recursive")) for x in command.paths]


def _make_folders(command: Command) -> list[Target]:
    paths = [y for x in command.paths for y in (*reversed(x.parents), x)]
    return [Target(x, "create", False) for x in paths if not os.path.lexists(x)]


def _copy(command: Command) -> list[Target]:
    """Answer for cp, mv, ln and rsync, whose last path is the target or the folder for it."""
    folders = [] if command.name == "rsync" else command.values("-t", "--target-directory")
    sources = [x for x in command.operands if command.folder / x not in folders]
    if not sources:
        return []
    is_alone = len(sources) == 1 and not folders  # as in `ln -s /data`
    target = folders[0] if folders else command.folder / ("." if is_alone else sources.pop())
    # Only cp writes into a file that is there. The others put a new one in its place.
    how: How = "edit" if command.name in ("cp", "scp") else "remove"
    is_into = target.is_dir() and not command.has("-[a-z]*T[a-z]*")
    is_into &= not (command.name == "ln" and command.has("-[a-z]*[nh][a-z]*"))
    targets = []
    for source in sources:
        is_content = source.endswith("/.") or (command.name == "rsync" and source.endswith("/"))
        name = "" if is_content else Path(source).name
        place = target / name if is_into else target
        if (
            is_content
            and is_into
            and (command.folder / source).is_dir()
            and not command.has("--del.*")
        ):
            targets += [Target(target / x.name, how) for x in (command.folder / source).iterdir()]
        else:
            targets.append(Target(place, how))
        if command.name == "mv" or command.has("--remove-source-files"):
            targets.append(Target(command.folder / source, "remove", moves_to=place))
    return targets


def _edit_in_place(command: Command) -> list[Target]:
    """Answer for sed and awk, which only read unless they get -i."""
    if not command.has(r"-[a-zA-Z]*i.*|--in-place.*"):
        return []
    suffixes = ["", *re.findall(r"(?:-i|--in-place=) ?(\.\w+)", " ".join(command.words))]
    return [
        Target(Path(f"{x}{suffix}"), "edit", False) for x in command.paths for suffix in suffixes
    ]


def _find(command: Command) -> list[Target]:
    names = itertools.takewhile(lambda x: not x.startswith(("-", "(", "!")), command.words[1:])
    roots = [command.folder / x for x in names] or [command.folder]
    if command.has("-delete"):
        return [Target(x, "remove") for x in roots]
    start = next((i for i, x in enumerate(command.words) if x.startswith("-exec")), None)
    if start is None or start + 1 == len(command.words):
        return []
    words = [y for x in command.words[start + 1 :] for y in (roots if x == "{}" else [x])]
    words = [x for x in words if x not in (";", "+")]
    targets = targets_of(dataclasses.replace(command, words=list(map(str, words))))
    # The program gets what is found below the roots, under names that only find knows.
    return [x._replace(is_tree=True) for x in targets]


def _compress(command: Command) -> list[Target]:
    if command.has(r"-\w*[ctl]\w*|--stdout"):
        return []
    suffix = _SUFFIXES[command.name]
    names = [y for x in command.paths for y in (x, f"{x}{suffix}", str(x).removesuffix(suffix))]
    return [Target(Path(x), "remove") for x in names]


def _tar(command: Command) -> list[Target]:
    first = "".join(command.words[1:2])
    options = [x for x in command.words[1:] if re.fullmatch(r"-[a-zA-Z]+", x) or x == first]
    letters = "".join(x for x in options if not x.startswith("--"))
    archives = command.values("--file", *(x for x in options if "f" in x and x[:2] != "--"))
    if "x" in letters or command.has("--extract"):
        folder = [command.folder, *command.values("-C", "--directory")][-1]
        is_whole = not command.has("--strip.*|--transform.*")
        return _unpacked(archives[0] if archives and is_whole else None, folder)
    if "t" in letters or command.has("--list"):
        return []
    removed = _remove(command) if command.has("--remove-files") else []
    return [Target(x, "edit", False) for x in archives] + removed


def _unzip(command: Command) -> list[Target]:
    if not command.paths or command.has(r"-\w*[ltp]\w*"):
        return []
    return _unpacked(command.paths[0], [command.folder, *command.values("-d")][-1])


def _unpacked(archive: Path | None, folder: Path) -> list[Target]:
    """Return the top level of what an archive holds, or the whole folder if that is unknown."""
    if archive is None or not archive.is_file() or not folder.is_dir():
        return [Target(folder, "remove")]
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                names = zipped.namelist()
        else:
            with tarfile.open(archive) as packed:
                names = packed.getnames()
    except (tarfile.TarError, zipfile.BadZipFile, EOFError):
        return [Target(folder, "remove")]
    tops = {y for x in names for y in Path(x.lstrip("/")).parts[:1]}
    return [Target(folder / x, "remove") for x in tops]


def _git(command: Command) -> list[Target]:
    if command.has("clean|rm|mv|checkout|restore|reset|stash"):
        folder = [command.folder, *command.values("-C")][-1]
        return [Target(x, "remove") for x in folder.glob("*") if x.name != ".git"]
    return []


def _ffmpeg(command: Command) -> list[Target]:
    return [Target(x, "edit", False) for x in command.paths if x not in command.values("-i")]


def _unknown(command: Command) -> list[Target]:
    """Copy all that the arguments name, as far as that is little."""
    outputs = command.values(*_OUTPUT_OPTIONS)
    targets = [Target(x, "edit", False) for x in outputs if x.is_file()]
    values = command.values(*(x.partition("=")[0] for x in command.words if "=" in x))
    for path in dict.fromkeys(command.paths + values):
        # A file that another process writes meanwhile would be taken for the program's.
        is_too_wide = command.folder.resolve().is_relative_to(os.path.realpath(path))
        if is_too_wide or _SYSTEM.match(str(path)) or (path in outputs and path.is_file()):
            continue
        if _is_small(Path(os.path.realpath(path))):
            targets.append(Target(path, "edit"))
        else:
            command.notes.append(
                f"`{command.name}` was given {path}, which is too large to set aside. "
                "If it changed anything there, that stays."
            )
    return targets


def _is_small(path: Path) -> bool:
    paths = [path, *itertools.islice(walk(path), MOST_FILES)]
    sizes = [x.lstat().st_size for x in paths if os.path.lexists(x)]
    return len(paths) <= MOST_FILES and sum(sizes) <= MOST_BYTES


_PROGRAMS: dict[str, Callable[[Command], list[Target]]] = {
    **dict.fromkeys(("rm", "rmdir", "unlink"), _remove),
    **dict.fromkeys(("touch", "tee", "truncate", "shred", "chmod", "chown", "chgrp"), _edit),
    **dict.fromkeys(("cp", "scp", "mv", "ln", "rsync"), _copy),
    **dict.fromkeys(("sed", "awk"), _edit_in_place),
    **dict.fromkeys(_SUFFIXES, _compress),
    "mkdir": _make_folders,
    "find": _find,
    "tar": _tar,
    "zip": lambda command: [Target(x, "edit", False) for x in command.paths[:1]],
    "unzip": _unzip,
    "dd": lambda command: [Target(x, "edit", False) for x in command.values("of")],
    "git": _git,
    "ffmpeg": _ffmpeg,
}
