"""Xception."""

from torch import nn

from edgekit.blocks import ConvNorm, SeparableConv, XceptionBlock, round_channels
from edgekit.models.classifier import Classifier

# channels of each separable convolution, stride
TABLE = (((128, 128), 2), ((256, 256), 2), ((728, 728), 2), *[((728, 728, 728), 1)] * 8, ((728, 1024), 2))


def xception(width: float, num_classes: int, in_channels: int) -> Classifier:
    first, before, wide, features = (round_channels(channels * width) for channels in (32, 64, 1536, 2048))
    stem = nn.Sequential(
        ConvNorm(in_channels, first, 3, 2, act=nn.ReLU, padding=0), ConvNorm(first, before, 3, act=nn.ReLU, padding=0)
    )
    blocks: list[nn.Module] = []
    for row, stride in TABLE:
        widths = [round_channels(channels * width) for channels in row]
        blocks.append(XceptionBlock(before, widths, stride, first_relu=bool(blocks)))
        before = widths[-1]
    head = nn.Sequential(SeparableConv(before, wide), nn.ReLU(), SeparableConv(wide, features), nn.ReLU())
    return Classifier(stem, blocks, head, features, num_classes, dropout=0.5)
