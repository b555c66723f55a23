"""Models with state, inputs whose batch is not first, and sound files."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from torch import nn

import edgekit
from edgekit.data import Batch, open_data
from edgekit.data.sequences import Rollout
from edgekit.errors import InputError
from edgekit.manifest import Audio, Interface, Port
from support.graphs import Lambda, noise, snr_db

RATE = 8000


class Listener(nn.Module):
    """It takes 8 old and 24 new samples, as Silero's detector takes 64 and 512."""

    def __init__(self):
        super().__init__()
        self.features, self.lstm, self.score = nn.Linear(32, 16), nn.LSTM(16, 8, 2), nn.Linear(8, 1)

    def forward(self, x, state, sr):
        outputs, state = self.lstm(self.features(x * 4).relu()[None], state)
        return state, (8 * self.score(outputs[0])).sigmoid()


def sound(seconds, seed):
    time = np.arange(int(seconds * RATE)) / RATE
    return (0.2 * noise(len(time), seed=seed) * (1 + np.sin(40 * time))).clip(-1, 1).astype(np.float32)


def float_scores(model, signal):
    padded, state, scores = np.pad(signal, (8, 0)), (torch.zeros(2, 1, 8),) * 2, []
    for start in range(0, len(signal) - 23, 24):
        state, score = model(torch.tensor(padded[None, start : start + 32]), state, None)
        scores.append(score.item())
    return padded, np.array(scores)


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Listener().eval(), tmp_path_factory.mktemp("listener")
    (folder / "sounds").mkdir()
    for seed in range(4):
        soundfile.write(folder / "sounds" / f"{seed}.{'wav' if seed % 2 else 'flac'}", sound(0.3, seed), RATE)
    options = {"state": "state=output.0", "input_shape": "x=32", "hop": 24, "fast": True}
    return model, folder, edgekit.export(model, folder / "sounds", folder / "out", "onnx,tflite,native", **options)


@pytest.mark.parametrize("name", ["model.onnx", "model.tflite", "model.so"])
def test_a_loaded_file_keeps_its_state_until_it_is_reset(listener, name):
    model, folder, report = listener
    assert report.ok, report.failures
    padded, expected = float_scores(model, sound(0.15, 9))
    loaded = edgekit.load(folder / "out" / name)
    for _ in range(2):
        scores = [loaded(padded[None, 24 * step :][:, :32])[1].item() for step in range(len(expected))]
        np.testing.assert_allclose(scores, expected, atol=0.1 * np.ptp(expected))
        loaded.reset()
    (hidden, _), score = loaded(noise(3, 32))
    assert (hidden.shape, score.shape) == ((2, 3, 8), (3, 1))
    with pytest.raises(InputError, match=r"reset\(\)"):
        loaded(noise(2, 32))
    with pytest.raises(InputError, match="made for 8000"):
        loaded(noise(3, 32), sr=16000)


def test_the_file_has_the_models_own_ports(listener):
    session = onnxruntime.InferenceSession(listener[1] / "out" / "model.onnx")
    inputs, outputs = (
        [(port.name, port.shape) for port in ports] for ports in (session.get_inputs(), session.get_outputs())
    )
    state = [2, "batch", 8]
    assert inputs == [("x", ["batch", 32]), ("state.0", state), ("state.1", state), ("sr", [])]
    assert outputs == [("output.0.0", state), ("output.0.1", state), ("output.1", ["batch", 1])]


