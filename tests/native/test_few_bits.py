"""Weights that take few values are stored in few bits, give the same results, and are never expanded whole."""

import ctypes

import numpy as np
import pytest

import edgekit
from edgekit.exporters.native.isa import ISAS, PACKED_BITS
from edgekit.exporters.native.isa.caches import L2_WEIGHT_BYTES
from edgekit.exporters.native.lowering.passes import prepare_graph
from edgekit.exporters.native.lowering.schedule import schedule_steps
from edgekit.exporters.native.lowering.selection import select_kernels
from edgekit.graph import Graph, QParams, sizes
from edgekit.manifest import OpenSize
from edgekit.quantize.lowering.sparsity import store_weights_densely
from edgekit.runtimes.load import read_manifest
from support.few_bit_graphs import FewBitGraph, Levels, every_few_bit_kernel
from support.graphs import local_cpu, noise
from support.integer_graphs import assert_exact
from support.native import compile_graph, needs_bochs, run_between_guard_pages, run_on, target_for, tiny_cache


def kernels_of(graph, library, cpu):
    return select_kernels(prepare_graph(graph), read_manifest(library), ISAS[cpu])


def arena_bytes(library):
    return ctypes.CDLL(str(library)).model_arena_size(1)


def assert_packs_every_layer_and_width(kernels, layers):
    packed = [kernel for kernel in kernels if getattr(kernel, "codebook", None)]
    assert len(packed) == layers
    forms = {(kernel.codebook.bits, kernel.workspace is None) for kernel in packed}
    assert forms == {(bits, in_registers) for bits in PACKED_BITS for in_registers in (False, True)}


def one_layer(inputs, outputs, side, kind):
    g = FewBitGraph(0)
    return g.finish({"y": g.conv(g.input(inputs, side, side), outputs, kind=kind)})


@pytest.mark.parametrize("cpu", ISAS)
def test_few_bit_kernels_equal_the_reference_and_keep_to_their_buffers(cpu, tmp_path):
    graph, inputs, expected = every_few_bit_kernel(PACKED_BITS) if cpu == local_cpu() else every_few_bit_kernel()
    if needs_bochs(cpu):
        assert_exact(run_on(cpu, graph, inputs, tmp_path)[0], expected)
        return
    target_for(cpu)  # skips a CPU that nothing here can run
    library = compile_graph(graph, tmp_path, cpu=[cpu])
    for outputs in run_between_guard_pages(cpu, library, inputs, expected.values()):
        assert_exact(outputs, expected)
    if cpu == local_cpu():
        assert_exact(edgekit.load(library, threads=3).run(inputs), expected)
        assert_packs_every_layer_and_width(kernels_of(graph, library, cpu), len(expected))


@pytest.mark.parametrize(
    ("side", "kind"),
    [(1, Levels(1, has_zero=False)), (5, Levels(3)), (1, Levels(4, largest=16, density=0.3))],
)
def test_the_file_shrinks_and_the_arena_holds_no_layer(side, kind, tmp_path):
    graph, inputs, expected = one_layer(4096, 120, side, kind)
    packed, dense = compile_graph(graph, tmp_path / "a"), compile_graph(store_weights_densely(graph), tmp_path / "b")
    assert_exact(edgekit.load(packed).run(inputs), expected)
    stored_weights = 4096 * 120 * kind.density
    assert dense.stat().st_size - packed.stat().st_size > 0.95 * stored_weights * (8 - kind.bits) / 8
    assert arena_bytes(packed) - arena_bytes(dense) <= min(L2_WEIGHT_BYTES, stored_weights / 4)


def test_weights_of_more_values_stay_as_they_are(tmp_path):
    graph = one_layer(128, 64, 2, Levels(max(PACKED_BITS) + 1, largest=64))[0]
    packed, dense = compile_graph(graph, tmp_path / "a"), compile_graph(store_weights_densely(graph), tmp_path / "b")
    assert packed.read_bytes() == dense.read_bytes()


@pytest.mark.parametrize("cpus", [["avx-vnni", "avx2", "portable-x86-64"], ["neon-dot", "neon"]])
def test_cpus_share_one_copy(cpus, tmp_path):
    graph = one_layer(512, 512, 7, Levels(4))[0]
    one, several = (compile_graph(graph, tmp_path / str(len(each)), cpu=each) for each in (cpus[:1], cpus))
    assert several.stat().st_size - one.stat().st_size < 512 * 512 / 2 / 2


def test_row_tiles_on_threads_each_decode_their_own_panels(tmp_path):
    g = FewBitGraph(0)
    x = g.conv(g.conv(g.input(3, 12, 16), 24), 24, (3, 3), Levels(4), pads=(1,) * 4)
    graph, inputs, expected = g.finish({"y": g.conv(x, 20, (3, 3), Levels(5), stride=(2, 1))})
    with tiny_cache():
        library = compile_graph(graph, tmp_path)
        steps = schedule_steps(kernels_of(graph, library, local_cpu()))
    assert any(getattr(kernel, "codebook", None) for step in steps for kernel in step.kernels[:-1])
    assert_exact(edgekit.load(library, threads=3).run(inputs), expected)


def test_linear_layers_of_open_length_give_the_bits_of_unpacked_ones(tmp_path):
    graph, random = Graph(), FewBitGraph(0)
    x = graph.input("x", (1, sizes.size_of(OpenSize(name="tokens", low=1, high=40, typical=16)), 128))
    for op, kind in (("dynamic_linear", Levels(4)), ("dynamic_linear", Levels(3, density=0.3)), ("linear", Levels(2))):
        scale = np.abs(noise(70, 1))
        weight = graph.constant(random.weights((70, 128, 1, 1), kind)[..., 0, 0] * scale, QParams.symmetric(scale, 127))
        attrs = {"per_row": True} if op == "dynamic_linear" else {}
        graph.outputs[f"y{kind.bits}"] = graph.add(op, x, weight, noise(70), **attrs)
    library = compile_graph(graph, tmp_path / "a")
    codebooks = [kernel.codebook for kernel in kernels_of(graph, library, local_cpu()) if hasattr(kernel, "codebook")]
    assert [codebook.bits for codebook in codebooks] == [4, 3, 2]
    packed = edgekit.load(library, threads=2)
    dense = edgekit.load(compile_graph(store_weights_densely(graph), tmp_path / "b"))
    for tokens in (1, 7, 40):
        np.testing.assert_equal(packed.run([noise(1, tokens, 128)]), dense.run([noise(1, tokens, 128)]))
