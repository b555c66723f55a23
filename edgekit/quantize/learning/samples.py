"""The samples that learning runs on. Two hundred photos are few beside millions of weights, so images are augmented.

The float model gives the targets, so an augmented image need not keep its meaning. It should keep the statistics that
set the activations' ranges, which is why it is zoomed out as well as in, and is never interpolated.
"""

from collections.abc import Iterator
from math import log, pi

import torch
from torch.nn import functional

from edgekit.data import IndexedData
from edgekit.graph import Graph
from edgekit.quantize.executor import batch_size

Feeds = dict[str, torch.Tensor]

STEP_SAMPLES = 8
"""The samples of one step of gradient descent, and the most in any batch."""
_MAX_IMAGE_CHANNELS, _MIN_IMAGE_SIDE = 4, 16
_LEAST_ZOOM, _MOST_ZOOM = 0.4, 1.6
"""The side of the window that is cut from an image, over the image's own. A heuristic."""


def can_augment(graph: Graph) -> bool:
    """Whether the model's one input is an image, with its channels first."""
    first, *others = (graph[x] for x in graph.inputs)
    if others or first.dtype != "float32" or len(first.shape) != 4:
        return False
    return first.shape[1] <= _MAX_IMAGE_CHANNELS and min(first.shape[2:]) >= _MIN_IMAGE_SIDE


def draw_batches(graph: Graph, data: IndexedData, samples: int, random: torch.Generator) -> Iterator[Feeds]:
    """Pass over the data in random order until so many samples are drawn. After the first pass, they are augmented."""
    fixed_size = graph[graph.inputs[0]].shape[0]
    size = fixed_size if fixed_size > 0 else min(batch_size(graph), STEP_SAMPLES)
    for start in range(0, samples, len(data)):
        order = torch.randperm(len(data), generator=random)[: samples - start]
        for batch in data[order.numpy()].batches(size):
            inputs = [torch.tensor(x) for x in batch.inputs]
            if start and can_augment(graph):
                inputs = [_augmented(inputs[0], random)]
            yield dict(zip(graph.inputs, inputs, strict=True))


def sample_count(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def _augmented(images: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Zoom and shift each image. Half are mirrored, and half are rotated. Reflections fill what lies outside."""

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(len(images), *shape).uniform_(low, high, generator=random)

    zoom = uniform(log(_LEAST_ZOOM), log(_MOST_ZOOM), 1, 1).exp()
    angle, mirror = uniform(-pi, pi) * (uniform(0, 1) < 0.5), uniform(-1, 1).sign()
    rotation = torch.stack([angle.cos() * mirror, -angle.sin(), angle.sin() * mirror, angle.cos()], 1).view(-1, 2, 2)
    transform = torch.cat([zoom * rotation, (1 - zoom) * uniform(-1, 1, 2, 1)], 2)
    grid = functional.affine_grid(transform, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "nearest", "reflection", align_corners=False)
