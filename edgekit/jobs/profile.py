"""Time files side by side, here or on a device."""

import os
from pathlib import Path

from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.options.declaration import takes_options
from edgekit.options.measurement import ProfileOptions
from edgekit.options.shapes import parse_input_shapes
from edgekit.pipeline.files import describe_file, model_files, runnable_files
from edgekit.pipeline.microcontroller import with_microcontroller_figures
from edgekit.pipeline.timed_shapes import FileToTime, given_shapes, settle_shapes
from edgekit.report.write import claim_report, write_report
from edgekit.results.report import Report
from edgekit.runtimes.load import check_threads, read_manifest
from edgekit.runtimes.profiler import distinct_names, profile_files
from edgekit.runtimes.targets import open_target

_MAX_SECONDS = 3600
_MAX_CORES = 4096


@takes_options(ProfileOptions)
@needs_temporary_folder()
def profile(options: ProfileOptions) -> Report:
    """Time each file on `target`. The files alternate in rounds, and each gets about `seconds` in all.

    `cores` is a list such as `[2, 3]`, or text such as `"2-3"`. `out` gets `report.json` and `report.html`.
    """
    paths = model_files(options.files)
    if not 0 < options.seconds <= _MAX_SECONDS:
        raise InputError(f"seconds must be above 0 and at most {_MAX_SECONDS}, not {options.seconds}")
    check_threads(options.threads)
    cores = _parse_cores(options.cores) if isinstance(options.cores, str) else options.cores
    manifests = {path: read_manifest(path) for path in paths}
    specs = parse_input_shapes(options.input_shape)
    given = {path: given_shapes(os.fspath(path), manifests[path], specs) for path in paths}
    folder = claim_report(options.out, "profile", paths)

    with open_target(options.target, options.timeout) as device:
        paths, notes = runnable_files(paths, options.files, device)
        if cores:
            device.pin(cores)
        names = distinct_names(paths)
        files_to_time = [
            FileToTime(name, Path(path), manifests[path], given[path]) for name, path in zip(names, paths, strict=True)
        ]
        timed, shape_notes = settle_shapes(files_to_time, device)
        profiles = profile_files(
            paths,
            device,
            manifests=timed,
            threads=options.threads,
            seconds=options.seconds,
            per_layer=options.per_layer,
            memory=True,
            scaling=options.scaling,
        )
        cpu = device.cpu()

    files = []
    for name, path, found in zip(names, paths, profiles, strict=True):
        file = describe_file(name, path, manifests[path]).model_copy(update={"profile": found})
        checked = with_microcontroller_figures(file, Path(path), manifests[path])
        files.append(checked.file)
        notes += checked.notes
    model = ", ".join(dict.fromkeys(manifests[path].model for path in paths))
    report = Report(model=model, target=options.target, cpu=cpu, files=files, notes=notes + shape_notes)
    if folder:
        write_report(report, folder)
    return report


def _parse_cores(text: str) -> list[int]:
    cores: list[int] = []
    for part in text.split(","):
        first, dash, last = part.strip().partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < _MAX_CORES):
            raise InputError(f"cannot read the cores {text!r}: write them like 3, 0,2 or 4-7")
        cores += range(int(first), int(last) + 1)
    return cores
