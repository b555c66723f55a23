"""Runs each guide's commands and snippets. A guide's first block only names the model, the photos and the device."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import edgekit
from edgekit.cli import create_app
from support.devices import need
from support.firmware import run_firmware
from support.graphs import local_cpu
from support.jvm import QUICK_START, compile_java, own_library, run_java
from support.tiny_detector import write_data_set, write_ultralytics_file

HERE = Path(__file__).parent
GUIDES = HERE.parents[1] / "docs" / "guides"
COLOURS = {"blue": (60, 70, 190), "green": (60, 190, 70), "red": (190, 60, 70)}
MODEL = """
from torch import nn

def create():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
"""


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("user"), np.random.default_rng(0)
    for number in range(30):
        label = [*COLOURS][number % 3]
        for path in (folder / "photos" / f"{number}.jpg", folder / "test" / label / f"{number}.jpg"):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((COLOURS[label] + random.integers(-50, 50, (40, 50, 3))).astype(np.uint8)).save(path)
    (folder / "model.py").write_text(MODEL)
    edgekit.train(f"{folder}/model.py:create", folder / "test", folder / "run", size=176, steps=25, lr=0.02, holdout=0)
    return {"MODEL": folder / "run", "PHOTOS": folder / "photos", "LABELLED": folder / "test", "PI": "ssh://device"}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(guide, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (GUIDES / guide).read_text(), re.MULTILINE | re.DOTALL)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_line(line, names):
    program, *arguments = (Template(word).substitute(names) for word in shlex.split(line))
    if program == "python":
        return run(sys.executable, *arguments)
    assert program == "edgekit"
    result = CliRunner().invoke(create_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def commands(guide):
    return [line for block in blocks(guide, "sh")[1:] for line in block.splitlines()]


def test_export_for_android(names, monkeypatch):
    printed = [run_line(line, names) for line in commands("mobile.md")]
    assert printed[-1].splitlines()[1].endswith("blue") and Path("litert/model.tflite").exists()
    assert {"model.o", "model.h", "labels.txt", "report.html"} <= {path.name for path in Path("build").iterdir()}
    module = Path("build/android").absolute()
    abis = {path.parent.name for path in module.glob("src/main/jniLibs/*/*.so")}
    assert abis == {"arm64-v8a", "armeabi-v7a", "x86_64"}

    need("javac", "kotlinc")
    for number, snippet in enumerate(blocks("mobile.md", "kotlin")):
        Path(f"Snippet{number}.kt").write_text(snippet)
    Path("Main.kt").write_text("""
        import android.graphics.Bitmap
        fun main() {
            Labeller().use { println(it.describe(Bitmap.read("in.png", Bitmap.Config.HARDWARE))) }
            edgekit.model.Model().use { logits(it, FloatArray(3 * 176 * 176) { 0.5f }).forEach(::println) }
        }""")
    Image.open(names["PHOTOS"] / "1.jpg").save("in.png")
    compile_java([module], "classes")
    monkeypatch.setenv("JAVA_OPTS", " ".join([*QUICK_START, "-Xmx512M"]))
    run("kotlinc", "-Werror", "-cp", "classes", *Path().glob("*.kt"), "-include-runtime", "-d", "app.jar")

    described, *logits = run_java([module], ["classes", "app.jar"], "MainKt").splitlines()
    assert re.fullmatch(r"green: \d+%", described)
    expected = edgekit.load(own_library(module))(np.full((1, 3, 176, 176), 0.5, np.float32))[0]
    assert np.array(logits, np.float32).tolist() == expected.tolist()


def test_an_apps_own_jni_gives_the_librarys_scores(names):
    need("cc", "javac")
    run_line(f"{commands('mobile.md')[0]} --input uint8 --cpu {local_cpu()}", names)
    Path("Main.java").write_text("""
        class Main {
            public static void main(String[] a) throws Exception {
                var picture = javax.imageio.ImageIO.read(new java.io.File("in.png"));
                int[] argb = picture.getRGB(0, 0, 176, 176, null, 0, 176);
                for (float score : app.Classifier.scores(argb)) System.out.println(score);
                System.exit(app.Classifier.scores(new int[5]) == null ? 0 : 1);
            }
        }""")
    headers = Path(shutil.which("javac")).resolve().parents[1] / "include"
    folders = [f"-I{folder}" for folder in ("build", headers, headers / "linux")]
    sources = [HERE / "own_jni.c", "build/model.o"]
    run("cc", "-Wall", "-Werror", "-shared", "-fPIC", *folders, *sources, "-o", "libclassifier.so")
    run("javac", "-d", ".", HERE / "Classifier.java", "Main.java")
    picture = Image.open(names["PHOTOS"] / "1.jpg").resize((176, 176))
    picture.save("in.png")

    scores = np.array(run("java", "-Djava.library.path=.", "Main").split(), np.float32)
    assert scores.tolist() == edgekit.load("build/model.so")(np.array(picture).transpose(2, 0, 1)[None])[0].tolist()
    assert [*COLOURS][scores.argmax()] == "green"


def test_profile_on_a_device(names, ssh):
    for line in commands("device.md"):
        # Briefly, and with a budget that no machine misses.
        run_line(line.replace("--per-layer", "--per-layer --seconds 0.05").replace("15ms", "15s"), names)
    profiled = edgekit.Report.model_validate_json(Path("build/pi/report.json").read_text())
    assert [file.name for file in profiled.files if file.profile.layers] == ["model.onnx", "model.tflite", "model.so"]
    assert run(sys.executable, "-c", *blocks("device.md", "python"), names["PHOTOS"] / "2.jpg") == "red\n"


def test_validate_a_quantized_model(names):
    for line in commands("accuracy.md"):
        run_line(line, names)
    validated = edgekit.Report.model_validate_json(Path("build/validation/report.json").read_text())
    assert [(file.name, file.accuracy.top1) for file in validated.files] == [("model.onnx", 100), ("model.tflite", 100)]


def test_run_a_model_on_a_microcontroller(names):
    pytest.importorskip("tflite_micro")
    (command,) = commands("microcontroller.md")
    run_line(f"{command} --fast", names)
    pixels = np.array(Image.open(names["PHOTOS"] / "1.jpg").resize((176, 176)))
    pixels.tofile("build/pixels.bin")
    main = """
        int main() {
            static uint8_t pixels[MODEL_INPUT0_COUNT];
            float score = 0;
            if (!std::fread(pixels, sizeof pixels, 1, std::fopen("pixels.bin", "rb"))) return 1;
            const int best = classify(pixels, &score);
            return best < 0 || std::printf("%s\\n%f\\n", model_labels[best], score) < 0;
        }"""
    label, score = run_firmware(Path("build"), "".join([*blocks("microcontroller.md", "cpp"), main]))

    model = edgekit.load("build/model.tflite")
    scores = model(pixels.transpose(2, 0, 1)[None])[0]
    assert label == [*COLOURS][scores.argmax()]
    assert float(score) == pytest.approx(scores.max(), abs=2.5 * model.manifest.outputs[0].scale)


def test_export_a_detector():
    names = {"MODEL": write_ultralytics_file(Path("best.onnx")), "DATA": write_data_set(Path("squares"))}
    names["PHOTO"] = Path("squares/images/val/0.png")
    Path("decoder.py").write_text(*blocks("detector.md", "python"))
    printed = [run_line(line, names) for line in commands("detector.md")]
    assert "left" in printed[1] and Image.open("found.png").size == Image.open(names["PHOTO"]).size
    for folder in ("build", "build/validation", "with-nms", "strict", "own"):
        report = edgekit.Report.model_validate_json(Path(folder, "report.json").read_text())
        assert all(file.accuracy.find("mAP50", "labels").value > 95 for file in report.files), folder
