import pytest
import torch
from torch import nn

from edgekit import InputError, blocks, models
from edgekit.compress import prune_channels
from edgekit.compress.channel_scores import magnitude_scores
from edgekit.compress.channel_selection import masked_copy, select_channels
from edgekit.compress.layers import weighted_layers
from edgekit.compress.tracing import ChannelTrace
from edgekit.models.zoo import IMAGENET_MODELS

SHAPE = (3, 8, 8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def framed(width, *middle, last=None):
    """Between a stem and a classifier, with batch norms that all differ."""
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * (last or width), 24), nn.ReLU(), nn.Linear(24, 5)]
    model = nn.Sequential(blocks.ConvNorm(3, width, act=nn.ReLU), *middle, *head)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, std=0.3)
    return models.settle(model, [torch.randn(16, *SHAPE)])


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def timm_ghost():
    from timm.models.ghostnet import GhostModule

    return framed(16, GhostModule(16, 31), last=31)


CASES = {
    "inverted residual": lambda: framed(16, blocks.InvertedResidual(16, 16, 48, squeeze_excite=True)),
    "sandglass": lambda: framed(48, blocks.SandGlass(48, 48)),
    "ghost": lambda: framed(16, blocks.GhostBottleneck(16, 16, 32, squeeze_excite=True)),
    "ghost slice": lambda: framed(16, blocks.GhostModule(16, 31), last=31),
    "timm ghost slice": timm_ghost,
    "grouped": lambda: framed(16, blocks.ConvNorm(16, 32, 3, groups=4), nn.PReLU(32), last=32),
    "shuffle v1": lambda: framed(24, blocks.ShuffleUnitV1(24, 72, 2), blocks.ShuffleUnitV1(72, 72), last=72),
    "shuffle v2": lambda: framed(
        8, blocks.ShuffleUnitV2(8, 64, 2), *(blocks.ShuffleUnitV2(64, 64) for _ in range(3)), last=64
    ),
    "concat": lambda: framed(16, Lambda(lambda x, conv: torch.cat([x, conv(x)], 1), nn.Conv2d(16, 8, 1)), last=24),
}


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_d1_removing_channels_that_contribute_nothing_keeps_outputs(case, with_data):
    model, x = CASES[case](), torch.randn(32, *SHAPE)
    # Draw half of the channels at random, and let no layer read them.
    couplings = ChannelTrace(model, (x[:1],)).couplings()
    prunable = [coupling for coupling in couplings if not coupling.fixed_because]
    widths = {name: width // 2 for coupling in prunable for name, width in coupling.widths.items()}
    scores = {key: torch.rand(len(values)).tolist() for key, values in magnitude_scores(model).items()}
    silenced = masked_copy(model, select_channels(model, (x[:1],), couplings, widths, scores), {})

    result = prune_channels(silenced, 0.5, x if with_data else None, align=1, input_shape=SHAPE)
    assert list(result.skipped.values()) == ["they are an output of the model"]
    assert count(result.module) < 0.45 * count(model)
    assert silenced(x).std(0).min() > 1e-3
    torch.testing.assert_close(result.module(x), silenced(x), atol=1e-4, rtol=1e-4)


def test_the_surveys_neuron_rule_takes_a_row_and_the_next_layers_column():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    matrix = torch.tensor([[0.3, 0.4, 0.2, 0.01], [0.01, 0.02, 0.4, 0.7], [0.2, 0.3, 0.1, 0.5], [0.6, 0.9, 0.8, 0.01]])
    model[0].weight.data, model[2].weight.data = matrix.clone(), matrix.clone()
    pruned = prune_channels(model, 0.25, align=1, input_shape=(4,)).module
    assert torch.equal(pruned[0].weight, matrix[1:])
    assert torch.equal(pruned[2].weight, matrix[:, 1:])


def test_b5_widths_stay_aligned():
    model = framed(16, blocks.InvertedResidual(16, 16, 96))
    assert prune_channels(model, 0.3, input_shape=SHAPE).module[1].depthwise.conv.groups == 64
    assert prune_channels(model, 0.3, align=1, input_shape=SHAPE).module[1].depthwise.conv.groups == 67


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.softmax(1), "they reach `softmax`"),
        (lambda x: x / x.mean(1, keepdim=True), "they reach `mean`"),
        (lambda x: x * torch.arange(16.0)[:, None, None], "they are tied to the model's input or to a constant"),
        (lambda x: x.view(len(x), 16, 8, 8), "the model's code depends on their number"),
        (lambda x: x / x.shape[1], "the model's code depends on their number"),
    ],
)
def test_d1_what_cannot_be_pruned_is_listed_with_a_reason(function, reason):
    result = prune_channels(framed(16, Lambda(function), nn.Conv2d(16, 16, 1)), 0.5, input_shape=SHAPE)
    assert result.skipped["0.conv"] == reason
    assert result.changed["2"] == "16 to 8 channels"


def test_data_recovers_much_of_the_loss():
    model, x = CASES["inverted residual"](), torch.randn(128, *SHAPE)
    blind, refitted = (prune_channels(model, 0.3, data, input_shape=SHAPE).module for data in (None, x[:96]))
    assert (refitted(x[96:]) - model(x[96:])).norm() < 0.5 * (blind(x[96:]) - model(x[96:])).norm()


def test_a_classifier_that_is_sure_of_every_sample_loses_the_same_channels():
    model, x = CASES["inverted residual"](), torch.randn(64, *SHAPE)
    unsure = prune_channels(model, 0.5, x).module
    model[-1].bias.data[0] += 200
    sure = prune_channels(model, 0.5, x).module
    assert sure[0].conv.out_channels == 8
    assert torch.equal(sure[0].conv.weight, unsure[0].conv.weight)


def test_an_impossible_share_of_macs_is_refused():
    with pytest.raises(InputError, match="at most"):
        prune_channels(framed(16), macs=0.95, input_shape=SHAPE)


@pytest.mark.parametrize("name", IMAGENET_MODELS)
def test_every_zoo_model_loses_half_its_macs(name):
    x = torch.randn(4, 3, 40, 40)
    model = models.settle(models.create(name, pretrained=False, num_classes=10), [x])
    result = prune_channels(model, macs=0.5, input_shape=(3, 40, 40))
    before, after = (sum(ChannelTrace(each, (x[:1],)).macs.values()) for each in (model, result.module))
    assert 0.45 < after / before <= 0.5
    assert all(len(weighted_layers(result.module)[layer].weight) % 8 == 0 for layer in result.changed)
    assert "the model's code depends on their number" not in result.skipped.values()
