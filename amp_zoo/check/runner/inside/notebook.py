"""Run the code cells of a Jupyter notebook in order, in one namespace."""

import ast
import json
import linecache
import re
import types
from pathlib import Path
from typing import Any

from amp_zoo.check.runner.inside import drafted
from amp_zoo.errors import UserError

# These change only what Jupyter shows, or install what the check's environment must have already.
_HARMLESS = re.compile(
    r"%(matplotlib|config|(re)?load_ext|autoreload|aimport|tensorboard|pip|conda|xmode|pdb"
    r"|precision|whos?|pwd|ls|watermark)\b"
    r"|%%(time|capture)\b"
    r"|!\s*((python3? -m |uv )?pip3?|conda|mamba|apt(-get)?|nvidia-smi|nvcc|ls|pwd|df|du|free)\b"
    r"|\?{1,2}[\w.]+$|[\w.]+\?{1,2}$"
)
_NOT_CODE = re.compile(r"%%(markdown|html|latex|svg|javascript|js)\b")
_TIMED = re.compile(r"%time\s+(.*)")
_SETS_VARIABLE = re.compile(r"%(?:set_)?env\s+(\w+)\s*[= ]\s*([^$]*)$")
_CHANGES_FOLDER = re.compile(r"%cd\s+([^-$'\"{~][^${]*)$")
_ADVICE = "In Jupyter, put the training inside `with amp_zoo.watch():` instead."


def run(path: Path, namespace: dict[str, Any]) -> None:
    namespace["display"] = lambda *values, **options: print(*values, sep="\n")
    for code in compiled_cells(path):
        exec(code, namespace)


def compiled_cells(path: Path) -> list[types.CodeType]:
    """Compile each code cell under a name like `train.ipynb[2]`, which counts code cells from 1.

    Raises:
        UserError: It is no notebook, or a cell needs Jupyter.
    """
    try:
        notebook = json.loads(Path(drafted.path_for(path)).read_bytes())
        sources = ["".join(x["source"]) for x in notebook["cells"] if x["cell_type"] == "code"]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path.name} is no notebook of format 4: {error!r}. {_ADVICE}") from None
    if str(language).lower() != "python":
        raise UserError(f"{path.name} is written in {language}, and only Python can be checked.")
    if not any(x.strip() for x in sources):
        raise UserError(f"{path.name} has no code to run.")
    return [_compiled(x, f"{path}[{number}]") for number, x in enumerate(sources, 1)]


def _compiled(source: str, name: str) -> types.CodeType:
    lines = [] if _NOT_CODE.match(source.lstrip()) else re.split(r"\r\n|\r|\n", source)
    # With no time of modification, linecache never looks for the file.
    linecache.cache[name] = len(source), None, [f"{x}\n" for x in lines], name
    while True:
        # Only the parser can tell a magic from a line that continues a string or a formula.
        try:
            ast.parse(text := "\n".join(lines), name)
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if (python := _as_python(lines[index])) is None:
                raise _refusal(error, name, lines[index]) from None
            lines[index] = python
            continue
        try:
            return compile(text, name, "exec", dont_inherit=True)
        except SyntaxError as error:  # like `await` outside a function
            raise _refusal(error, name, lines[(error.lineno or 1) - 1]) from None


def _as_python(line: str) -> str | None:
    """Return one line of Python that stands for one of IPython's own, or None if there is none."""
    indent, text = line[: len(line) - len(line.lstrip())], line.strip()
    if _HARMLESS.match(text) and not re.search(r"&&|;", text):
        return f"{indent}pass"
    if match := _TIMED.match(text):
        return indent + match[1]
    if match := _SETS_VARIABLE.match(text):
        return f"{indent}__import__('os').environ[{match[1]!r}] = {match[2]!r}"
    if match := _CHANGES_FOLDER.match(text):
        return f"{indent}__import__('os').chdir({match[1]!r})"
    return None


def _refusal(error: SyntaxError, name: str, line: str) -> UserError:
    place = f"{Path(name).name}:{error.lineno}"
    return UserError(f"{place} is not plain Python ({error.msg}): `{line.strip()}`. {_ADVICE}")
