import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from typer.testing import CliRunner

import edgekit
from edgekit.cli import create_app
from edgekit.data import Preprocessing, open_data
from edgekit.optimization import accuracy, evaluator
from edgekit.optimization.budget import Budget
from edgekit.optimization.inputs import SearchInputs
from edgekit.optimization.restructuring import Restructurer
from edgekit.optimization.space import SearchSpace
from edgekit.optimization.strategy import CoordinateSearch
from edgekit.quantize.repair.learning import Learning
from edgekit.results.report import Report
from edgekit.results.tradeoff import Structure

IMAGES, LABELS = load_digits(return_X_y=True)
PIXELS = (IMAGES.reshape(-1, 1, 8, 8) * 15).astype(np.uint8).repeat(2, 2).repeat(2, 3)
X = PIXELS / np.float32(255)
CALIB, VAL = X[:400], (X[1400:], LABELS[1400:])


@cache
def model():
    """Most of its weights are in two layers, and it takes any image size."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 96, 5, 2, 2), nn.BatchNorm2d(96)]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 256), nn.ReLU(), nn.Linear(256, 10)]
    net = nn.Sequential(*layers, *head)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for step, batch in enumerate(torch.randint(1400, (150, 32)).numpy()):
        optimizer.zero_grad()
        x = nn.functional.interpolate(torch.tensor(X[batch]), 16 - step % 2 * 2, mode="bicubic", antialias=True)
        nn.functional.cross_entropy(net(x), torch.tensor(LABELS[batch])).backward()
        optimizer.step()
    return net.eval()


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(evaluator, "_TIMING_SECONDS", 0.01)


def stop_after(monkeypatch, count, error):
    """Returns the settings that were built, rather than recalled."""
    built, measure = [], evaluator.CandidateEvaluator._build_and_measure

    def counted(self, setting):
        if len(built) == count:
            raise error
        built.append(setting)
        return measure(self, setting)

    monkeypatch.setattr(evaluator.CandidateEvaluator, "_build_and_measure", counted)
    return built


def spy_on_inputs(monkeypatch):
    seen, create = [], SearchInputs.__init__
    monkeypatch.setattr(SearchInputs, "__init__", lambda self, *given: seen.append(self) or create(self, *given))
    return seen


def chosen(report):
    return report.trade_off.candidates[report.trade_off.chosen]


def rebuilt(out, calib, name):
    edgekit.export(model(), calib, out.parent / "again", recipe=out / "recipe.toml")
    return (out.parent / "again" / name).read_bytes()


def test_a_size_is_met_after_a_kill_and_the_recipe_rebuilds_the_file(tmp_path, monkeypatch):
    out, before = tmp_path / "out", copy.deepcopy(model().state_dict())
    options = {"max_size": "50kB", "max_drop": 5}
    monkeypatch.setattr(Budget, "loses_negligibly", lambda *_: False)  # so that the search outlasts both stops
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first = stop_after(patch, 2, KeyboardInterrupt)
        edgekit.optimize(model(), CALIB, out, **options)
    assert [path.name for path in out.iterdir()] == ["stages"]

    later = stop_after(monkeypatch, 3, evaluator.OutOfTime)
    report = edgekit.optimize(model(), CALIB, out, val=VAL, **options)
    assert report.ok
    assert [each.setting for each in report.trade_off.candidates] == first + later
    assert chosen(report).size_bytes == (out / "model.onnx").stat().st_size <= 50_000
    assert report.files[0].accuracy.samples == len(VAL[0])
    assert any("time ran out" in note for note in report.notes)
    assert Report.model_validate_json((out / "report.json").read_text()) == report
    assert (out / "report.html").read_text().count("expected drop") > len(first + later)
    assert rebuilt(out, CALIB, "model.onnx") == (out / "model.onnx").read_bytes()
    assert all(torch.equal(value, model().state_dict()[key]) for key, value in before.items())


def test_the_best_candidate_is_learned_once_and_the_recipe_rebuilds_it(tmp_path, monkeypatch):
    runs, run = [], Learning._run
    monkeypatch.setattr(Learning, "_run", lambda self, steps: runs.append(steps) or run(self, steps))
    monkeypatch.setattr(SearchSpace, "dimensions_for_size", lambda _: [])
    recipe = edgekit.Recipe(learning_time=20)
    report = edgekit.optimize(model(), CALIB, tmp_path / "out", "tflite", max_size=60_000, recipe=recipe)

    assert report.ok and chosen(report).setting.learned and len(runs) == 1
    assert chosen(report).size_bytes == report.files[0].size_bytes <= 60_000
    assert rebuilt(tmp_path / "out", CALIB, "model.tflite") == (tmp_path / "out" / "model.tflite").read_bytes()


def test_a_tuned_model_never_sees_what_judges_it_and_moves_with_its_recipe(tmp_path, monkeypatch):
    seen = spy_on_inputs(monkeypatch)
    monkeypatch.setattr(evaluator.CandidateEvaluator, "tuning_steps", lambda _, seconds, epochs, after=0: 5 * epochs)
    monkeypatch.setattr("edgekit.jobs.optimize._MIN_SHORT_TUNING_STEPS", 5)
    stop_after(monkeypatch, 4, evaluator.OutOfTime)
    report = edgekit.optimize(model(), CALIB, tmp_path / "out", "tflite", max_size=45_000, train=X[:800], max_drop=10)

    assert report.ok
    assert chosen(report).setting.structure.steps > 0
    (inputs,) = seen
    splits, held_out = inputs.splits(None), inputs.training.held_out
    assert len(splits.validation) + len(held_out) == 800 // 5
    assert not set(held_out.fingerprints()) & set(open_data(CALIB).fingerprints())
    assert inputs.training.mixture.distinct_samples == 800 - len(splits.test) - len(splits.validation) - len(held_out)
    assert report.files[0].accuracy.samples == len(splits.test)
    assert report.reference.size_bytes == sum(parameter.nbytes for parameter in model().parameters())
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert rebuilt(moved, CALIB, "model.tflite") == (moved / "model.tflite").read_bytes()


def test_unlabelled_samples_score_what_to_prune_and_none_counts_twice(tmp_path, monkeypatch):
    scored, choose = [], Restructurer._scoring_samples

    def stopping(self, module, side):
        scored.extend(choose(self, module, side).batches(1))
        raise KeyboardInterrupt

    monkeypatch.setattr(Restructurer, "_scoring_samples", stopping)
    with pytest.raises(KeyboardInterrupt):
        edgekit.optimize(model(), X[:50], tmp_path, "tflite", max_size=45_000, train=X[:50], unlabelled=X[50:600])
    row_of = {sample.tobytes(): row for row, sample in enumerate(X)}
    rows = [row_of[sample.numpy().tobytes()] for (sample,) in scored]
    assert len(set(rows)) == len(rows) == 30 + 128 and sum(row < 50 for row in rows) == 30


def test_no_time_is_kept_for_fine_tuning_until_there_is_a_model_to_tune(tmp_path, monkeypatch):
    monkeypatch.setattr("edgekit.jobs.optimize._LONG_TUNING_SHARE", 1)
    monkeypatch.setattr(CoordinateSearch, "fine_tune_best", lambda *_: None)
    options = {"max_size": 45_000, "train": CALIB[:60], "fast": True, "time": "1h"}
    report = edgekit.optimize(model(), CALIB[:60], tmp_path, "tflite", **options)
    assert [each.setting.structure != Structure() for each in report.trade_off.candidates] == [False, False, True]


def test_a_class_that_only_the_training_data_has_is_not_lost_unseen(tmp_path, monkeypatch):
    compress = Restructurer._compressed

    def forgetting_zeros(self, structure, snapshots):
        module = compress(self, structure, snapshots)
        module[-1].weight.data[0], module[-1].bias.data[0] = 0, -10
        return module

    monkeypatch.setattr(Restructurer, "_compressed", forgetting_zeros)
    monkeypatch.setattr(CoordinateSearch, "fine_tune_best", lambda *_: None)
    stop_after(monkeypatch, 3, evaluator.OutOfTime)
    without_zeros, train = CALIB[LABELS[:400] != 0], (X[400:900], LABELS[400:900])
    report = edgekit.optimize(model(), without_zeros, tmp_path, "tflite", max_size=45_000, train=train, max_drop=5)

    assert chosen(report).setting.structure != Structure()
    assert report.files[0].accuracy.drop < 5 < chosen(report).drop
    assert "more than the 5 allowed, on 100 samples that were held out of --train" in report.failures[0]


@pytest.mark.parametrize("calib", [PIXELS[:300], (PIXELS[300:900], LABELS[300:900])], ids=["the same", "labelled"])
def test_no_more_is_held_out_where_the_calibration_samples_stand_for_the_training_data(tmp_path, monkeypatch, calib):
    seen = spy_on_inputs(monkeypatch)
    stop_after(monkeypatch, 0, KeyboardInterrupt)
    options = {"train": (PIXELS[:300], LABELS[:300]), "preprocessing": Preprocessing.unit_range(1, 16, 16)}
    with pytest.raises(KeyboardInterrupt):
        edgekit.optimize(model(), calib, tmp_path, max_size=45_000, **options)
    assert seen[0].training.held_out is None


def test_samples_of_val_choose_nothing_even_if_the_training_data_has_them(tmp_path, monkeypatch):
    seen = spy_on_inputs(monkeypatch)
    stop_after(monkeypatch, 0, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        edgekit.optimize(model(), CALIB, tmp_path, max_size=45_000, train=X[1000:], val=VAL)
    training = seen[0].training
    assert len(training.held_out) == len(X[1000:]) // 5
    assert not set(training.held_out.fingerprints()) & set(open_data(VAL).fingerprints())
    assert training.mixture.distinct_samples == 400 - len(training.held_out) + len(seen[0].splits(None).calibration)


def test_held_out_training_samples_are_judged_at_each_input_size(tmp_path, monkeypatch):
    seen = spy_on_inputs(monkeypatch)
    stop_after(monkeypatch, 0, KeyboardInterrupt)
    options = {"train": (PIXELS[300:400], LABELS[300:400]), "preprocessing": Preprocessing.unit_range(1, 16, 16)}
    with pytest.raises(KeyboardInterrupt):
        edgekit.optimize(model(), PIXELS[:100], tmp_path, max_drop=5, min_input_size=14, **options)
    own, smaller = (seen[0].training_validation.at(side).take(slice(None)) for side in (None, 14))
    assert smaller.inputs[0].shape == (20, 1, 14, 14) and set(smaller.labels) == set(range(10))
    np.testing.assert_allclose(smaller.inputs[0].mean((1, 2, 3)), own.inputs[0].mean((1, 2, 3)), atol=0.01)


@pytest.mark.parametrize(("gain", "is_noted"), [(0.3, False), (30, True)])
def test_the_report_says_when_the_samples_are_too_easy_to_show_a_drop(tmp_path, gain, is_noted):
    torch.manual_seed(0)
    linear = nn.Linear(4, 4, bias=False)
    nn.init.eye_(linear.weight).data *= gain
    samples = (torch.eye(4).repeat(10, 1) + 0.05 * torch.randn(40, 4)).numpy()
    report = edgekit.optimize(linear, samples, tmp_path, max_size="1MB", max_drop=5)
    assert any("is sure of nearly all" in note for note in report.notes) == is_noted


@pytest.mark.parametrize(("gain", "held_out"), [(0.3, 0), (30, 40)])
def test_new_samples_rank_the_candidates_where_the_own_ones_are_too_easy(tmp_path, monkeypatch, gain, held_out):
    seen, measure = spy_on_inputs(monkeypatch), accuracy.measure_on_split

    def ruined_on_the_unlabelled(inputs, setting, path, split):
        ruin = {"error": 8, "drop": 90, "faults": ["collapsed"]} if split.only_ranks else {}
        return measure(inputs, setting, path, split).model_copy(update=ruin)

    monkeypatch.setattr(accuracy, "measure_on_split", ruined_on_the_unlabelled)
    torch.manual_seed(0)
    linear = nn.Linear(4, 4, bias=False)
    nn.init.eye_(linear.weight).data *= gain
    own, others = (torch.eye(4).repeat(10, 1) + 0.05 * torch.randn(40, 4)).numpy(), torch.rand(200, 4).numpy()
    report = edgekit.optimize(linear, own, tmp_path, max_size="1MB", max_drop=5, train=own, unlabelled=others)

    assert seen[0].training.mixture.distinct_samples == 24 + 200 - held_out
    assert chosen(report).error == pytest.approx(4 if held_out else 0, abs=0.1)
    assert report.ok and chosen(report).drop < 5 and not chosen(report).faults


def test_a_smaller_input_is_judged_against_the_original_at_its_own_size(tmp_path, monkeypatch):
    """Latency is replaced by the input's area, on a made-up machine that is mostly busy."""
    measure = evaluator.CandidateEvaluator._build_and_measure

    def by_area(self, setting):
        if setting.structure not in (Structure(), Structure(side=14)):
            raise evaluator.OutOfTime
        busy = 1 if setting.precision == "fastest" else 2
        return measure(self, setting).model_copy(
            update={"times_ms": (busy * (setting.structure.side or 16) ** 2, busy * 16**2)}
        )

    monkeypatch.setattr(evaluator.CandidateEvaluator, "_build_and_measure", by_area)
    own, val = Preprocessing.unit_range(1, 16, 16), (PIXELS[1400:], LABELS[1400:])
    options = {"preprocessing": own, "min_input_size": 14, "max_latency": 220, "max_drop": 60, "val": val}
    report = edgekit.optimize(model(), PIXELS[:200], tmp_path / "out", **options)

    assert edgekit.load(tmp_path / "out" / "model.onnx").manifest.inputs[0].shape[1:] == (1, 14, 14)
    assert json.loads((tmp_path / "out" / "preprocessing.json").read_text())["size"] == [14, 14]
    right = model()(torch.tensor(VAL[0])).argmax(1).numpy() == VAL[1]
    assert report.reference.accuracy.top1 == pytest.approx(100 * right.mean())
    assert rebuilt(tmp_path / "out", PIXELS[:200], "model.onnx") == (tmp_path / "out" / "model.onnx").read_bytes()


