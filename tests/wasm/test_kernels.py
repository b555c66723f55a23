"""The kernels of model.wasm under each behaviour of relaxed SIMD, and without it."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
import wasmtime
from torch import nn

import edgekit
from edgekit.exporters.native.isa import wasm
from edgekit.exporters.wasm import sections
from edgekit.quantize import Executor
from support.devices import need
from support.few_bit_graphs import FewBitGraph, Levels, every_few_bit_kernel
from support.graphs import Lambda, local_cpu, noise, predict, prepare, snr_db, write_graph
from support.integer_graphs import assert_exact, every_kernel

RUN = """
const model = await (await import(`/${argument.folder}/model.js`)).load(undefined, argument.options);
const outputs = model.run(...argument.inputs);
return { simd: model.simd, outputs: model.outputs.map(({ name }) => [...(outputs[name] ?? outputs)]) };
"""


def run_in_chromium(page, path, inputs, shapes, relaxed):
    argument = {"folder": path.parent.name, "inputs": [x.ravel().tolist() for x in inputs]}
    found = page(RUN, argument | {"options": {"relaxedSimd": relaxed}})
    assert found["simd"] == ("relaxed" if relaxed else "plain")
    return [np.float32(values).reshape(shape) for values, shape in zip(found["outputs"], shapes, strict=True)]


def behave_as_arm(monkeypatch):
    """Wasmtime's deterministic mode reads the dot product's operands as signed."""
    config = wasmtime.Config()
    config.wasm_relaxed_simd_deterministic = True
    store = wasmtime.Store(wasmtime.Engine(config))
    monkeypatch.setattr(wasmtime, "Store", lambda: store)


def write_in(served, name, graph):
    (served / name).mkdir()
    return write_graph(graph, "wasm", served / name)


@pytest.fixture(scope="module", params=["int8", "few-bits"])
def integers(request, served):
    graph, inputs, expected = every_kernel(3) if request.param == "int8" else every_few_bit_kernel()
    return write_in(served, request.param, graph), inputs, expected


@pytest.mark.parametrize("as_arm", [False, True])
def test_integer_kernels_are_exact_in_wasmtime(as_arm, integers, monkeypatch):
    path, inputs, expected = integers
    if as_arm:
        behave_as_arm(monkeypatch)
    model = edgekit.load(path)
    assert model.runtime.endswith("relaxed SIMD")
    assert_exact(model.run(inputs), expected)


@pytest.mark.parametrize("relaxed", [True, False])
def test_integer_kernels_are_exact_in_chromium(relaxed, integers, page):
    path, inputs, expected = integers
    first = {name: values[:1] for name, values in expected.items()}
    shapes = [values.shape for values in first.values()]
    assert_exact(run_in_chromium(page, path, [x[:1] for x in inputs], shapes, relaxed), first)


def test_integer_kernels_are_exact_in_the_first_tier_of_node(integers):
    """Node 20 has relaxed SIMD behind a flag, and its baseline compiler gets one of the dot products wrong."""
    need("node")
    path, inputs, expected = integers
    options = subprocess.run(["node", "--v8-options"], capture_output=True, text=True, check=True).stdout
    flags = [flag for flag in ("--experimental-wasm-relaxed-simd", "--liftoff-only") if f"  {flag} " in options]
    (path.parent / "package.json").write_text('{"type": "module"}')
    script = f"""
    const model = await (await import("./model.js")).load();
    const outputs = Object.values(model.run(...{[x[0].ravel().tolist() for x in inputs]}));
    console.log(JSON.stringify([model.simd, ...outputs.map((values) => [...values])]));
    """
    command = ["node", *flags, "--input-type=module"]
    done = subprocess.run(command, input=script, cwd=path.parent, capture_output=True, text=True, check=True)
    simd, *outputs = json.loads(done.stdout)
    assert simd == "relaxed" and outputs == [values[0].ravel().tolist() for values in expected.values()]


@pytest.fixture(scope="module")
def mixed():
    """A calibrated model with float and integer layers, smooth activations and attention."""

    def forward(m, x):
        y = nn.functional.hardswish(m.stem(x))
        y = nn.functional.silu(m.exact(y)) * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        tokens = m.norm(y.flatten(2).transpose(1, 2))
        return nn.functional.gelu(m.head((tokens @ tokens.transpose(1, 2) / 9).softmax(-1) @ tokens)).sin()

    layers = {"stem": nn.Conv2d(3, 19, 3), "exact": nn.Conv2d(19, 19, 3, groups=19), "gate": nn.Conv2d(19, 19, 1)}
    x = noise(16, 3, 9, 11)
    overrides = [{"pattern": "*", "precision": "int8"}, {"pattern": "exact", "precision": "float32"}]
    build = prepare(Lambda(forward, **layers, norm=nn.LayerNorm(19), head=nn.Linear(19, 22)), x, layers=overrides)
    quantizer = build.quantizer("wasm")
    return quantizer.lower(quantizer.simulate(quantizer.first_plan())), x[:1]


def test_relaxed_simd_gives_the_bits_of_native_code_and_plain_simd_nearly(mixed, served, page, monkeypatch, tmp_path):
    graph, x = mixed
    native = edgekit.load(write_graph(graph, "native", tmp_path, cpu=[local_cpu()]))(x)
    assert snr_db(native, Executor(graph).predict([x])[0]) > 50
    path = write_in(served, "mixed", graph)
    np.testing.assert_array_equal(run_in_chromium(page, path, [x], [native.shape], relaxed=True)[0], native)
    assert snr_db(run_in_chromium(page, path, [x], [native.shape], relaxed=False)[0], native) > 50
    np.testing.assert_array_equal(edgekit.load(path)(x), native)
    behave_as_arm(monkeypatch)
    np.testing.assert_array_equal(edgekit.load(path)(x), native)


@pytest.fixture(scope="module")
def wide():
    x = noise(16, 256, 4, 4)
    build = prepare(nn.Conv2d(256, 512, 1), x, layers=[{"pattern": "*", "precision": "int8"}])
    return build, x[:1]


def test_a_behaviour_that_no_probe_knows_gets_plain_simd(wide, monkeypatch, served, page):
    build, x = wide
    unknown = replace(wasm.RELAXED_ISAS[0].features[0], emit_probe=lambda code: code.boolean(False))
    monkeypatch.setattr(wasm, "RELAXED_ISAS", [replace(wasm.RELAXED_ISAS[0], features=(unknown,))])
    (served / "unknown").mkdir()
    model = edgekit.load(build.file("wasm", served / "unknown").path)
    assert model.runtime.endswith("plain SIMD")
    assert snr_db(model(x), Executor(build.graph).predict([x])[0]) > 30
    assert page(RUN, {"folder": "unknown", "inputs": [x.ravel().tolist()]})["simd"] == "plain"


def test_the_file_holds_its_weights_once_and_loads_without_relaxed_simd(wide, tmp_path):
    content = wide[0].file("wasm", tmp_path).path.read_bytes()
    (data,) = (section.content for section in sections.split(content) if section.id == sections.DATA)
    assert 256 * 512 < len(data) < 1.3 * 256 * 512
    config = wasmtime.Config()
    config.wasm_relaxed_simd = False
    engine = wasmtime.Engine(config)
    assert not wasmtime.Module(engine, content).imports
    with pytest.raises(wasmtime.WasmtimeError, match="relaxed SIMD"):
        wasmtime.Module.validate(engine, content[content.rindex(b"\0asm\x01") :])


def test_sparse_weights_are_held_once_too(tmp_path):
    x, layer = noise(16, 1024, 2, 2), nn.Conv2d(1024, 512, 1)
    layer.weight.data *= (torch.rand(512, 256, 1, 1) < 0.25).repeat_interleave(4, 1)
    path = prepare(layer, x, layers=[{"pattern": "*", "precision": "int8"}]).file("wasm", tmp_path).path
    (data,) = (section.content for section in sections.split(path.read_bytes()) if section.id == sections.DATA)
    entry_bytes = 5 * 512 * 256 / 4  # four weights and their place
    assert entry_bytes < len(data) < 1.3 * entry_bytes
    assert snr_db(edgekit.load(path)(x), predict(layer, x)[0]) > 30


def test_few_bit_weights_are_held_once_and_packed(tmp_path):
    g = FewBitGraph(0)
    graph = g.finish({"y": g.conv(g.input(1024, 2, 2), 256, kind=Levels(3))})[0]
    content = write_graph(graph, "wasm", tmp_path).read_bytes()
    (data,) = (section.content for section in sections.split(content) if section.id == sections.DATA)
    assert 1 < len(data) / (1024 * 256 * 3 / 8) < 1.3


def test_a_file_that_is_cut_short_is_refused(integers, tmp_path):
    content = integers[0].read_bytes()
    without_last_section = len(sections.join(sections.split(content)[:-1]))
    for length in (8, 9, len(content) // 2, without_last_section, len(content) - 1):
        (tmp_path / "model.wasm").write_bytes(content[:length])
        with pytest.raises(edgekit.InputError, match="truncated or damaged WebAssembly"):
            edgekit.load(tmp_path / "model.wasm")
