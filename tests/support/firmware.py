"""Builds a program with an export's sources for firmware, against stand-ins for TFLite Micro's headers."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from edgekit.exporters.readers.tflite_reader import TfliteReader
from support.devices import need

_INVOKE = """
import sys, numpy as np
from tflite_micro import runtime
micro = runtime.Interpreter.from_file("array.bin", arena_size=int(sys.argv[1]))
port = micro.get_input_details(0)
micro.set_input(np.fromfile("input.bin", port["dtype"]).reshape(port["shape"]), 0)
micro.invoke()
micro.get_output(0).tofile("output.bin")
"""


def run_firmware(export, program):
    """Return the lines that the program prints, after those of the resolver, which must name the file's operators."""
    need("cc", "c++")
    sources = export.absolute() / "microcontroller"
    (export / "main.cc").write_text(program)
    flags = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pedantic",
        f"-I{sources}",
        f"-I{Path(__file__).with_name('micro_headers')}",
    ]
    subprocess.run(["cc", "-std=c11", *flags, "-c", *sources.glob("*.c"), "-o", "data.o"], cwd=export, check=True)
    subprocess.run(["c++", "-std=c++11", *flags, "main.cc", "data.o", "-o", "main"], cwd=export, check=True)
    environment = os.environ | {"INVOKE": shlex.join([sys.executable, "-c", _INVOKE])}
    lines = subprocess.check_output("./main", cwd=export, env=environment, encoding="utf-8").splitlines()

    operators = {operator.name for operator in TfliteReader(export / "model.tflite").subgraphs[0].operators}
    assert set(lines[: len(operators)]) == operators
    return lines[len(operators) :]
