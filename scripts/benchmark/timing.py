"""Times everyone's files in turns, in one process, each called from Python with float input."""

import ctypes
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

os.environ["CI"] = "true"  # switches off OpenVINO's telemetry

import numpy as np
from llvmlite import binding, ir

import edgekit
from edgekit.exporters.native import toolchain
from edgekit.exporters.native.code import I8, POINTER, vector
from edgekit.exporters.native.cpus import CPUS
from edgekit.exporters.native.module import VOID, Module

Run = Callable[[], object]

_TURN_SECONDS = 0.04


def open_file(path: Path, x: np.ndarray, threads: int, in_openvino: bool = False) -> Run:
    """Other runtimes get their leanest call, and input already in their layout. Ours goes through `edgekit.load`."""
    if path.suffix == ".so":
        model = edgekit.load(path, threads)
        return lambda: model(x)
    if path.suffix == ".onnx" and not in_openvino:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it spins through the next turn
        session = onnxruntime.InferenceSession(path, options)
        feeds = {session.get_inputs()[0].name: x}
        return lambda: session.run(None, feeds)
    if in_openvino:
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: request.infer(x, share_inputs=True, share_outputs=True)[0]
    return _open_tflite(path, np.ascontiguousarray(x.transpose(0, 2, 3, 1)), threads)


def _open_tflite(path: Path, x: np.ndarray, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    if source["dtype"] == np.int8:  # quantized here once, which is in the peer's favour
        scale, zero_point = source["quantization"]
        x = np.rint(x / scale + zero_point).clip(-128, 127).astype(np.int8)

    def run() -> object:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run


def interleaved_ms(runs: Mapping[str, Run], turns: int) -> dict[str, float]:
    """The median over turns of each turn's median."""
    medians: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(turns):
        for name, run in runs.items():
            run()  # refills the caches that the last one emptied
            times = [time.perf_counter()]
            while len(times) < 4 or times[-1] - times[0] < _TURN_SECONDS:
                run()
                times.append(time.perf_counter())
            medians[name].append(1000 * float(np.median(np.diff(times))))
    return {name: float(np.median(values)) for name, values in medians.items()}


def peak_macs_per_second(cpu_name: str) -> float:
    """Of a loop of nothing but independent int8 dot products, each added to a 32-bit sum as other runtimes do."""
    cpu, sums, turns = CPUS[cpu_name], 10, 2_000_000
    module = Module(cpu.architecture)
    code = module.function(VOID, [POINTER], "peak", cpu)
    (memory,), operand = code.function.args, vector(I8, cpu.vector_bytes)
    totals = [code.read(vector(ir.IntType(32), cpu.lanes), memory, n * cpu.vector_bytes) for n in range(sums)]
    for turn in code.range(0, turns, 1, totals):
        weights = code.read(operand, memory, (turn & 1) * cpu.vector_bytes)
        for n, total in enumerate(totals):
            data = code.read(operand, memory, (n + 2) * cpu.vector_bytes + (turn & 1) * 64)
            totals[n] = cpu.dot.settle(code, total, cpu.dot.multiply(code, total, None, data, weights))
    for n, total in enumerate(totals):
        code.write(total, memory, n * cpu.vector_bytes)
    code.ret_void()

    machine = toolchain.target_machine(cpu.architecture, "linux")
    engine = binding.create_mcjit_compiler(toolchain.parse(module, machine), machine)
    engine.finalize_object()
    function, block = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak")),
        np.ones(4096, np.uint8),
    )
    ms = interleaved_ms({"peak": lambda: function(block.ctypes.data + -block.ctypes.data % 64)}, 5)["peak"]
    return sums * turns * cpu.vector_bytes / ms * 1000
