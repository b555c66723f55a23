"""Make and measure the few-bit and the all-integer files of docs/benchmarks/few-bits.md.

    python scripts/benchmark/few_bits.py DATA WORK [--make NETWORK...]

`--make` only writes the files of these networks. A later run without it reuses them, and times them.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from networks import NETWORKS, Sources, add_source_arguments, count_macs, folder_of, unseen_texts

# isort: split
from doc_tables import FORMAT_LABELS, DocTable, Row, add_write_option, interval_cell

import edgekit
from edgekit.exporters.readers.tflite_reader import TfliteReader
from edgekit.results.report import FileReport

FEW_BITS = DocTable(
    "few bits",
    ["Network", "File", "Options", "MB", "int8 MB", "Drop", "int8 drop", "Speed", "Load, ms", "Learning", "Minutes"],
    text_columns=3,
    packages=("onnxruntime", "ai-edge-litert"),
)
ALL_INTEGER = DocTable(
    "all integer",
    ["Network", "Options", "Drop", "KL", "Products", "Arena, MB", "On the NPU", "Learning", "Minutes"],
    text_columns=2,
    packages=("ai-edge-litert", "tflite-micro", "ethos-u-vela"),
)

Options = dict[str, Any]
FEW_BIT_JOBS: dict[str, list[Options]] = {
    "MobileNetV2": [
        {"to": "tflite", "max_size": "2.35MB", "time": "5m"},
        {"to": "native", "max_size": "2.1MB", "time": "5m"},
        {"to": "onnx", "max_size": "1.7MB", "time": "5m"},
    ],
    "MiniLM": [{"storage": "int4"}, {"to": "tflite", "storage": "mixed-5.4"}],
    "EfficientNet-B0": [{"storage": "mixed-4.5"}],
    "FastestDet": [{"storage": "mixed-5"}],
}
_PORTS = {"to": "tflite", "input": "uint8", "output": "int8"}
_STRICT_JOBS = [{"strict": True, "learning_time": 0}, {"strict": True}]
ALL_INTEGER_JOBS: dict[str, list[Options]] = {
    "MobileNetV3-Large": _STRICT_JOBS,
    "MobileNetV3-Small": [*_STRICT_JOBS, {"accelerator": "ethos-u"}],
    "EfficientNet-B0": _STRICT_JOBS,
    "FastestDet": _STRICT_JOBS,
}


def flags(options: Options) -> str:
    words = (f"--{key.replace('_', '-')}" + ("" if value is True else f" {value}") for key, value in options.items())
    return " ".join(word for word in words if word.split()[0] not in ("--to", "--input", "--output"))


def test_data(name: str, sources: Sources) -> Any:
    if name == "MiniLM":
        return unseen_texts()
    return sources.data / "coco" / "images" / "val" if name == "FastestDet" else sources.data / "photos" / "val"


def made(name: str, sources: Sources, options: Options) -> tuple[Path, edgekit.Report, float]:
    """Return a job's folder, its report and its seconds, after running it if that is still to do."""
    folder = folder_of(name, sources, f"{options.get('to', 'all')} {flags(options)}")
    timing = folder.with_name(f"{folder.name}.seconds")
    if not timing.exists():
        job, started = edgekit.optimize if "max_size" in options else edgekit.export, time.perf_counter()
        arguments = NETWORKS[name](sources) | {"to": [*FORMAT_LABELS], "val": test_data(name, sources)} | options
        print(f"{folder}:", "; ".join(job(**arguments, out=folder).failures) or "passes", flush=True)
        timing.write_text(str(time.perf_counter() - started))
    report = edgekit.Report.model_validate_json((folder / "report.json").read_text("utf-8"))
    return folder, report, float(timing.read_text())


def drop_cell(file: FileReport, report: edgekit.Report, with_interval: bool = True) -> str:
    accuracy, cosine = file.accuracy, file.accuracy.find("cosine", "float")
    cell = interval_cell(accuracy.drop, accuracy.drop_interval) if with_interval else f"{accuracy.drop:.1f}"
    cell = f"cosine {cosine.value:.3f}" if cosine else cell
    return cell + (", fails" if any(failure.startswith(file.name) for failure in report.failures) else "")


def learning_cell(file: FileReport, report: edgekit.Report) -> str:
    notes = [note for note in report.notes if note.startswith(f"{file.name}: learning the")]
    return notes[0].rpartition(" from ")[2].replace("to", "→") if notes else ""


def few_bit_rows(name: str, sources: Sources) -> Iterator[Row]:
    int8_folder, int8_report, _ = made(name, sources, {})
    for options in FEW_BIT_JOBS[name]:
        folder, report, seconds = made(name, sources, options)
        for file in report.files:
            int8 = next(each for each in int8_report.files if each.name == file.name)
            timed = edgekit.profile([int8_folder / file.name, folder / file.name], scaling=False)
            before, after = (each.profile for each in timed.files)
            yield [
                name,
                FORMAT_LABELS[file.format],
                f"`{flags(options)}`",
                *(f"{each.size_bytes / 1e6:.2f}" for each in (file, int8)),
                drop_cell(file, report),
                drop_cell(int8, int8_report, with_interval=False),
                f"{before.median_ms / after.median_ms:.0%}",
                f"{before.load_ms:.0f} → {after.load_ms:.0f}",
                learning_cell(file, report),
                f"{seconds / 60:.1f}",
            ]


def all_integer_rows(name: str, sources: Sources) -> Iterator[Row]:
    source_macs = count_macs(name, sources)
    for options in ALL_INTEGER_JOBS[name]:
        folder, report, seconds = made(name, sources, _PORTS | options)
        (file,), (graph,) = report.files, TfliteReader(folder / "model.tflite").subgraphs
        macs = sum(layer.macs or 0 for layer in graph.layer_work(runs=1))
        yield [
            name,
            f"`{flags(options)}`",
            drop_cell(file, report),
            "" if file.accuracy.kl is None else f"{file.accuracy.kl:.3f}",
            f"{macs / source_macs:.0%}",
            f"{file.arena_bytes / 1e6:.2f}",
            f"{file.npu.operators - len(file.npu.cpu_operators)} of {file.npu.operators}",
            learning_cell(file, report),
            f"{seconds / 60:.1f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_source_arguments(parser)
    parser.add_argument("--make", nargs="+", choices=FEW_BIT_JOBS | ALL_INTEGER_JOBS, metavar="NETWORK")
    add_write_option(parser)
    arguments = parser.parse_args()
    sources = Sources(arguments.data, arguments.work)
    for name in arguments.make or ():
        few_bit_jobs = [{}, *FEW_BIT_JOBS[name]] if name in FEW_BIT_JOBS else []
        for options in (*few_bit_jobs, *(_PORTS | each for each in ALL_INTEGER_JOBS.get(name, ()))):
            made(name, sources, options)
    if not arguments.make:
        FEW_BITS.publish([row for name in FEW_BIT_JOBS for row in few_bit_rows(name, sources)], arguments.write)
        ALL_INTEGER.publish(
            [row for name in ALL_INTEGER_JOBS for row in all_integer_rows(name, sources)], arguments.write
        )


if __name__ == "__main__":
    main()
