"""A CSV file of image paths and labels."""

import csv
import io
import unicodedata
from pathlib import Path

from edgekit.data.dataset import IndexedData
from edgekit.data.images import image_data, is_image
from edgekit.data.labels import Classes, label_by_name, read_text
from edgekit.data.preprocessing import Preprocessing
from edgekit.errors import InputError

LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "y")
_ROW_NUMBER_HEADINGS = ("", "id", "index")

Row = tuple[int, list[str]]
"""A line number and its cells."""


def open_table(table: Path, preprocessing: Preprocessing | None, classes: Classes) -> IndexedData:
    """Paths are relative to the table. Rows above the first path are a title and the headings."""
    rows = _read_rows(table)
    first = next((i for i, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
    if first is None:
        raise InputError(f"{table} names no image file")
    headings, rows = rows[first - 1][1] if first else [], rows[first:]
    path_column = next(i for i, cell in enumerate(rows[0][1]) if is_image(cell))
    names = _column(table, rows, path_column, "path")
    paths = [_find(table, line, name) for (line, _), name in zip(rows, names, strict=True)]
    label_column = _label_column(table, rows, headings, path_column)
    if label_column is None:
        return image_data(table, paths, None, preprocessing)
    labels = label_by_name(_column(table, rows, label_column, "label"), classes, str(table))
    return image_data(table, paths, labels, preprocessing)


def _find(table: Path, line: int, name: str) -> Path:
    name = name.replace("\\", "/")
    # Files copied from macOS often spell an accent as two characters where the table has one.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if (table.parent / spelling).is_file():
            return table.parent / spelling
    raise InputError(f"{table}, line {line}: there is no file {table.parent / name}")


def _read_rows(table: Path) -> list[Row]:
    text = read_text(table)
    if "\0" in text:
        raise InputError(f"{table} is not UTF-8 text: save it as UTF-8")
    # The separator is on every line; other punctuation is only in some names.
    lines = text.splitlines()
    delimiter = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _label_column(table: Path, rows: list[Row], headings: list[str], path_column: int) -> int | None:
    filled = {i for _, cells in rows for i, cell in enumerate(cells) if cell} - {path_column}
    named = [i for i, heading in enumerate(headings) if heading.lower() in LABEL_HEADINGS]
    if named and max(filled, default=0) < len(headings):
        return named[0]
    filled -= {i for i, heading in enumerate(headings) if heading.lower() in _ROW_NUMBER_HEADINGS and i < path_column}
    if len(filled) > 1:
        raise InputError(
            f"{table} has several columns besides the paths: head one `label`, and quote labels that hold a separator"
        )
    return min(filled, default=None)


def _column(table: Path, rows: list[Row], column: int, meaning: str) -> list[str]:
    for line, cells in rows:
        if column >= len(cells) or not cells[column]:
            raise InputError(f"{table}, line {line}: the {meaning} is missing")
    return [cells[column] for _, cells in rows]
