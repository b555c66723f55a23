"""The program that finds a file's arena in TFLite Micro, and runs it there: `worker.py FILE FOLDER SAMPLES`.

It reads `inputsN.npz` in the folder, and writes `outputsN.npz` and `result.json`. Importing edgekit would slow it.
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

_ALIGNMENT = 16
"""Of the arena and of each tensor in it."""
_LARGEST_ARENA = 2**30
"""Pages that are never touched cost nothing."""
_SECONDS_FOR_SAMPLES = 3


def _load(content: bytes, arena_bytes: int) -> Any:
    from tflite_micro import runtime

    return runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def _bytes_in_use(interpreter: Any) -> tuple[int, int]:
    """Return those of the whole arena, and of its head, which holds the tensors. Micro only logs them."""
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(stderr, 2)
        log.seek(0)
        found = dict(re.findall(r"Arena allocation (\w+) (\d+) bytes", log.read()))
    return int(found["total"]), int(found["head"])


def _fits(content: bytes, arena_bytes: int) -> bool:
    """Too small an arena may crash Micro, so each try has a process of its own."""
    child = os.fork()
    if child == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            _load(content, arena_bytes)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _smallest_arena(content: bytes, bytes_in_use: int) -> int:
    """Planning borrows the space of the tensors, and so needs more than stays in use where those are small."""
    high = bytes_in_use + -bytes_in_use % _ALIGNMENT
    low = high - _ALIGNMENT
    while high < _LARGEST_ARENA and not _fits(content, high):
        low, high = high, 3 * high - 2 * low
    while high - low > _ALIGNMENT:
        middle = (low + high) // 2  # they are a power of two apart
        low, high = (low, middle) if _fits(content, middle) else (middle, high)
    return high


def main(file: Path, folder: Path, samples: int) -> None:
    from tflite_micro import runtime

    content = file.read_bytes()
    bytes_in_use, activation_bytes = _bytes_in_use(_load(content, _LARGEST_ARENA))
    arena_bytes = _smallest_arena(content, bytes_in_use)
    interpreter = _load(content, arena_bytes)
    output_count = runtime.schema_fb.Model.GetRootAsModel(content, 0).Subgraphs(0).OutputsLength()

    done, deadline = 0, time.monotonic() + _SECONDS_FOR_SAMPLES
    while done < samples and (done == 0 or time.monotonic() < deadline):
        for index, values in enumerate(np.load(folder / f"inputs{done}.npz").values()):
            interpreter.set_input(values, index)
        interpreter.invoke()
        np.savez(folder / f"outputs{done}.npz", *map(interpreter.get_output, range(output_count)))
        done += 1
    result = {"arena_bytes": arena_bytes, "activation_bytes": activation_bytes, "samples": done}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
