"""Read one of DeepLabCut's `CollectedData_<scorer>.csv` files.

The header has the rows `scorer`, `individuals` (in multi-animal projects), `bodyparts` and
`coords`. Each further row is an image: its path, in one cell or in three, and its points.
"""

import csv
import io
import itertools
import math
from pathlib import Path

from amp_zoo.errors import UserError

Points = dict[str, tuple[float, float]]  # x and y, by body part
Animals = dict[str, Points]  # by individual; a single-animal project's is ""
Row = tuple[int, list[str]]  # a line's number and cells

_NOT_LABELLED = ("", "nan", "na", "n/a", "#n/a", "none", "null")


def read_table(path: Path) -> tuple[list[str], dict[str, Animals]]:
    """Return the body parts in the file's order, and the labelled points by image path."""
    rows, delimiter = _read_rows(path)
    header_rows = next((n for n, (_, x) in enumerate(rows[:4], 1) if x[0].lower() == "coords"), 0)
    if header_rows < 3:
        raise UserError(f"{path} is no DeepLabCut table: it has no rows bodyparts and coords.")
    columns = _point_columns([cells for _, cells in rows[:header_rows]], path)
    first, width = min(map(min, columns.values())), max(len(x) for _, x in rows[:header_rows])

    images: dict[str, Animals] = {}
    folders = [""] * (first - 1)
    for line, cells in rows[header_rows:]:
        place = f"{path}, line {line}"
        if len(cells) > width:
            raise UserError(f"{place} has {len(cells)} cells, and the header {width}.")
        cells = cells + [""] * (width - len(cells))
        if not cells[first - 1]:
            raise UserError(f"{place} names no image.")
        # A spreadsheet may merge the cells of a folder, and then saves only the first.
        folders = [cell or above for cell, above in zip(cells, folders, strict=False)]
        name = "/".join([*filter(None, folders), cells[first - 1]]).replace("\\", "/")
        animals: Animals = {}
        for (individual, part), pair in columns.items():
            x, y = (_coordinate(cells[column], delimiter, place) for column in pair)
            if not math.isnan(x + y):
                animals.setdefault(individual, {})[part] = x, y
        if animals or name not in images:
            images[name] = animals  # of two rows for one image, the later is the correction
    return list(dict.fromkeys(part for _, part in columns)), images


def _read_rows(path: Path) -> tuple[list[Row], str]:
    """Return the rows from `scorer` on, without empty rows and last cells, and the delimiter."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, _trimmed(cells)) for cells in reader]
            rows = [row for row in rows if row[1]]
            if rows := list(itertools.dropwhile(lambda x: x[1][0].lower() != "scorer", rows)):
                return rows, delimiter
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"Cannot read {path}. Save it as CSV UTF-8.") from error
    raise UserError(f"{path} is no DeepLabCut table: no row begins with scorer.")


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _point_columns(header: list[list[str]], path: Path) -> dict[tuple[str, str], tuple[int, int]]:
    """Return the columns of x and y, by individual and body part."""
    found: dict[tuple[str, str], dict[str, int]] = {}
    individuals = header[1] if len(header) == 4 else []
    individual = part = ""
    cells = itertools.zip_longest(individuals, *header[-2:], fillvalue="")
    for column, (its_individual, its_part, axis) in enumerate(cells):
        if (axis := axis.lower()) in ("x", "y"):  # and not the likelihood of refined labels
            individual, part = its_individual or individual, its_part or part  # merged cells
            if found.setdefault((individual, part), {}).setdefault(axis, column) != column:
                raise UserError(f"{path} has two columns for {axis} of {part}.")
    if not found or any(not part for _, part in found):
        raise UserError(f"{path}: its header needs a body part above each x and y.")
    for key, axes in found.items():
        if len(axes) < 2:
            raise UserError(f"{path}: {' '.join(key).strip()} needs a column x and a column y.")
    return {key: (axes["x"], axes["y"]) for key, axes in found.items()}


def _coordinate(cell: str, delimiter: str, place: str) -> float:
    """Return a cell's number, or NaN for a point that is not labelled."""
    if cell.lower() in _NOT_LABELLED:
        return math.nan
    try:
        # Spreadsheets that write decimal commas do not separate cells by commas.
        return float(cell if delimiter == "," else cell.replace(",", "."))
    except ValueError:
        raise UserError(f"{place}: {cell} is not a number of pixels.") from None
