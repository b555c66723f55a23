"""Compiling test graphs, and running them on every CPU that this machine has or can emulate."""

import dataclasses
import shutil

import pytest

from edgekit.exporters.native import cpus
from edgekit.exporters.native.code import I16, I32, filled, vector
from edgekit.jobs.build import Build
from edgekit.quantize.recipe import Recipe
from edgekit.runtimes.targets import open_target
from support.graphs import local_cpu

_EMULATED = {
    "neon-dot": "cortex-a76",
    "neon": "cortex-a53",
    "portable-aarch64": "cortex-a53",
    "portable-armv7": "cortex-a7",
}


def compile_graph(graph, folder, **recipe):
    folder.mkdir(exist_ok=True)
    recipe = Recipe(**{"precision": "float32", "cpu": [local_cpu()]} | recipe)  # the graph is taken as it is
    return Build("test", graph, recipe, None, None).file("native", folder).path


def runs_here(cpu):
    same_architecture = [name for name, x in cpus.CPUS.items() if x.architecture == cpus.CPUS[local_cpu()].architecture]
    return cpu in same_architecture[same_architecture.index(local_cpu()) :]


def target_for(cpu):
    if runs_here(cpu):
        return open_target("local")
    if cpu not in _EMULATED or not shutil.which("qemu-aarch64"):
        pytest.skip(f"this machine can neither run nor emulate {cpu}")
    return open_target(f"qemu:{_EMULATED[cpu]}")


class _SpelledOutDot(cpus.Dot):
    """VPDPBUSD as Intel's manual defines it: four exact products to a lane. VPMADDWD does two of them."""

    def multiply(self, code, total, partial, data, weights):
        data, weights = code.recast(data, I16), code.recast(weights, I16)
        eight, total = filled(data.type, 8), total if partial is None else partial
        for shift in (eight, filled(data.type, 0)):
            widened = code.lshr(code.shl(data, shift), eight), code.ashr(code.shl(weights, shift), eight)
            halves = ([code.pick(x, range(start, start + 16)) for x in widened] for start in (0, 16))
            total = code.add(
                total, code.join([code.outside("llvm.x86.avx2.pmadd.wd", vector(I32, 8), *x) for x in halves])
            )
        return total


def spell_out_avx512(monkeypatch):
    """No emulator here has AVX-512. This keeps its width, registers and tiles, and spells out its four intrinsics."""
    real = cpus.CPUS["avx512-vnni"]

    def outside(code, name, result, *arguments):
        if "cvtps2dq.512" in name:
            return code.join(
                [
                    call(code, "llvm.x86.avx.cvt.ps2dq.256", vector(I32, 8), code.pick(arguments[0], range(n, n + 8)))
                    for n in (0, 8)
                ]
            )
        if ".avx512.pack" not in name:
            return call(code, name, result, *arguments)
        # The packs work within each 128 bits, so a 512-bit one is two 256-bit ones.
        half, kind = arguments[0].type.count // 2, vector(result.element, result.count // 2)
        halves = ([code.pick(x, range(start, start + half)) for x in arguments] for start in (0, half))
        return code.join([call(code, name.replace("avx512", "avx2").removesuffix(".512"), kind, *x) for x in halves])

    call = cpus.Code.outside
    monkeypatch.setattr(cpus.Code, "outside", outside)
    stand_in = dataclasses.replace(real, name="avx2", features=cpus.CPUS["avx2"].features, dot=_SpelledOutDot())
    monkeypatch.setitem(cpus.CPUS, "avx2", stand_in)
