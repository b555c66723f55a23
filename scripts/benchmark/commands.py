"""How long every command and its function take, and whether `optimize` keeps its word."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import edgekit
from edgekit.data import open_data

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
TINY_SAMPLES, PHOTOS = 1000, 50

BUDGETS = [
    ("mobilenet_v2", "--max-drop 2 --max-size 2MB"),
    ("mobilenet_v3_large", "--max-drop 2 --max-size 2.9MB --time 4m"),
    ("mobilenet_v2", "--to native --max-latency 3ms --min-input-size 128 --time 4m"),
]

# A process starts with its parent's peak memory, so each command gets a small parent.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_command(*arguments) -> tuple[float, float, int]:
    """Seconds, peak GB and the exit status."""
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "edgekit", *map(str, arguments)]
    status, peak_kib = map(int, subprocess.check_output(command).split())
    return time.perf_counter() - start, peak_kib * 1024 / 1e9, status


def optimize(setting) -> dict[str, list[list[str]]]:
    """The validation photos and the latency come from separate runs, after the command is over."""
    rows = [["Model", "Options", "Exit", "Seconds", "Tried", "Chosen", "Bytes", "ms", "Drop, with 95% interval"]]
    for model, options in BUDGETS:
        with tempfile.TemporaryDirectory() as out:
            seconds, _, status = run_command(
                "optimize", model, "--calib", setting.photos / "calib", *options.split(), "-o", out
            )
            tried = edgekit.Report.model_validate_json(Path(out, "report.json").read_text()).trade_off
            (timed,) = edgekit.profile(out, scaling=False).files
            (file,) = edgekit.validate(out, setting.photos / "val", model).files
        drop = "{:.1f} ({:.1f} to {:.1f})".format(file.accuracy.drop, *file.accuracy.drop_interval)
        found = len(tried.candidates), tried.candidates[tried.chosen].setting, f"{file.size_bytes:,}"
        cells = model, f"`{options}`", status, f"{seconds:.0f}", *found, f"{timed.profile.median_ms:.2f}", drop
        rows.append([*map(str, cells)])
    return {"optimize": rows}


def _jobs(model, data, files, student) -> dict[str, tuple[list, dict]]:
    """Each command's arguments and options, in an order in which each finds its files."""
    return {
        "inspect": ([model], {}),
        "export": ([model], {"calib": data, "out": files}),
        "validate": ([files], {"data": data, "reference": model}),
        "profile": ([files], {}),
        "train": ([model], {"data": data, "epochs": 1, "out": None}),
        "distill": ([student], {"teacher": model, "data": data, "epochs": 1, "out": None}),
        "prune": ([model], {"data": data, "macs": 0.1, "out": None}),
        "optimize": ([model], {"calib": data, "max_size": "5MB", "out": None}),
    }


def _seconds(name, arguments, options, as_command) -> str:
    with tempfile.TemporaryDirectory() as out:
        options = {key: out if value is None else value for key, value in options.items()}
        start = time.perf_counter()
        if as_command:
            flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
            assert run_command(name, *arguments, *flags)[2] in (0, 1)
        else:
            getattr(edgekit, name)(*arguments, **options)
        return f"{time.perf_counter() - start:.1f}"


def _inputs(setting, folder: Path) -> list[tuple[object, str, Path, Path]]:
    """For the tiny model and the large one: it, a student, its data, and ten times as much."""
    fashion, photos = open_data(FASHION), sorted((setting.photos / "val").glob("*/*"))
    for times in (1, 10):
        batch = fashion.take(slice(times * TINY_SAMPLES), raw=True)
        np.savez(folder / f"{times}.npz", x=batch.inputs[0], y=batch.labels)
        for photo in photos[: times * PHOTOS]:
            (folder / str(times) / photo.parent.name).mkdir(parents=True)
            (folder / str(times) / photo.parent.name / photo.name).symlink_to(photo.absolute())
    tiny = edgekit.train("lenet", folder / "10.npz", folder / "lenet", epochs=1).checkpoint
    return [
        (tiny, "lenet", folder / "1.npz", folder / "10.npz"),
        ("mobilenet_v2", "mobilenet_v3_small", folder / "1", folder / "10"),
    ]


def tables(setting) -> dict[str, list[list[str]]]:
    sizes = [
        f"{size}: command" if n == 0 else ("function", "10× data")[n - 1]
        for size in ("Tiny", "Large")
        for n in range(3)
    ]
    rows = {"doctor": [_seconds("doctor", [], {}, as_command) for as_command in (True, False)] + [""] * 4}
    with tempfile.TemporaryDirectory() as folder:
        for model, student, data, more in _inputs(setting, Path(folder)):
            files = tempfile.mkdtemp(dir=folder)
            larger = _jobs(model, more, files, student)
            for name, job in _jobs(model, data, files, student).items():
                cells = [_seconds(name, *job, as_command) for as_command in (True, False)]
                cells.append(_seconds(name, *larger[name], False) if larger[name] != job else "")
                rows.setdefault(name, []).extend(cells)
                print(name, cells, file=sys.stderr, flush=True)
    return {"commands": [["Seconds", *sizes], *([f"`{name}`", *cells] for name, cells in rows.items())]}
