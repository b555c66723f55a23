"""What the operating system tells of the CPU and of this process. Whatever cannot be read is left out."""

from __future__ import annotations

import glob
import os
import platform
import struct
from typing import Any

_CPU = "/sys/devices/system/cpu"


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip("\0\n ")
    except OSError:
        return ""


def _numbers(pattern: str) -> list[int]:
    return [int(text) for text in map(_read, glob.glob(pattern)) if text.isdigit()]


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def describe() -> dict[str, Any]:
    cores = usable_cores()
    return {
        "machine": platform.machine(),
        "bits": 8 * struct.calcsize("P"),
        "system": platform.system(),
        "cpuinfo": _read("/proc/cpuinfo"),
        "board": _read("/proc/device-tree/model"),
        "cores": len(cores),
        "governor": _read(f"{_CPU}/cpu{cores[0]}/cpufreq/scaling_governor"),
        "celsius": sensors()["celsius"],
        # qemu-user passes itself off as its guest under /proc/self, but not here.
        "emulated": os.path.basename(os.path.realpath("/proc/thread-self/exe")).startswith("qemu-"),
    }


def sensors() -> dict[str, Any]:
    """The hottest zone, the clock's ceiling on the cores in use, and the signs of throttling."""
    millidegrees = _numbers("/sys/class/thermal/thermal_zone*/temp")
    ceilings = [khz for core in usable_cores() for khz in _numbers(f"{_CPU}/cpu{core}/cpufreq/scaling_max_freq")]
    # A Raspberry Pi's firmware throttles behind the kernel's back. The low four bits tell what it does now.
    firmware = _read("/sys/devices/platform/soc/soc:firmware/get_throttled")
    return {
        "celsius": max(millidegrees) / 1000 if millidegrees else None,
        "ceiling_khz": sum(ceilings),
        "throttle_events": sum(_numbers(f"{_CPU}/cpu*/thermal_throttle/core_throttle_count")),
        "firmware_throttles": bool(int(firmware or "0", 16) & 0xF),
    }


def memory_bytes(field: str) -> int | None:
    """VmRSS is what the process holds now, and VmHWM the most it has held."""
    for line in _read("/proc/self/status").splitlines():
        if line.startswith(field + ":"):
            return 1024 * int(line.split()[1])
    return None
