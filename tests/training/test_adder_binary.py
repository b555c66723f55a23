import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from edgekit import InputError, models
from edgekit.blocks import AdderConv2d, adder
from edgekit.training import binary_connect, to_adder
from edgekit.training.binary import Binarize


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), ((3, 2), 2, (1, 0)), (1, 2, 0)])
@pytest.mark.parametrize("eta", [None, 0.2])
def test_adder_values_and_gradients_follow_the_formulas(monkeypatch, kernel, stride, padding, eta):
    monkeypatch.setattr(adder, "CPU_CHUNK_ELEMENTS", 500)  # several chunks, the last one short
    layer = AdderConv2d(3, 5, kernel, stride, padding, eta)
    x = torch.randn(2, 3, 7, 6, requires_grad=True)
    y = layer(x)
    upstream = torch.randn_like(y)
    y.backward(upstream)

    geometry = {"kernel_size": kernel, "padding": padding, "stride": stride}
    differences = functional.unfold(x.detach(), **geometry)[:, None] - layer.weight.detach().view(1, 5, -1, 1)  # X − F
    weighted = upstream.flatten(2)[:, :, None]
    for_filters = (weighted * differences).sum((0, 3))
    if eta:
        for_filters *= eta * math.sqrt(layer.weight.numel()) / for_filters.norm()
    for_input = functional.fold((weighted * (-differences).clamp(-1, 1)).sum(1), (7, 6), **geometry)
    torch.testing.assert_close(y.flatten(2), -differences.abs().sum(2))
    torch.testing.assert_close(layer.weight.grad.flatten(1), for_filters)
    torch.testing.assert_close(x.grad, for_input)
    torch.testing.assert_close(torch.export.export(layer, (x.detach(),)).module()(x), y)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_adder_memory_does_not_grow_with_pixels_times_filters_times_kernel():
    layer, x = AdderConv2d(16, 64, 3, padding=1), torch.randn(1, 16, 32, 32, requires_grad=True)
    exported = torch.export.export(layer, (x.detach(),)).module()
    with LargestTensor() as largest:
        layer(x).sum().backward()
        exported(x.detach())
    assert largest.elements <= adder.CPU_CHUNK_ELEMENTS < 32 * 32 * layer.weight.numel() / 30


def test_adder_resnet20_keeps_its_ends_and_the_papers_size():
    model = models.create("resnet20")
    assert len(to_adder(model)) == 20
    assert isinstance(model.stem.conv, nn.Conv2d)
    assert sum(p.numel() for p in model.parameters()) == 272_484
    assert len(to_adder(models.create("lenet"), keep_ends=False)) == 5
    with pytest.raises(InputError, match="followed by batch norm"):
        to_adder(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU()), keep_ends=False)


def test_binary_connect_propagates_signs_and_updates_clipped_real_weights():
    layer = nn.Linear(4, 1, bias=False)
    real = layer.weight
    real.data = torch.tensor([[0.1, -0.2, 0.0, -1.7]])  # the bound is twice the mean magnitude: 1
    x = torch.tensor([[1.0, 2.0, 4.0, 8.0]])
    with binary_connect(layer, keep_ends=False):
        y = layer(x)
        y.backward()
        assert y.item() == 1 - 2 + 4 - 8
        assert torch.equal(real.grad, x)
        torch.testing.assert_close(real.data, torch.tensor([[0.1, -0.2, 0.0, -1.0]]))
    assert type(layer) is nn.Linear
    assert layer.weight.tolist() == [[1, -1, 1, -1]]


def test_stochastic_weights_drift_to_their_bounds_in_training_only():
    model = nn.Linear(50, 4)
    with binary_connect(model, stochastic=True, keep_ends=False):
        model.eval()(torch.zeros(1, 50))
        start = model.weight.clone()
        model(torch.zeros(1, 50))
        assert torch.equal(model.weight, start)
        for _ in range(600):
            model.train()(torch.zeros(1, 50))
    assert torch.equal(model.weight, start.sign() * model.weight.max())


def test_stochastic_binarization_draws_by_the_hard_sigmoid_and_tests_with_real_weights():
    binarize = Binarize(stochastic=True)
    weights = torch.tensor([-2, -0.5, 0, 0.8, 1]).expand(20_000, -1)
    draws = binarize(weights)
    assert set(draws.unique().tolist()) == {-1, 1}
    torch.testing.assert_close((draws > 0).float().mean(0), torch.tensor([0, 0.25, 0.5, 0.9, 1]), atol=0.015, rtol=0)
    assert binarize.eval()(weights) is weights
