"""Measures edgekit beside its peers, and writes the tables of docs/benchmarks.md and the README.

Start it with `run`.
"""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

import accuracy
import commands
import costs
import headline
import speed
from models import ENTRIES, make_files

SECTIONS = {
    "speed": speed.tables,
    "accuracy": accuracy.tables,
    "robustness": accuracy.robustness,
    "native": costs.native,
    "export": costs.export,
    "optimize": commands.optimize,
    "commands": commands.tables,
}
PAGE, README = (Path(__file__).parents[2] / name for name in ("docs/benchmarks.md", "README.md"))


@dataclass
class Setting:
    photos: Path
    work: Path
    peers_python: Path
    models: list[str]

    def folder(self, model: str) -> Path:
        folder = self.work / re.sub(r"\W+", "-", model.lower())
        make_files(ENTRIES[model], folder, self.photos, self.peers_python)
        return folder


def markdown(rows: list[list[str]]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---", *["--:"] * (len(head) - 1)], *body))


def write_table(page: Path, name: str, rows: list[list[str]]) -> None:
    before, start, rest = page.read_text().partition(f"<!-- {name} -->\n")
    page.write_text(before + start + markdown(rows) + rest[rest.index("<!-- end -->") :])


def read_table(name: str) -> list[dict[str, str]]:
    text = PAGE.read_text().partition(f"<!-- {name} -->\n")[2].partition("<!-- end -->")[0]
    head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return [dict(zip(head, row, strict=True)) for row in body]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with calib/ and val/")
    parser.add_argument("work", type=Path, help="model files are kept here, and reused")
    parser.add_argument("--peers-python", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=ENTRIES, default=[*ENTRIES], metavar="MODEL")
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=[*SECTIONS])
    parser.add_argument("--write", action="store_true", help="replace the tables in the docs")
    options = parser.parse_args()
    setting = Setting(options.photos, options.work, options.peers_python, options.models)
    for model in setting.models:
        setting.folder(model)
    for section in options.sections:
        for name, rows in SECTIONS[section](setting).items():
            print(markdown(rows), flush=True)
            if options.write:
                write_table(PAGE, name, rows)
    if options.write:
        write_table(README, "headline", headline.table(read_table("native speed"), read_table("accuracy")))


if __name__ == "__main__":
    main()
