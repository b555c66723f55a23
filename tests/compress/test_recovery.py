"""Pruning in steps, and learning from the original."""

import numpy as np
import pytest
import torch
from torch import nn

import edgekit
from edgekit import InputError
from edgekit.compress import factorize, prune_channels, stepwise
from edgekit.models import resolve
from edgekit.training import mixture
from edgekit.training.defaults import Regime
from edgekit.training.recovery import Recovery
from support.task_models import TASKS, pictures, task_model

SAMPLES, TEST = pictures(120, 1), pictures(100, 2)


@torch.no_grad()
def worst_error(model, original):
    """Return the largest squared error of an output channel, over that channel's variance."""
    actual, expected = (each(TEST).transpose(0, 1).flatten(1) for each in (model, original))
    return float(((actual - expected).square().mean(1) / expected.var(1)).max())


@pytest.mark.parametrize("task", TASKS)
def test_every_task_comes_nearer_to_its_original_in_its_worst_channel(tmp_path, task):
    model = task_model(task)
    options = {"data": SAMPLES, "val": TEST, "channels": 0.5}
    at_once, tuned = (
        edgekit.prune(model, tmp_path, **options, **more).module for more in ({}, {"steps": 120, "lr": 3e-3})
    )
    assert worst_error(tuned, model) < 0.8 * worst_error(at_once, model)


@pytest.mark.parametrize("kind", ["macs", "parameters"])
def test_steps_reach_the_share_with_training_between_them_and_the_checkpoint_reloads(tmp_path, monkeypatch, kind):
    model, fits, fit = task_model("classifier"), [], stepwise.fit

    def spy(objective, samples, schedule, *arguments, **options):
        fits.append((sum(each.numel() for each in objective.model.parameters()), schedule.steps))
        return fit(objective, samples, schedule.model_copy(update={"steps": 2}), *arguments, **options)

    monkeypatch.setattr(stepwise, "fit", spy)
    result = edgekit.prune(model, tmp_path, data=SAMPLES, val=TEST, align=1, steps=100, **{kind: 0.6})
    sizes, steps = zip(*fits, strict=True)
    assert sizes[0] > sizes[1] > sizes[2] and steps == (15, 15, 70)
    assert 0.3 < getattr(result.after, kind) / getattr(result.before, kind) <= 0.4
    assert all(
        text == f"16 to {len(result.module[int(name)].weight)} channels"
        for name, text in result.steps[0].changed.items()
    )
    torch.testing.assert_close(resolve(model, result.checkpoint).module(TEST), result.module(TEST))
    assert not [*tmp_path.glob("*.resume")]


def with_idle_channels():
    """Its second layer has 24 channels that hardly matter, and its first has none."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Unflatten(1, (4, 8))
    )
    model[4].weight.data[:, torch.randperm(32)[:24]] *= 1e-4
    return model, torch.randn(64, 32)


def test_channels_go_where_they_matter_least_and_hints_follow_them_through_two_steps():
    model, x = with_idle_channels()
    first = prune_channels(model, data=x, macs=0.45, progress=0.5)
    both = first.followed_by(prune_channels(first.module, data=x, macs=1 - 0.55 / first.cost_left))
    assert first.widths["2"][1] > 8 and both.changed == {"2": "32 to 8 channels"}

    def loss(kept_inputs):
        return Recovery(both.module, model, (x,), False, Regime({}), kept_inputs).train()((x,))

    assert loss(both.kept_inputs) < 0.01 < loss({"4": torch.arange(8)})


def test_a_model_for_smaller_images_has_hints_on_its_feature_maps():
    model = task_model("segmenter")
    pooled = nn.Sequential(*model, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    recovery = Recovery(pooled, pooled, (SAMPLES[:2],), True, Regime({}), {}, image_size=(12, 12))
    assert [hint.layer for hint in recovery.hints] == ["3", "6"]


def test_a_large_mean_does_not_hide_a_factorizations_error():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Unflatten(1, (4, 8))), torch.randn(2000, 32) + 5
    with torch.no_grad():
        error = (factorize(model, data=x, error=0.5).module(x) - model(x)).square().mean()
        assert 0 < error < 0.5**2 * 1.5 * model(x).var(0).mean()


def test_unlabelled_samples_join_the_labelled_ones_but_for_copies_and_test_samples(tmp_path, monkeypatch):
    model, mixtures, of = task_model("classifier"), [], mixture.Mixture.of
    monkeypatch.setattr(mixture.Mixture, "of", lambda *arguments: mixtures.append(of(*arguments)) or mixtures[-1])
    labelled = SAMPLES[:20], model(SAMPLES[:20]).argmax(1)
    options = {"data": labelled, "val": TEST, "unlabelled": torch.cat([SAMPLES, TEST[:30]]), "sparsity": 0.5}
    assert np.isfinite(edgekit.prune(model, tmp_path, steps=3, **options).accuracy.kl)
    assert mixtures[0].distinct_samples == 120 and (mixtures[0].samples.labels >= 0).sum() == 40
    with pytest.raises(InputError, match="add --epochs"):
        edgekit.prune(model, tmp_path, **options)
    with pytest.raises(InputError, match="shape"):
        edgekit.prune(model, tmp_path, steps=3, **options | {"unlabelled": SAMPLES[..., :8]})


def test_a_users_model_is_pruned_on_photos_with_its_own_preprocessing(tmp_path):
    model = nn.Sequential(*task_model("mask"))
    model.register_buffer("scale", torch.ones(1).as_strided((1,), (0,)))  # as converters leave their constants
    photos = np.random.default_rng(0).integers(0, 256, (12, 20, 30, 3), np.uint8)
    images = {"input_shape": "3x16x16", "fit": "stretch", "pixel_range": 1, "bgr": True}
    result = edgekit.prune(model, tmp_path, data=photos, sparsity=0.5, steps=2, **images)
    stored = resolve(model, result.checkpoint).preprocessing
    assert (stored.size, stored.resize, stored.mean, stored.bgr) == ((16, 16), None, (0, 0, 0), True)
    assert resolve(model).preprocessing is None
