"""What the writer of one node is given."""

from dataclasses import dataclass
from math import inf

from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.tflite.builder import TfliteBuilder, TfliteTensor
from edgekit.exporters.tflite.layout import AxisOrder, LayoutTracker
from edgekit.graph import NO_CLIP, Graph, Node, QParams, Shape

_FUSED_ACTIVATIONS = {
    NO_CLIP: schema.ActivationFunctionType.NONE,
    (0, inf): schema.ActivationFunctionType.RELU,
    (0, 6): schema.ActivationFunctionType.RELU6,
    (-1, 1): schema.ActivationFunctionType.RELU_N1_TO_1,
}


def clip_to_apply(clip: tuple[float, float], qparams: QParams | None) -> tuple[float, float]:
    """Leave to saturation what it does anyway, unless only the whole clip is a fused activation."""
    rest = qparams.unsaturated(clip) if qparams else clip
    return clip if clip in _FUSED_ACTIVATIONS and rest not in _FUSED_ACTIVATIONS else rest


@dataclass
class NodeContext:
    """The node being written."""

    builder: TfliteBuilder
    graph: Graph
    layout: LayoutTracker
    node: Node
    order: AxisOrder
    clip: tuple[float, float]
    """The part of the node's clip that no operator has applied yet."""

    def input(self, index: int = 0) -> TfliteTensor:
        name = self.node.inputs[index]
        return self.layout.read(name, self.order if len(self.graph[name].shape) == len(self.order) else None)

    def inputs(self) -> list[TfliteTensor]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    @property
    def shape(self) -> Shape:
        """The result's shape in the file."""
        return tuple(abs(self.graph[self.node.output].shape[axis]) for axis in self.order)

    def result(self, shape: Shape | None = None) -> TfliteTensor:
        tensor = self.graph[self.node.output]
        dtype = tensor.dtype if tensor.quantization is None else "int16" if tensor.qparams.is_16_bit else "int8"
        return self.builder.tensor(shape or self.shape, dtype, tensor.quantization)

    def axis(self, axis: int) -> int:
        """Return where the file holds one of the graph's axes."""
        return self.order.index(axis)

    def fuse_clip(self) -> int:
        """Return the fused activation that applies the clip, if TFLite has one for it."""
        if self.clip not in _FUSED_ACTIVATIONS:
            return _FUSED_ACTIVATIONS[NO_CLIP]
        fused, self.clip = _FUSED_ACTIVATIONS[self.clip], NO_CLIP
        return fused
