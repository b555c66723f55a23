"""A report on the terminal. Every string goes in as `Text`, so that no name is ever read as markup."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgekit.report import tables
from edgekit.report.schema import FileReport, Report

_NAMES_SHOWN = 6
_BAR_WIDTH = 16
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub("�", text), style)


def render(report: Report) -> RenderableType:
    return Group(*_parts(report))


def _parts(report: Report) -> Iterator[RenderableType]:
    for failure in report.failures:
        yield plain(f"FAILED: {failure}", "bold red")
    if report.model:
        yield plain(report.model, "bold")
    yield _draw(tables.comparison(report))
    # Where accuracy is the subject, the details of timing are left to the page and the JSON.
    detailed = not any(file.accuracy for file in report.files)
    if detailed and (timing := tables.timing(report)).rows:
        yield _draw(timing)
    for line in tables.legend(report):
        yield plain(line, "dim")
    for file in report.files:
        if detailed and file.profile and file.profile.layers:
            yield _layer_times(file)
        for reason, modules in tables.float_layers(file).items():
            yield plain(f"{file.name} keeps in float{f' ({reason})' if reason else ''}: {_some(modules)}")
        for what, modules in tables.slow_operators(file).items():
            every = detailed and file.profile and file.profile.layers
            yield plain(f"{file.name}: {what}: {', '.join(modules) if every else _some(modules)}", "yellow")
    for note in tables.notes(report):
        yield plain(f"note: {note}", "yellow")


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _draw(table: tables.Table, text_columns: int = 1) -> Table:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    for index, heading in enumerate(table.headings):
        is_text = index < text_columns
        drawn.add_column(plain(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in table.rows:
        cells = [plain(cell) for cell in row]
        for heading, cell in zip(table.headings, cells, strict=True):
            if "\n" in cell.plain and "threads" not in heading:
                cell.stylize("dim", cell.plain.index("\n"))
        drawn.add_row(*cells)
    drawn.caption = " "
    return drawn


def _layer_times(file: FileReport) -> Table:
    layers = file.profile.layers if file.profile else []
    total, longest = sum(layer.ms for layer in layers) or 1, max(layer.ms for layer in layers) or 1
    rows = [
        [
            layer.module,
            ", ".join(layer.operators),
            tables.duration(layer.ms),
            f"{layer.ms / total:.1%} " + ("█" * round(_BAR_WIDTH * layer.ms / longest)).ljust(_BAR_WIDTH, "·"),
        ]
        for layer in layers
    ]
    rows.append(["sum", "", tables.duration(sum(layer.ms for layer in layers)), ""])
    return _draw(tables.Table([f"\n{file.name}", "operators", "time", "share"], rows), text_columns=2)
