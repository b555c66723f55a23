"""Networks for images of about 32 pixels, which train in minutes on a CPU."""

from collections import OrderedDict

from torch import Tensor, nn

from edgekit.blocks import ConvNorm, GhostBottleneck, SandGlass, round_channels
from edgekit.models.classifier import Classifier

# channels, repeats, stride
SANDGLASS = ((32, 1, 1), (96, 2, 2), (192, 2, 2))
GHOST = ((32, 1, 1), (64, 2, 2), (128, 2, 2))
RESNET20 = ((16, 3, 1), (32, 3, 2), (64, 3, 2))

Units = list[tuple[int, int, int]]
"""Each block's input channels, output channels and stride."""


def _units(table: tuple[tuple[int, int, int], ...], width: float) -> Units:
    units = []
    before = round_channels(table[0][0] * width, 4)
    for channels, repeats, stride in table:
        after = round_channels(channels * width, 4)
        units += [(before, after, stride)] + [(after, after, 1)] * (repeats - 1)
        before = after
    return units


def _tiny(blocks: list[nn.Module], units: Units, num_classes: int, in_channels: int) -> Classifier:
    # On a CPU, few dense channels are cheaper to train at full size than many depthwise ones.
    stem = nn.Sequential(ConvNorm(in_channels, 16, 3, act=nn.ReLU), ConvNorm(16, units[0][0], 3, 2, act=nn.ReLU))
    return Classifier(stem, blocks, ConvNorm(units[-1][1], 256, act=nn.ReLU), 256, num_classes, dropout=0)


def sandglass_tiny(width: float, num_classes: int, in_channels: int) -> Classifier:
    units = _units(SANDGLASS, width)
    blocks: list[nn.Module] = [
        SandGlass(before, after, stride, reduction=2 if stride == 1 else 1, first_depthwise=stride == 1)
        for before, after, stride in units
    ]
    return _tiny(blocks, units, num_classes, in_channels)


def ghost_tiny(width: float, num_classes: int, in_channels: int) -> Classifier:
    units = _units(GHOST, width)
    blocks: list[nn.Module] = [GhostBottleneck(before, after, 2 * after, stride) for before, after, stride in units]
    return _tiny(blocks, units, num_classes, in_channels)


class _Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(in_channels, out_channels, 3, stride, act=nn.ReLU)
        self.second = ConvNorm(out_channels, out_channels, 3)
        self.shortcut = ConvNorm(in_channels, out_channels, stride=stride) if stride > 1 else nn.Identity()
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.second(self.first(x)) + self.shortcut(x))


def resnet20(width: float, num_classes: int, in_channels: int) -> Classifier:
    """As AdderNet's authors build it, with a batch norm on the logits."""
    units = _units(RESNET20, width)
    stem = ConvNorm(in_channels, units[0][0], 3, act=nn.ReLU)
    model = Classifier(
        stem, [_Residual(*unit) for unit in units], None, units[-1][1], num_classes, dropout=0, bias=False
    )
    model.classifier_norm = nn.BatchNorm1d(num_classes)
    return model


def lenet(width: float, num_classes: int, in_channels: int) -> nn.Sequential:
    """LeNet-5-BN for 28×28 images. Its dense layers are convolutions, so that each can become an adder layer."""
    c1, c2, c3, c4 = (max(1, round(channels * width)) for channels in (6, 16, 120, 84))
    layers = OrderedDict[str, nn.Module](
        conv1=ConvNorm(in_channels, c1, 5, act=nn.ReLU),
        pool1=nn.MaxPool2d(2),
        conv2=ConvNorm(c1, c2, 5, act=nn.ReLU, padding=0),
        pool2=nn.MaxPool2d(2),
        dense1=ConvNorm(c2, c3, 5, act=nn.ReLU, padding=0),
        dense2=ConvNorm(c3, c4, act=nn.ReLU),
        classifier=ConvNorm(c4, num_classes),
        flatten=nn.Flatten(),
    )
    return nn.Sequential(layers)
