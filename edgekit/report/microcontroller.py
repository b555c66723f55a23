"""The arena and the share on an NPU, as text for the terminal and the page alike."""

from edgekit.report.tables import Column, TextTable, column, file_table, grouped, whole_share
from edgekit.results.microcontroller import MicroCheck, NpuCheck
from edgekit.results.report import FileReport, Report
from edgekit.units import format_size

_PORT_CONVERSIONS = {"QUANTIZE": "--input int8", "DEQUANTIZE": "--output int8"}


def _against_litert(check: MicroCheck) -> str:
    if check.snr_db is None:
        return ""
    return "equal" if check.snr_db >= 200 else f"{check.snr_db:.1f} dB"


def _npu_operators(check: NpuCheck) -> str:
    return f"{check.operators - len(check.cpu_operators)} of {check.operators}"


_COLUMNS: dict[str, Column] = {
    "arena": column("arena_bytes", format_size),
    "Micro to\nLiteRT": column("micro", _against_litert),
    "NPU\noperators": column("npu", _npu_operators),
    "NPU\nMACs": column("npu.mac_share", whole_share),
    "NPU\nSRAM": column("npu.sram_bytes", format_size),
    "NPU\nflash": column("npu.flash_bytes", format_size),
}


def table(report: Report) -> TextTable:
    return file_table([file for file in report.files if file.arena_bytes or file.npu], _COLUMNS)


def legend(report: Report) -> list[str]:
    lines = []
    for file in report.files:
        if file.micro:
            lines.append(
                f"The arena of {file.name} is that of {file.micro.runtime} on this machine, with "
                f"{format_size(file.micro.activation_bytes)} for tensors. A 32-bit device needs a little less, and "
                "CMSIS-NN's kernels add scratch space."
            )
        if file.npu:
            lines.append(f"The NPU's figures are from {file.npu.compiler} for an {file.npu.npu}, with the least SRAM.")
    return [*dict.fromkeys(lines)]


def cpu_operators(file: FileReport) -> dict[str, list[str]]:
    """Return the modules that Vela leaves on the CPU, by operator and reason."""
    pairs = []
    for each in file.npu.cpu_operators if file.npu else ():
        option = _PORT_CONVERSIONS.get(each.operator)
        advice = f"; {option} removes it from a float port" if option else ""
        pairs.append((f"{each.operator} stays on the CPU beside an Ethos-U ({each.reason}{advice})", each.module))
    return grouped(pairs)
