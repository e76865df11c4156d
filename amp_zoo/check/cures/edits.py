"""Apply a cure's edits to a text, and show them as the code that they leave."""

import difflib
import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

from amp_zoo.diagnosis.finding import Edit


def lines_of(text: str) -> list[str]:
    """Split as Python's parser does. `splitlines` would split at a form feed too."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def applied(text: str, edits: Sequence[Edit]) -> str:
    """Return the text with the edits made, and its own line endings. ValueError if two overlap."""
    lines = lines_of(text)
    starts = [0, *itertools.accumulate(map(len, lines))]
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    parts, done = [], 0
    for edit in sorted(edits, key=lambda x: (x.start, x.end)):
        start, end = (starts[row - 1] + column for row, column in (edit.start, edit.end))
        if start < done:
            raise ValueError(f"two edits change line {edit.start[0]}")
        parts += [text[done:start], edit.text.replace("\n", newline)]
        done = end
    return "".join([*parts, text[done:]])


def shown(name: str, old: str, new: str) -> Iterator[str]:
    """Yield each change as a comment that says where it goes, and the new code."""
    before, after = old.split("\n"), new.split("\n")
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        place = f"{name}:{start + 1}" + f"-{end}" * (end > start + 1)
        if change == "delete":
            yield f"# Remove {place}: {before[start].strip()}"
        elif change != "equal":
            yield f"# {'Before' if change == 'insert' else 'In place of'} {place}:"
            yield textwrap.dedent("\n".join(after[new_start:new_end])).strip("\n")
