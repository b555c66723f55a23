"""The pieces that the other blocks are made of."""

from collections.abc import Callable

from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def round_channels(channels: float, multiple: int = 8) -> int:
    """The nearest multiple, or the next one up where that would lose more than 10%."""
    nearest = max(multiple, int(channels / multiple + 0.5) * multiple)
    return nearest + multiple if nearest < 0.9 * channels else nearest


class ConvNorm(nn.Sequential):
    """Convolution, batch norm and an optional activation. Padding keeps the size unless it is given."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        act: Activation | None = None,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        padding = kernel // 2 if padding is None else padding
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        if act:
            self.act = act()


def depthwise(channels: int, kernel: int = 3, stride: int = 1, act: Activation | None = None) -> ConvNorm:
    return ConvNorm(channels, channels, kernel, stride, groups=channels, act=act)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate computed from all channels' means (Hu et al., 2018)."""

    def __init__(self, channels: int, squeezed: int | None = None, gate: Activation = nn.Hardsigmoid) -> None:
        super().__init__()
        squeezed = squeezed or round_channels(channels / 4)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.reduce = nn.Conv2d(channels, squeezed, 1)
        self.act = nn.ReLU()
        self.expand = nn.Conv2d(squeezed, channels, 1)
        self.gate = gate()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(self.expand(self.act(self.reduce(self.pool(x)))))
