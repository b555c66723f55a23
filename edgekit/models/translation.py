"""An image-to-image generator (Johnson et al., 2016) and its patch discriminator (Isola et al., 2017)."""

import torch
from torch import Tensor, nn

from edgekit.blocks import round_channels


def _normed(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [conv, nn.InstanceNorm2d(conv.out_channels, affine=True)]


def _mirrored(in_channels: int, out_channels: int, kernel: int) -> list[nn.Module]:
    return [nn.ReflectionPad2d(kernel // 2), *_normed(nn.Conv2d(in_channels, out_channels, kernel, bias=False))]


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.main = nn.Sequential(*_mirrored(channels, channels, 3), nn.ReLU(), *_mirrored(channels, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.main(x)


def generator(width: float, out_channels: int, in_channels: int) -> nn.Sequential:
    """Maps an image whose sides are multiples of 4 to one of the same size, with values in −1..1."""
    base = round_channels(64 * width, 4)
    layers = [*_mirrored(in_channels, base, 7), nn.ReLU()]
    for channels in (base, 2 * base):
        layers += [*_normed(nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False)), nn.ReLU()]
    layers += [_Residual(4 * base) for _ in range(6)]
    for channels in (2 * base, base):
        layers += [*_normed(nn.ConvTranspose2d(2 * channels, channels, 3, 2, 1, 1, bias=False)), nn.ReLU()]
    return nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(base, out_channels, 7), nn.Tanh())


class PatchDiscriminator(nn.Module):
    """Judges each patch of a (source, image) pair. `channels` counts both. Returns the logits and the last features."""

    def __init__(self, channels: int, width: float = 1.0) -> None:
        super().__init__()
        base = round_channels(64 * width, 4)
        layers: list[nn.Module] = [nn.Conv2d(channels, base, 4, 2, 1), nn.LeakyReLU(0.2)]
        for before in (base, 2 * base):
            layers += [*_normed(nn.Conv2d(before, 2 * before, 4, 2, 1, bias=False)), nn.LeakyReLU(0.2)]
        self.features = nn.Sequential(*layers)
        self.judge = nn.Conv2d(4 * base, 1, 3, padding=1)

    def forward(self, source: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(torch.cat([source, image], dim=1))
        return self.judge(features), features
