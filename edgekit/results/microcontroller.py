"""What TFLite Micro and Arm's Vela compiler make of a TFLite file."""

from pydantic import BaseModel

from edgekit.results.profile import SlowOperator


class MicroCheck(BaseModel):
    """The file was loaded on this machine, with the portable kernels. `FileReport.arena_bytes` is the whole arena."""

    runtime: str
    activation_bytes: int
    """The part of the arena that holds tensors and the kernels' scratch space. The rest describes them."""
    samples: int = 0
    """How many were run, there and in LiteRT."""
    snr_db: float | None = None
    """Of the output that differs most from LiteRT's."""
    is_wrong: bool = False
    """An output differs by more than rounding explains."""


class NpuCheck(BaseModel):
    """The file was compiled for an Ethos-U. Nothing ran."""

    compiler: str
    npu: str
    operators: int
    """All that the file has."""
    cpu_operators: list[SlowOperator]
    """Those of them that stay on the CPU, with Vela's reasons."""
    mac_share: float | None = None
    """The share of the multiply-accumulates that are on the NPU."""
    sram_bytes: int
    """For the tensors, when Vela compiles for the least memory."""
    flash_bytes: int
    """The size of the compiled file."""