def test_run_py_follows_a_sound_file(listener, tmp_path):
    model, folder, _ = listener
    signal = sound(0.15, 9)
    soundfile.write(tmp_path / "a.wav", signal, RATE, "FLOAT")
    command = [sys.executable, folder / "out" / "run.py", tmp_path / "a.wav", tmp_path / "a.wav"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    _, expected = float_scores(model, signal)
    assert lines[2].split()[:2] == ["0.003", "s"] and lines[: len(lines) // 2] == lines[len(lines) // 2 :]
    scores = [float(line.split()[-1]) for line in lines[1 : len(lines) // 2]]
    np.testing.assert_allclose(scores, expected, atol=0.1 * np.ptp(expected))


def test_run_py_stops_quietly_when_its_reader_does(listener, tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(3, 9), RATE, "FLOAT")
    command = [sys.executable, listener[1] / "out" / "run.py", tmp_path / "a.wav"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"error" not in process.stderr.read().lower() and process.wait() == 0


class Counter(nn.Module):
    def __init__(self, leak):
        super().__init__()
        self.leak = leak

    def forward(self, x, total):
        return x + total, (total + 1) * self.leak


def test_validation_sees_an_error_that_only_builds_up(tmp_path):
    options = {"state": "total=output.1", "input_shape": ["x=4", "total=4"], "precision": "float32"}
    assert edgekit.export(Counter(0.99), None, tmp_path, "onnx", **options).ok
    assert edgekit.validate(tmp_path, noise(300, 2, 4), reference=Counter(1.0)).ok  # 300 sequences of two steps
    assert not edgekit.validate(tmp_path, noise(2, 300, 4), reference=Counter(1.0)).ok


def test_a_rollout_gives_the_same_however_the_batches_cut_the_sequences():
    def running_total(inputs):
        return [inputs[0] + inputs[1]] * 2

    random = np.random.default_rng(0)
    for size in (1, 3, 7, 40):
        x, starts = noise(40, 1), (random.random(40) < 0.2) | (np.arange(40) == 0)
        steps, rollout = Batch((x, np.zeros_like(x)), None, [""] * 40, None, starts), Rollout(running_total, [1])
        totals = [rollout(steps.rows(slice(start, start + size)))[0] for start in range(0, 40, size)]
        expected = [part.cumsum(0) for part in np.split(x, np.flatnonzero(starts))]
        np.testing.assert_allclose(np.concatenate(totals), np.concatenate(expected), rtol=1e-6)


class WithFirstState(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, 2, batch_first=True)

    def forward(self, x, hidden):
        return self.gru(x, hidden)


def test_pytorchs_layers_batch_hidden_is_recognized_in_the_data(tmp_path):
    model, data = WithFirstState().eval(), {"x": noise(30, 5, 4), "hidden": noise(2, 30, 6)}
    assert edgekit.export(model, data, tmp_path, fast=True).ok
    expected = model(torch.tensor(data["x"]), torch.tensor(data["hidden"]))
    for name in ("model.onnx", "model.tflite"):
        for actual, wanted in zip(edgekit.load(tmp_path / name)(**data), expected, strict=True):
            assert snr_db(actual, wanted.detach().numpy()) > 30


def test_an_input_without_a_batch(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, gain):
            return x.cumsum(1) * gain

    assert edgekit.export(Scaled(), (noise(8, 3), np.float32(2)), tmp_path, "onnx", precision="float32").ok
    np.testing.assert_allclose(edgekit.load(tmp_path / "model.onnx")(np.ones((1, 3)), 3.0), [[3, 6, 9]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "total"}, "IN=OUT"),
        ({"state": "sum=output.1"}, r"the input `sum`, but Counter takes \['x', 'total'\]"),
        ({"state": "total=next"}, r"the output `next`, but Counter gives \['output.0', 'output.1'\]"),
        ({"state": "total=output.1", "input_shape": ["x=4", "total=1"], "calib": noise(9, 5)}, r"one step is \(4\)"),
        ({"state": "total=output.1", "input_shape": None}, "give --input-shape"),
        ({"hop": 4}, "--hop is for sound"),
    ],
)
def test_bad_state_names_its_cause(options, message, tmp_path):
    options = {"calib": noise(9, 4), "input_shape": ["x=4", "total=4"], "precision": "float32"} | options
    with pytest.raises(InputError, match=message):
        edgekit.export(Counter(1), out=tmp_path, **options)


def waveform_interface(window, min_window):
    port = Port(name="x", shape=(-1, 1, window if window == min_window else 0), dtype="float32")
    return Interface(
        inputs=[port], outputs=[], audio=Audio(rate=RATE, window=window, hop=window, min_window=min_window)
    )


def test_sounds_as_people_save_them_give_the_same_samples(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)

    for label in ("no", "yes"):
        (tmp_path / label).mkdir()
    soundfile.write(tmp_path / "no" / "plain.wav", tone(RATE), RATE)
    soundfile.write(tmp_path / "yes" / "STEREO.WAV", np.stack([tone(44100)] * 2, 1), 44100, "PCM_24", format="WAV")
    soundfile.write(tmp_path / "yes" / "ünï.flac", tone(16000), 16000)
    (tmp_path / "yes" / "._plain.wav").write_bytes(b"resource fork")
    (batch,) = open_data(tmp_path, inputs=waveform_interface(400, 400), classes=["no", "yes"]).batches(9)
    assert batch.labels.tolist() == [0, 0, 1, 1, 1, 1]
    assert min(snr_db(signal, tone(RATE)) for signal in batch.inputs[0].reshape(3, -1)) > 30


def test_an_open_length_takes_each_file_whole(tmp_path):
    for length in (50, 300, 1300):
        soundfile.write(tmp_path / f"{length:04}.wav", noise(length) / 9, RATE)
    shapes = open_data(tmp_path, inputs=waveform_interface(1000, 100)).shapes()
    assert shapes.tolist() == [[1, 100], [1, 300], [1, 1000], [1, 300]]


def test_a_file_that_stores_no_rate_is_validated_at_the_given_one(tmp_path):
    model, sounds = Lambda(lambda m, x: x.mean(1, keepdim=True)), tmp_path / "recorded.wav"
    soundfile.write(sounds, noise(4800) / 9, 48000)
    edgekit.export(model, noise(8, 100), tmp_path / "bare", "onnx", precision="float32")
    with pytest.raises(InputError, match="48000 Hz, but most speech models take 16000"):
        edgekit.validate(tmp_path / "bare", sounds, model)
    assert edgekit.validate(tmp_path / "bare", sounds, model, sample_rate=RATE).files[0].accuracy.samples == 8

    options = {"precision": "float32", "input_shape": "100", "sample_rate": RATE}
    edgekit.export(model, sounds, tmp_path / "stated", "onnx", **options)
    with pytest.raises(InputError, match="made for 8000 Hz, not the 16000 of --sample-rate"):
        edgekit.validate(tmp_path / "stated", sounds, model, sample_rate=16000)


def test_bad_sound_names_its_cause(tmp_path):
    model = Lambda(lambda m, x: x.mean(1, keepdim=True))
    for rate in (8000, 16000):
        soundfile.write(tmp_path / f"{rate}.wav", noise(100) / 9, rate)
    with pytest.raises(InputError, match=r"16000 Hz and .*8000 Hz: give the model's rate"):
        edgekit.export(model, tmp_path, tmp_path / "out")
    soundfile.write(tmp_path / "recorded.wav", noise(100) / 9, 44100)
    with pytest.raises(InputError, match="44100 Hz, but most speech models take 16000: give the model's rate"):
        edgekit.export(model, tmp_path / "recorded.wav", tmp_path / "out")
    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    with pytest.raises(InputError, match=r"cannot read the sound file .*cut.wav"):
        edgekit.export(model, tmp_path, tmp_path / "out", sample_rate=8000)
