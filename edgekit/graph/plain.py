"""A mark for weights that a runtime must be able to read in place."""

from edgekit.graph.ir import Tensor


class PlainTensor(Tensor):
    """A constant that files store value by value, whatever an encoding would save."""
