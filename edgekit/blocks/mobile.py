"""The blocks of MobileNet V1, V2 and V3."""

from torch import Tensor, nn

from edgekit.blocks.basic import Activation, ConvNorm, SqueezeExcite, depthwise


class DepthwiseSeparable(nn.Sequential):
    """A depthwise and a 1×1 convolution, each with batch norm and activation (Howard et al., 2017)."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, kernel: int = 3, act: Activation = nn.ReLU6
    ) -> None:
        super().__init__()
        self.depthwise = depthwise(in_channels, kernel, stride, act)
        self.project = ConvNorm(in_channels, out_channels, act=act)


class InvertedResidual(nn.Module):
    """Expand to `hidden` channels, filter depthwise, and project linearly (Sandler et al., 2018)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        stride: int = 1,
        kernel: int = 3,
        act: Activation = nn.ReLU6,
        squeeze_excite: bool = False,
    ) -> None:
        super().__init__()
        self.expand = ConvNorm(in_channels, hidden, act=act) if hidden != in_channels else nn.Identity()
        self.depthwise = depthwise(hidden, kernel, stride, act)
        self.se = SqueezeExcite(hidden) if squeeze_excite else nn.Identity()
        self.project = ConvNorm(hidden, out_channels)
        self.residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.se(self.depthwise(self.expand(x))))
        return x + y if self.residual else y
