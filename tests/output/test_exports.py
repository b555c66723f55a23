"""What `export`, `optimize`, `validate` and `profile` replace, and what they leave."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit import InputError
from edgekit.exporters import firmware, written_names
from edgekit.exporters.systems import SYSTEMS
from edgekit.jobs import export as export_job
from edgekit.output import OutputFolder, unrecorded
from edgekit.output.record import RECORD
from edgekit.pipeline.publish import EXPORT_FILES

OUT = Path("out")
X = np.random.default_rng(1).random((20, 1, 6, 6), np.float32)
NARROW = {"model.tflite", "run.py", "recipe.toml", "report.json", "report.html", RECORD}
FLOAT = {"precision": "float32", "fast": True}


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in OUT.iterdir()}


def edit(name):
    with (OUT / name).open("ab") as file:
        file.write(b"\n# a line of my own\n")


@pytest.fixture
def earlier(full_export):
    shutil.copytree(full_export, OUT)


@pytest.fixture
def without_record(earlier, monkeypatch):
    """As version 0.1.0 left its folders."""
    (OUT / RECORD).unlink()
    monkeypatch.setattr(unrecorded, "_SCRIPTS", {hashlib.sha256((OUT / "run.py").read_bytes()).hexdigest()})


@pytest.fixture(params=["earlier", "without_record"])
def either(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def refused(monkeypatch):
    """Checks that a job is refused before it opens a target, and that the folder stays as it was."""

    def check(job, message):
        before = contents()
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
            for name in ("export", "optimize", "validate", "profile"):
                patch.setattr(f"edgekit.jobs.{name}.open_target", None)
            job()
        assert contents() == before

    return check


@pytest.mark.parametrize("name", EXPORT_FILES)
def test_a_file_of_the_users_is_not_replaced(name, net, data, full_export, refused):
    OUT.mkdir()
    if name.endswith("/"):
        (OUT / name).mkdir()
    (OUT / name / "mine" if name.endswith("/") else OUT / name).write_text("my own")
    options = {"labels": list("abc"), "preprocessing": full_export / "preprocessing.json"}
    if name == firmware.FOLDER:
        options |= {"precision": "int8", "strict": True}
    options["os"] = next((os for os in SYSTEMS if name in written_names("native", os)), None)
    Path("mine.py").write_text("def decode(output): ...")
    options["decode"] = "mine.py:decode"
    reason = f"{name[:-1]} .*a folder" if name.endswith("/") else f"{name} .*no record"
    refused(lambda: edgekit.export(net, data[0], OUT, "onnx,tflite,native,wasm", **options), reason)


def write_package(*names):
    with OutputFolder(OUT, "export").writing(stale=EXPORT_FILES) as scratch:
        for name in names:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(name)


def test_a_package_is_replaced_file_by_file_and_what_its_build_added_stays():
    write_package("android/libs/old/a.so", "android/build.gradle")
    (OUT / "android/build").mkdir()
    (OUT / "android/build/classes.jar").write_text("built")
    OutputFolder(OUT, "export").claim(["android/"])
    write_package("android/libs/new/a.so", "android/build.gradle")
    assert [path.name for path in (OUT / "android/libs").iterdir()] == ["new"]
    write_package("model.onnx")
    assert [path.name for path in (OUT / "android").rglob("*")] == ["build", "classes.jar"]


def test_an_edited_or_linked_part_of_a_package_is_not_replaced():
    write_package("android/libs/a.so", "android/build.gradle")
    (OUT / "android/build.gradle").write_text("edited")
    with pytest.raises(InputError, match=r"build\.gradle .changed since"):
        OutputFolder(OUT, "export").claim(["android/"])
    (OUT / "android/libs").rename("elsewhere")
    (OUT / "android/libs").symlink_to(Path("elsewhere").absolute())
    with pytest.raises(InputError, match="libs is a link"):
        write_package("android/libs/b.so")
    assert os.listdir("elsewhere") == ["a.so"]


@pytest.mark.parametrize("name", ["model.onnx", "model.h", "labels.txt", "run.py", "recipe.toml", "report.html"])
def test_a_file_that_was_edited_is_not_replaced(name, net, either, refused):
    edit(name)
    refused(lambda: edgekit.export(net, X, OUT, "onnx,native", labels=list("abc")), rf"^out/{name} \([^/]*$")


def test_a_narrower_export_clears_the_rest(net, either):
    edgekit.export(net, X, OUT, "tflite", **FLOAT)
    assert set(contents()) == NARROW


def test_files_of_the_users_are_not_cleared_nor_run(net, earlier):
    mine = ["model.onnx", "model.h", "labels.txt"]
    for name in mine:
        edit(name)
    before = contents()
    report = edgekit.export(net, X, OUT, "tflite", **FLOAT)
    assert set(contents()) == {*NARROW, *mine} and all(contents()[name] == before[name] for name in mine)
    assert all(f"out/{name} is not part of this export" in report.notes for name in mine)
    np.save("x.npy", X[:1])
    printed = subprocess.check_output([sys.executable, OUT / "run.py", "x.npy", "--top=1"], text=True)
    assert printed.split()[-1] == str(edgekit.load(OUT / "model.tflite")(X[:1]).argmax())


@pytest.mark.parametrize("make_link", [os.symlink, os.link, None])
def test_an_exported_model_is_not_replaced_by_its_own_export(make_link, earlier, refused):
    source = "out/../out/model.onnx"
    if make_link:
        make_link(OUT / "model.onnx", source := "source.onnx")
    refused(lambda: edgekit.export(source, X, OUT), r"model\.onnx \(an input")
    refused(lambda: edgekit.optimize(source, X, OUT, max_size="1MB"), r"model\.onnx \(an input")
    refused(lambda: edgekit.train(source, X, OUT, method="qat"), r"model\.onnx \(an input")


def test_an_input_is_not_stale(earlier):
    before = contents()["model.onnx"]
    edgekit.export(OUT / "model.onnx", X, OUT, "tflite", **FLOAT)
    assert contents()["model.onnx"] == before and "model.so" not in contents()


def test_a_link_is_not_replaced(net, earlier, refused):
    (OUT / "model.onnx").rename("kept.onnx")
    (OUT / "model.onnx").symlink_to("../kept.onnx")
    refused(lambda: edgekit.export(net, X, OUT), "a link")


def test_the_folders_recipe_labels_and_preprocessing_serve_as_inputs_and_stay(net, data, earlier, refused):
    inputs = {"recipe": OUT / "recipe.toml", "labels": OUT / "labels.txt", "preprocessing": OUT / "preprocessing.json"}
    edit("recipe.toml")
    (OUT / "labels.txt").write_bytes(b"fir\r\nyew\r\nbox\r\n")
    before = contents()
    refused(lambda: edgekit.export(net, data[0], OUT, mean=0.3, **inputs), r"preprocessing\.json \(an input")
    refused(lambda: edgekit.optimize(net, data[0], OUT, max_size="1MB", **inputs), r"recipe\.toml \(an input")
    edgekit.export(net, data[0], OUT, "onnx", **inputs)
    assert all(contents()[path.name] == before[path.name] for path in inputs.values())
    assert edgekit.load(OUT / "model.onnx").manifest.labels == ["fir", "yew", "box"]


def test_a_file_that_appears_during_the_work_is_not_replaced(net, monkeypatch):
    publish = export_job.publish
    monkeypatch.setattr(export_job, "publish", lambda *given: (publish(*given), edit("run.py")))
    with pytest.raises(InputError, match=r"run\.py"):
        edgekit.export(net, X, OUT, "onnx", **FLOAT)
    assert set(contents()) == {"run.py"}


def test_a_report_replaces_only_one_of_its_own_kind(data, either, refused):
    def profile(out):
        return edgekit.profile(OUT / "model.onnx", seconds=0.01, scaling=False, out=out)

    refused(lambda: edgekit.validate(OUT, data, out=OUT), "the result of `export`")
    refused(lambda: profile(OUT), "the result of `export`")
    for _ in range(2):
        edgekit.validate(OUT / "model.onnx", data, out="checked")
    refused(lambda: profile("checked"), "the result of `validate`")
    Path("checked", RECORD).unlink()
    assert edgekit.validate(OUT / "model.onnx", data, out="checked").files


def test_the_record_cannot_point_outside_its_folder(earlier):
    Path("precious").write_text("mine")
    record = json.loads((OUT / RECORD).read_text())
    for name in ("../precious", os.path.abspath("precious")):
        record["files"].append({"name": name, "job": "export", "sha256": hashlib.sha256(b"mine").hexdigest()})
    (OUT / RECORD).write_text(json.dumps(record))
    with OutputFolder(OUT, "export").writing(stale=EXPORT_FILES):
        pass
    assert set(contents()) == {RECORD} and Path("precious").read_text() == "mine"


def test_a_newer_record_is_refused(net, earlier, refused):
    (OUT / RECORD).write_text('{"version": 2, "files": []}')
    refused(lambda: edgekit.export(net, X, OUT), "newer edgekit")


def test_files_stay_known_when_replacing_them_is_cut_short(either, monkeypatch):
    def write():
        with OutputFolder(OUT, "export").writing() as scratch:
            for name in ("labels.txt", "run.py"):
                (scratch / name).write_text("new")

    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", lambda path, to: sys.exit() if path.name == "run.py" else replace(path, to))
        write()
    assert contents()["labels.txt"] == b"new" != contents()["run.py"]
    write()
    assert contents()["run.py"] == b"new"
