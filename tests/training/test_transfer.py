"""Fine-tuning on little data: the linear probe, what is frozen, unequal classes, and the page."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import edgekit
from edgekit import InputError, models
from edgekit.data import open_data
from edgekit.models.card import update_card
from edgekit.options.shared import ScheduleOptions
from edgekit.training import Samples, Schedule
from edgekit.training.defaults import fine_tuning_regime, schedule_for
from edgekit.training.freezing import early_layers
from edgekit.training.probe import LinearProbe, _by_turns
from edgekit.training.samples import JoinedSamples

X, DIGITS = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32)


@cache
def pretrained():
    """It knows the digits 0 to 4."""
    torch.manual_seed(0)
    hidden = [nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 48), nn.BatchNorm1d(48), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(48, 5))
    x, y = torch.tensor(X[DIGITS < 5]), torch.tensor(DIGITS[DIGITS < 5])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def task(counts):
    """Return training data with these numbers of the digits from 5 on, and 70 others of each to test on."""
    rows = [np.random.default_rng(0).permutation(np.flatnonzero(5 + k == DIGITS)) for k in range(len(counts))]
    training = np.concatenate([each[70 : 70 + count] for each, count in zip(rows, counts, strict=True)])
    test = np.concatenate([each[:70] for each in rows])
    return (X[training], DIGITS[training] - 5), (X[test], DIGITS[test] - 5)


def unchanged(result):
    before, after = pretrained().state_dict(), result.module.state_dict()
    return {name for name in before if before[name].shape == after[name].shape and before[name].equal(after[name])}


@pytest.mark.parametrize("classes", [2, 4])
def test_few_samples_do_as_well_as_logistic_regression_and_change_little(tmp_path, classes):
    data, val = task([15] * classes)
    result = edgekit.train(pretrained(), data, tmp_path, val=val)
    features = [pretrained()[:-1](torch.tensor(x)).detach() for x in (data[0], val[0])]
    assert result.val_top1 >= 100 * LogisticRegression().fit(features[0], data[1]).score(features[1], val[1]) - 1
    assert result.transfer.refitted and not result.transfer.kept_probe
    assert result.frozen == ["0", "1"]
    assert {"0.weight", "1.weight", "4.running_var"} <= unchanged(result) and "3.weight" not in unchanged(result)
    assert all(parameter.requires_grad for parameter in result.module.parameters())
    assert not any(layer._forward_pre_hooks for layer in result.module.modules())


@pytest.mark.parametrize("holdout", [{}, {"holdout": 0.5}])
def test_a_ruinous_learning_rate_gives_the_probe_of_all_the_samples(tmp_path, holdout):
    data, val = task([60] * 4)
    result = edgekit.train(pretrained(), data, tmp_path, val=val, lr=30, epochs=2, **holdout)
    assert result.transfer.kept_probe and result.transfer.fine_tuned_score < result.transfer.probe_score
    assert result.holdout_top1 == result.transfer.probe_score
    assert unchanged(result) == {name for name in pretrained().state_dict() if not name.startswith("6.")}

    expected = copy.deepcopy(result.module)
    probe = LinearProbe(expected, "6")
    probe.fit(*probe.read(Samples(open_data(data))), np.ones(4))
    torch.testing.assert_close(result.module[6].weight, expected[6].weight, atol=0.01, rtol=0.01)


def test_freeze_names_what_stays(tmp_path):
    data, _ = task([15] * 3)
    result = edgekit.train(pretrained(), data, tmp_path / "some", freeze="[34]", holdout=0)
    assert "3.weight" in unchanged(result) and "0.weight" not in unchanged(result)
    assert edgekit.train(pretrained(), data, tmp_path / "none", freeze=["none"], holdout=0).frozen == []
    for options, message in (({"freeze": "*"}, "is new"), ({"freeze": "stem"}, "no module")):
        with pytest.raises(InputError, match=message):
            edgekit.train(pretrained(), data, tmp_path, **options)


def test_a_frozen_batch_norm_keeps_its_statistics_where_the_others_learn(tmp_path):
    data = X[:200].reshape(-1, 1, 8, 8).repeat(4, 2).repeat(4, 3)[..., :28, :28], DIGITS[:200]
    trained = edgekit.train("lenet", data, tmp_path, freeze="conv1", steps=2).module
    assert not trained.conv1.norm.running_mean.any() and trained.conv2.norm.running_mean.any()


def test_a_rare_class_is_recalled_unless_balance_is_off(tmp_path):
    data, val = task([100, 100, 100, 6])
    balanced, plain = (
        edgekit.train(pretrained(), data, tmp_path / str(balance), val=val, balance=balance)
        for balance in (True, False)
    )
    assert (balanced.metric, plain.metric) == ("mean recall", "top-1")
    assert balanced.val_recalls[3].recall > plain.val_recalls[3].recall + 10
    answers = balanced.module(torch.tensor(val[0])).argmax(1).numpy()
    assert balanced.val_recalls[3].recall == pytest.approx(100 * (answers[val[1] == 3] == 3).mean())


def test_a_class_with_one_sample_is_learned_even_if_that_was_held_out(tmp_path):
    data, _ = task([3, 3, 1])
    for seed in range(4):
        result = edgekit.train(pretrained(), data, tmp_path / str(seed), seed=seed, steps=2)
        assert result.module(torch.tensor(data[0][-1:])).argmax() == 2


def test_as_many_classes_with_other_names_get_a_new_last_layer_and_stay_text_in_the_page(tmp_path):
    model = copy.deepcopy(pretrained())
    update_card(model, labels=list("abcde"))
    data, val = task([15] * 5)
    names = ["<script>", "six", "seven", "eight", "nine"]
    result = edgekit.train(model, data, tmp_path, val=val, labels=names)
    assert result.transfer and result.val_top1 > 75
    page = result.page.read_text("utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert page.count("<svg") == 2 and page.count("<circle") == 2 * len(result.history.records) - 1


def test_a_model_whose_last_layer_does_not_give_its_output_is_trained_whole(tmp_path):
    model = nn.Sequential(*copy.deepcopy(pretrained()), nn.LogSoftmax(1))
    result = edgekit.train(model, task([15] * 3)[0], tmp_path, steps=2)
    assert result.transfer is None and not result.frozen


def test_only_a_model_that_knows_the_classes_is_treated_gently(tmp_path):
    torch.manual_seed(0)
    data, untrained = (X[DIGITS < 5], DIGITS[DIGITS < 5]), nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 5))
    assert edgekit.train(pretrained(), data, tmp_path / "trained", steps=2).frozen
    assert not edgekit.train(untrained, data, tmp_path / "random", steps=2).frozen


def test_early_layers_go_by_the_order_of_running():
    class Reordered(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 1)
            self.first, self.position = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

        def forward(self, x):
            x = self.first(x + self.position)
            return self.last(self.attention(x, x, x)[0])

    assert early_layers(Reordered(), (torch.ones(2, 4),), 0.5) == {"", "first"}


@pytest.mark.parametrize("options", [ScheduleOptions(lr=1e-4), ScheduleOptions(optimizer="sgd")])
def test_a_users_own_rate_is_absolute_and_freezes_nothing(options):
    regime = fine_tuning_regime(100, options)
    assert not schedule_for(range(100), regime.schedule, options).relative_lr and not regime.frozen_share


def test_a_relative_rate_follows_each_tensors_magnitude():
    layer = models.create("lenet").conv1.conv
    layer.weight.data.fill_(-3)
    (group,) = Schedule(relative_lr=True).create_optimizer(layer).param_groups
    assert group["lr_scale"] == pytest.approx(3)


@pytest.mark.parametrize("seed", range(5))
def test_a_draw_by_turns_and_joined_samples_keep_each_row_with_its_label(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(4, 50, p=[0.7, 0.1, 0.1, 0.1])
    rows = _by_turns(labels)
    assert sorted(rows) == [*range(50)] and set(labels[rows[: len(set(labels))]]) == set(labels)

    joined = JoinedSamples([Samples(open_data((X[:50], labels))), Samples(open_data(X[50:80]))])
    rows = random.permutation(80)[:20]
    (x,), y = joined.take(rows, torch.device("cpu"))
    assert np.array_equal(x, X[rows]) and np.array_equal(y, np.r_[labels, [-100] * 30][rows])
