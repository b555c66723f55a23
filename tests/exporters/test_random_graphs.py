"""Seeded random networks, with branches that meet again, in every format."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgekit.capture import capture
from support.formats import FORMATS, build_for
from support.graphs import noise, predict, relative_error, run_file, snr_db, trained_norm

SEEDS = range(int(os.environ.get("EDGEKIT_RANDOM_GRAPHS", 12)))
STEPS = 12


def conv(draw, channels, height, width):
    groups = draw.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
    outputs, kernel = groups * draw.randint(1, 2 if groups > 2 else 9), (draw.randint(1, 3), draw.randint(1, 3))
    stride = (draw.randint(1, 2), draw.randint(1, 2))
    if draw.random() < 0.2 and height * width < 100:
        return nn.ConvTranspose2d(channels, outputs, kernel, stride, groups=groups)
    dilation = draw.randint(1, 2)
    padding = [draw.randint(dilation * (k - 1) // 2 + (k == 2 and dilation == 1), 2) for k in kernel]
    return nn.Conv2d(channels, outputs, kernel, stride, padding, dilation, groups, bias=draw.random() < 0.7)


def activation(draw, *shape):
    kinds = [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU]
    return draw.choice(kinds)()


def norm(draw, channels, height, width):
    return trained_norm(channels) if draw.random() < 0.8 or height * width < 16 else nn.GroupNorm(1, channels)


def pool(draw, *shape):
    return draw.choice([nn.MaxPool2d, nn.AvgPool2d])(3, draw.randint(1, 2), 1, ceil_mode=draw.random() < 0.5)


def resize(draw, *shape):
    return nn.Upsample((draw.randint(3, 12), draw.randint(3, 12)), mode=draw.choice(["nearest", "bilinear"]))


def linear(draw, channels, height, width):
    return nn.Linear(width, draw.randint(2, 9))


def move(draw, channels, height, width):
    start, order = draw.randrange(channels), draw.sample(range(channels), channels)
    return draw.choice(
        [
            lambda x: x[:, start:],
            lambda x: x[:, order],
            lambda x: x[:, :, ::2],
            lambda x: x.transpose(2, 3),
            lambda x: x.permute(0, 3, 1, 2),
            lambda x: x.reshape(-1, height, channels, width),
            lambda x: F.pad(x, (1, 0, 0, 2)),
            lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
            lambda x: x * 1.5 - 0.25,
        ]
    )


JOINS = [torch.add, torch.sub, torch.maximum, lambda a, b: a * b.sigmoid(), lambda a, b: torch.cat([a, b], 1)]


class RandomNetwork(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.shape = (draw.randint(1, 5), draw.randint(5, 12), draw.randint(5, 12))
        self.layers, self.steps = nn.ModuleList(), []
        values = [torch.zeros(1, *self.shape)]
        for _ in range(STEPS):
            source = len(values) - 1 if draw.random() < 0.8 else draw.randrange(len(values))
            mates = [i for i, x in enumerate(values) if x.shape == values[source].shape and i != source]
            if mates and draw.random() < 0.4:
                step = (draw.choice(JOINS), (source, draw.choice(mates)))
            else:
                make = draw.choice([conv, conv, conv, activation, activation, norm, norm, pool, resize, linear, move])
                step = (make(draw, *values[source].shape[1:]), (source,))
            self.layers.append(step[0] if isinstance(step[0], nn.Module) else None)
            self.steps.append(step)
            values.append(step[0](*(values[i] for i in step[1])))
        read = {i for _, sources in self.steps for i in sources}
        self.outputs = sorted({*range(1, len(values))} - read | {draw.randint(1, STEPS)})

    def forward(self, x):
        values = [x]
        for function, sources in self.steps:
            values.append(function(*(values[i] for i in sources)))
        return [values[i] for i in self.outputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_format_agrees_with_pytorch(seed, tmp_path_factory):
    network = RandomNetwork(seed).eval()
    x, calibration = noise(3, *network.shape), noise(48, *network.shape, seed=1)
    expected, graph = predict(network, x), capture(network, [x])
    exact, quantized = build_for(graph), build_for(graph, calibration)
    for format in FORMATS:
        actual = run_file(exact, format, tmp_path_factory.mktemp(format), x)
        assert np.max([*map(relative_error, actual, expected)]) < 1e-4, format
        actual = run_file(quantized, format, tmp_path_factory.mktemp(format), x)
        assert np.min([*map(snr_db, actual, expected)]) > 15, format
