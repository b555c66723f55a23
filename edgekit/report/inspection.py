"""What `inspect` returns."""

from typing import Literal

from pydantic import BaseModel, Field
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgekit.manifest import Port
from edgekit.report.result import Result
from edgekit.report.tables import size


class Layer(BaseModel):
    module: str
    operators: list[str]
    weights: int = 0
    macs: int = 0


class Inspection(Result):
    """Counts are for one sample. Those that a file does not tell are None."""

    version: Literal[1] = 1
    model: str
    format: str
    precision: str
    size_bytes: int
    min_runtime: str = ""
    inputs: list[Port]
    outputs: list[Port]
    parameters: int | None = None
    macs: int | None = None
    multiplications: int | None = None
    additions: int | None = None
    layers: list[Layer] = Field(default_factory=list)

    def __rich__(self) -> RenderableType:
        table = Table("module", "operators", box=box.SIMPLE_HEAD)
        counted = [name for name in ("weights", "macs") if any(getattr(layer, name) for layer in self.layers)]
        for name in counted:
            table.add_column(name.replace("macs", "MACs"), justify="right")
        for layer in self.layers:
            counts = (f"{getattr(layer, name) or '':{',' if getattr(layer, name) else ''}}" for name in counted)
            table.add_row(Text(layer.module or "(model)"), " ".join(layer.operators), *counts)
        lines = [f"{self.model}: {self.format}, {self.precision}, {size(self.size_bytes)}"]
        lines += [f"needs {self.min_runtime} or later"] if self.min_runtime else []
        for side, ports in (("input", self.inputs), ("output", self.outputs)):
            lines += [f"{side} {port.name}: {port.dtype} {_shape(port)}" for port in ports]
        for name in ("parameters", "macs", "multiplications", "additions"):
            if (count := getattr(self, name)) is not None:
                lines.append(f"{name.replace('macs', 'MACs')}: {count:,}")
        return Group(table, *map(Text, lines + [f"note: {note}" for note in self.notes]))


def _shape(port: Port) -> str:
    lengths = (str(n) if n >= 0 else "batch" if n == -1 else f"{-n} batch" for n in port.shape)
    return " × ".join(lengths) + (" (held channels last)" if port.channels_last else "")
