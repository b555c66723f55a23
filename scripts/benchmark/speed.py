"""Latency: native code against the fastest runtime, and each runtime's int8 files against its float ones."""

from statistics import geometric_mean

import numpy as np
from models import CONTESTANTS, HEADLINE
from timing import interleaved_ms, open_file, peak_macs_per_second

import edgekit
from edgekit.capture import from_program
from edgekit.graph.cost import layer_macs

_TURNS = 11


def _macs(folder) -> int:
    import torch

    graph = from_program(torch.export.load(folder / "model.pt2"))
    return sum(layer_macs(graph, node) for node in graph.nodes)


def _measure(folder, names, threads) -> dict[str, float]:
    x = np.array(np.load(folder / "calib.npy", mmap_mode="r")[:1])
    return interleaved_ms({n: open_file(folder / CONTESTANTS[n], x, threads, "OpenVINO" in n) for n in names}, _TURNS)


def tables(setting) -> dict[str, list[list[str]]]:
    native = [["Model", "Native, ms", "Fastest other", "Its ms", "Speed-up", "Share of peak", "Speed-up, 2 threads"]]
    stock = [["Model", "Runtime", "Float, ms", "Its own int8, ms", "edgekit's int8, ms", "Over float", "Over its own"]]
    headline, peak = [], None
    for model in setting.models:
        folder = setting.folder(model)
        peak = peak or peak_macs_per_second(edgekit.load(folder / "int8/model.so").manifest.cpus[0])
        one = _measure(folder, CONTESTANTS, 1)
        rivals = sorted((name for name in one if name != "edgekit native"), key=one.get)
        two = _measure(folder, ["edgekit native", *rivals[:5]], 2)
        ours, ours_on_two = one["edgekit native"], two.pop("edgekit native")
        ratio, share = one[rivals[0]] / ours, _macs(folder) / peak * 1000 / ours
        headline += [ratio] * (model in HEADLINE)
        cells = [
            rivals[0],
            f"{one[rivals[0]]:.2f}",
            f"{ratio:.2f}×",
            f"{share:.0%}",
            f"{min(two.values()) / ours_on_two:.2f}×",
        ]
        native.append([model, f"{ours:.2f}", *cells])
        for runtime in ("ONNX Runtime", "LiteRT"):
            best_float = min(one[f"{runtime}, float"], one[f"{runtime}, edgekit's float"])
            theirs, mine = one[f"{runtime}, int8"], one[f"{runtime}, edgekit's int8"]
            times = (f"{ms:.2f}" for ms in (best_float, theirs, mine))
            stock.append([model, runtime, *times, f"{best_float / mine:.2f}×", f"{theirs / mine:.2f}×"])
    if len(headline) == len(HEADLINE):
        summary = ["", "", "", f"**{geometric_mean(headline):.2f}×**", f"of {peak / 1e9:.0f} GMAC/s", ""]
        native.insert(1 + len(HEADLINE), ["**Geometric mean of these five**", *summary])
    return {"native speed": native, "stock speed": stock}