@pytest.mark.parametrize("budget", [["--max-size", "1kB"], ["--max-latency", "0.01us"]])
def test_an_impossible_budget_exits_with_1_and_shows_the_nearest(tmp_path, budget):
    edgekit.export(model(), CALIB[:20], tmp_path / "float", "onnx", precision="float32")
    np.save(tmp_path / "calib.npy", CALIB[:100])
    arguments = [tmp_path / "float" / "model.onnx", "--calib", tmp_path / "calib.npy", "-o", tmp_path / "out", *budget]
    result = CliRunner().invoke(create_app(), ["optimize", *map(str, arguments)])
    assert result.exit_code == 1
    assert "more than the" in result.stdout
    assert "this is the nearest" in " ".join(result.stdout.split())
    assert (tmp_path / "out" / "model.onnx").exists()


def test_batches_of_differing_lengths_get_fewer_bits_and_no_pruning(tmp_path, monkeypatch):
    built, random = stop_after(monkeypatch, None, None), np.random.default_rng(0)
    batches = [random.standard_normal((4, length, 128), np.float32) for length in range(4, 12)]
    report = edgekit.optimize(nn.Linear(128, 256), batches, tmp_path, max_size="28kB")
    assert report.files[0].size_bytes <= 28_000
    assert len(built) > 1 and all(setting.structure == Structure() for setting in built)


