"""Writing a report to a folder."""

import os
from pathlib import Path

from edgekit.files import staged
from edgekit.report.page import render_page
from edgekit.report.schema import Report


def write_report(report: Report, folder: str | os.PathLike[str]) -> None:
    """Write `report.json` and `report.html`: both or neither."""
    with staged(Path(folder)) as scratch:
        (scratch / "report.json").write_text(report.model_dump_json(indent=2), encoding="utf-8")
        (scratch / "report.html").write_text(render_page(report), encoding="utf-8")
