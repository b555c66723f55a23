import numpy as np
import pytest
import torch

from edgekit import InputError
from edgekit.architecture import Architecture, Stage
from edgekit.budgets import quantities
from edgekit.budgets.journal import Journal
from edgekit.compress.calibration import CalibrationSamples
from edgekit.data import Batch
from edgekit.models import load_checkpoint, save_checkpoint
from edgekit.models.card import Origin
from edgekit.models.searched import BLOCKS, build_network
from edgekit.models.source import build_from_origin
from edgekit.nas import netadapt
from edgekit.nas.latency import LatencyPredictor, count_features, leave_one_out_errors
from edgekit.nas.space import ArchitectureSpace, create_study, fit_width, scale_width
from edgekit.optimization.drop import expected_drop
from edgekit.tasks.classification import ClassificationMeter


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (quantities.size_bytes, "2MB", 2_000_000),
        (quantities.size_bytes, " 2.9 mb", 2_900_000),
        (quantities.size_bytes, "1MiB", 1_048_576),
        (quantities.size_bytes, "1500", 1500),
        (quantities.latency_ms, "250µs", 0.25),
        (quantities.latency_ms, ".5ms", 0.5),
        (quantities.latency_ms, 3, 3),
        (quantities.seconds, "1.5h", 5400),
        (quantities.seconds, "10m", 600),
    ],
)
def test_budgets_are_read_as_people_write_them(read, text, value):
    assert read(text) == value


@pytest.mark.parametrize("read", [quantities.latency_ms, quantities.seconds])
@pytest.mark.parametrize("text", ["5", "fast", "-1s", "0s", "1,5s", "", float("nan")])
def test_a_budget_without_a_unit_or_a_size_is_refused(read, text):
    with pytest.raises(InputError, match="--"):
        read(text)


def test_a_stage_is_done_once_for_one_identity_and_again_if_damaged(tmp_path):
    calls = []

    def recall(identity):
        return Journal(tmp_path, identity).recall("stage", 1, int, lambda: calls.append(identity) or len(calls))

    assert [recall("a"), recall("a"), recall("b")] == [1, 1, 2]
    Journal(tmp_path, "a").path("stage", 1, ".json").write_text("{")
    assert recall("a") == 3


def test_the_expected_drop_is_the_reported_one_with_less_noise():
    random = np.random.default_rng(0)
    reference = 3 * random.standard_normal((8000, 20))
    scores = 0.9 * reference + 0.4 * random.standard_normal(reference.shape)

    def reported(rows):
        tally = ClassificationMeter()
        tally.add(Batch((), None, [""] * len(reference[rows])), reference[rows], scores[rows])
        return tally.result().drop

    parts = [slice(start, start + 50) for start in range(0, 8000, 50)]
    expected, spread = np.array([expected_drop(reference[rows], scores[rows], None, 50) for rows in parts]).T
    counted = np.array([reported(rows) for rows in parts])
    assert expected.mean() == pytest.approx(reported(slice(None)), rel=0.15)
    assert expected.std() < 0.7 * counted.std()
    assert spread.mean() == pytest.approx(counted.std(), rel=0.25)


def test_samples_that_were_trained_on_do_not_hide_the_drop():
    random = np.random.default_rng(0)
    new = 3 * random.standard_normal((2000, 5))
    trained_on = new + 5 * (new == new.max(1, keepdims=True))
    noise = random.standard_normal(new.shape)
    assert (trained_on.argmax(1) != (trained_on + noise).argmax(1)).mean() < 0.001

    drop_on_new = expected_drop(new, new + noise, None, 50)[0]
    assert drop_on_new / 4 < expected_drop(trained_on, trained_on + noise, None, 50)[0] < drop_on_new
    assert expected_drop(trained_on, trained_on + 0.05 * noise, None, 50)[0] < 0.05


def test_a_collapse_is_expected_to_drop_and_enough_labels_are_counted():
    random = np.random.default_rng(0)
    reference = 8 * random.standard_normal((400, 100))
    assert expected_drop(reference, random.permutation(reference), None, 50)[0] > 60
    labels, scores = reference.argmax(1), reference.copy()
    scores[:40] *= -1
    assert expected_drop(reference, scores, labels, 400)[0] == 10


def architectures(count, shape=(1, 16, 16)):
    study = create_study(0, random=True)
    return [ArchitectureSpace(shape, 5).suggest(study.ask()) for _ in range(count)]


def create(architecture):
    return build_from_origin(Origin(model="searched", architecture=architecture), pretrained=False).eval()


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 37, 50), (3, 96, 96)])
def test_every_architecture_runs_at_any_width(shape):
    for architecture in [ArchitectureSpace(shape, 5).smallest(), *architectures(6, shape)]:
        for width in (0.125, 0.7):
            assert create(scale_width(architecture, width))(torch.zeros(2, *shape)).shape == (2, 5)


def test_the_width_is_the_largest_within_the_limit():
    def parameters(architecture):
        return sum(parameter.numel() for parameter in build_network(architecture).parameters())

    for architecture in architectures(3):
        assert 0.7 * 200_000 < parameters(fit_width(architecture, parameters, 200_000)) <= 200_000


def test_the_predictor_recovers_coefficients_and_owns_up_to_noise():
    networks = [count_features(create(architecture), (1, 16, 16)) for architecture in architectures(50)]
    coefficients = {"calls": 0.01, "pointwise MACs": 2e-8, "depthwise 5 values": 9e-6, "hardswish layers": 3e-3}
    times = [LatencyPredictor(coefficients_ms=coefficients)(features) for features in networks]
    predict = LatencyPredictor.fit(networks[:40], times[:40])
    assert [predict(features) for features in networks[40:]] == pytest.approx(times[40:], rel=0.06)
    shuffled = np.random.default_rng(0).permutation(times[:20])
    assert np.abs(leave_one_out_errors(networks[:20], list(shuffled))).mean() > 0.15


@pytest.mark.parametrize("block", BLOCKS)
def test_each_kind_of_block_can_be_trimmed_and_stored(block, tmp_path):
    stages = (Stage(block=block, channels=16, depth=0, stride=1), Stage(block=block, channels=64, depth=2, stride=2))
    module = create(Architecture(in_channels=1, classes=5, stages=stages, head=32))
    x = torch.randn(8, 1, 8, 8)

    def size(model):
        return sum(parameter.numel() for parameter in model.parameters())

    whole = netadapt.Proposal(module, "", 0, size(module))
    proposals = {
        proposal.part: proposal
        for proposal in netadapt.proposals(whole, 0.05 * size(module), CalibrationSamples(module, x), size, size)
    }
    assert {"blocks.1", "all of blocks.1.1", "head"} <= proposals.keys()
    for proposal in proposals.values():
        assert proposal.latency_ms == size(proposal.module) < size(module)
        assert torch.equal(load_checkpoint(save_checkpoint(proposal.module, tmp_path))(x), proposal.module(x))