def test_with_only_a_metric_and_a_drop_the_file_gets_smaller(tmp_path, monkeypatch):
    def top1(run):
        return 100 * float((run(X[1000:1200]).argmax(1) == LABELS[1000:1200]).mean())

    stop_after(monkeypatch, 3, evaluator.OutOfTime)
    report = edgekit.optimize(model(), iter(np.split(CALIB, 10)), tmp_path, max_drop=3, metric=top1)
    assert report.ok
    assert report.files[0].size_bytes < 0.8 * report.trade_off.candidates[0].size_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a budget"),
        ({"max_drop": 1, "goal": "accuracy"}, "give a budget"),
        ({"max_drop": 1, "goal": "beauty"}, "the goal is"),
        ({"max_size": "2 floppies"}, "--max-size"),
        ({"max_size": "1MB", "to": "onnx,tflite"}, "one format"),
        ({"max_ram": "1MB", "to": "onnx"}, "ONNX Runtime lacks"),
        ({"max_size": "1MB", "accelerator": "ethos-u", "to": "onnx"}, "give --to tflite"),
        ({"max_size": "1MB", "accelerator": "abacus"}, "unknown accelerator"),
        ({"max_size": "1MB", "to": "coreml"}, "coreml"),
        ({"max_size": "1MB", "min_input_size": 8}, "needs images"),
        ({"max_size": "1MB", "train": X[:50, :, :8]}, "shape"),
        ({"max_size": "1MB", "train": CALIB[:1]}, "nothing to train on"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(edgekit.InputError, match=message):
        edgekit.optimize(model(), CALIB, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_fewer_channels_bring_the_arena_within_its_budget(tmp_path, monkeypatch):
    runtime = pytest.importorskip("tflite_micro").runtime
    np.save(tmp_path / "calib.npy", CALIB[:100])
    optimize = edgekit.optimize
    monkeypatch.setattr(edgekit, "optimize", lambda **options: optimize(**options | {"model": model()}))
    options = ["--accelerator=tflite-micro", "--input=int8", "--max-ram=8.1kB", "--max-drop=50", "--fast", "--json"]
    arguments = ["optimize", "digits", "--calib", f"{tmp_path}/calib.npy", "-o", f"{tmp_path}/out", *options]
    report = Report.model_validate_json(CliRunner().invoke(create_app(), arguments, catch_exceptions=False).stdout)

    first, chosen = (report.trade_off.candidates[index] for index in (0, report.trade_off.chosen))
    assert report.ok and chosen.setting.structure.channels > 0
    assert first.arena_bytes > 8100 >= chosen.arena_bytes == report.files[0].arena_bytes
    runtime.Interpreter.from_file(str(tmp_path / "out/model.tflite"), arena_size=8100)
    assert (tmp_path / "out/microcontroller/model_data.c").exists()
    assert "Error against arena (kB)" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_drop_means_nothing_for_a_model_without_classes(tmp_path):
    with pytest.raises(edgekit.InputError, match="no classifier"):
        edgekit.optimize(nn.Conv2d(1, 2, 3), CALIB[:20], tmp_path, max_drop=1)


def test_its_own_checkpoint_is_never_overwritten(tmp_path):
    with pytest.raises(edgekit.InputError, match="overwritten"):
        edgekit.optimize(model(), CALIB, tmp_path, max_size="1MB", weights=tmp_path / "optimized.safetensors")
