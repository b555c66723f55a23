"""A layer's weights as steps: the four adjacent input bytes, or the one float, that each meets."""

from dataclasses import dataclass

import numpy as np

from edgekit.exporters.native.kernels.products import Arithmetic, Filter
from edgekit.exporters.native.memory import Planes, item_bytes

_PARTNERS = 8


@dataclass
class Steps:
    """Where each step's bytes lie, from the first pixel of the source, and the weights that meet them."""

    planes: np.ndarray
    within: np.ndarray
    weights: np.ndarray
    """[output channel, step, term]"""

    def paired(self, arithmetic: Arithmetic) -> "Steps":
        """In an order that allows runs of two, if there is one. Shuffled channels do not meet as they were budgeted."""
        if arithmetic.fits(self.weights, 2):
            return self
        left, order = [*range(len(self.planes))], list[int]()
        while len(left) > 1:
            first = left.pop(0)
            partner = next((n for n in left[:_PARTNERS] if arithmetic.fits(self.weights[:, [first, n]], 2)), None)
            if partner is None:
                return self
            left.remove(partner)
            order += [first, partner]
        order += left
        return Steps(self.planes[order], self.within[order], self.weights[:, order])


def find_steps(arithmetic: Arithmetic, source: Planes, filter: Filter) -> Steps:
    outputs, inputs, height, width = filter.weights.shape
    row, column, channel = np.indices((height, width, inputs * filter.groups)).reshape(3, -1)
    plane, lane = (position[channel] for position in source.positions())
    column = column * filter.dilation[1]
    # Where each channel has a plane of its own, as an image's do, the adjacent bytes are neighbouring pixels.
    term = (column if source.channels.shape[1] == 1 else lane) % arithmetic.terms
    within = row * filter.dilation[0] * source.row_bytes + column * source.pixel_bytes
    within += (lane - term) * item_bytes(source.dtype)
    _, first, step = np.unique(np.stack([plane, within]), return_index=True, return_inverse=True, axis=1)
    step = np.argsort(np.argsort(first))[step]  # numbered as they first appear, which is how lanes were budgeted
    weights = np.zeros((outputs, len(first), arithmetic.terms), filter.weights.dtype)
    for group, part in enumerate(np.split(np.arange(outputs), filter.groups)):
        own = channel // inputs == group
        weights[part[:, None], step[own], term[own]] = filter.weights[part].transpose(0, 2, 3, 1).reshape(len(part), -1)
    parts = arithmetic.safe_parts(weights)
    first = np.tile(np.sort(first), len(parts))
    return Steps(plane[first], within[first], np.concatenate(parts, 1))
