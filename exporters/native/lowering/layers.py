"""Lowers convs and linear layers: chooses the kernel, the form of its weights and input, and its output's channels.

depthwise conv                      RingDepthwise, DirectDepthwise or TapwiseDepthwise, as the ISA prefers
block-sparse, with an int8 input    SparseConv
any other conv, linear              Conv, after a Pad where it needs one
dynamic_linear                      QuantizeRows, and then as an int8 linear layer
"""

from dataclasses import fields, replace

import numpy as np

from edgekit.exporters.native.expressions import Expression, accumulator, accumulator_between, fma, load
from edgekit.exporters.native.kernels.base import Kernel
from edgekit.exporters.native.kernels.conv import Conv
from edgekit.exporters.native.kernels.depthwise import Depthwise
from edgekit.exporters.native.kernels.depthwise_direct import DirectDepthwise, suits_direct_kernel
from edgekit.exporters.native.kernels.depthwise_ring import RingDepthwise
from edgekit.exporters.native.kernels.depthwise_taps import MAX_STRIDE, TapwiseDepthwise
from edgekit.exporters.native.kernels.epilogue import Epilogue
from edgekit.exporters.native.kernels.k_groups import ConvFilter
from edgekit.exporters.native.kernels.row_quantization import QuantizeRows
from edgekit.exporters.native.kernels.sparse import SparseConv, suits_sparse_kernel
from edgekit.exporters.native.kernels.vectors import as_stored
from edgekit.exporters.native.layout import BlockedView, into_blocks
from edgekit.exporters.native.lowering.channel_order import channel_orders
from edgekit.exporters.native.lowering.epilogue_folding import AccumulatedNode
from edgekit.exporters.native.lowering.fusion import FusedGroup, output_channel_axis
from edgekit.exporters.native.lowering.layout_cache import LayoutCache
from edgekit.graph import Kind, Node, QParams, Tensor
from edgekit.graph.sizes import is_open

_MAX_IMAGE_CHANNELS = 4
"""Up to RGBA. With so few channels, a channel block would be mostly empty, so a conv reads the input as NCHW."""
_ROW_SCALE, _ROW_ZERO_POINT = "#row scale", "#row zero point"
"""The names by which an epilogue loads what `QuantizeRows` found. No tensor's name has a space after its `#`."""


class LayerSelector:
    def __init__(self, cache: LayoutCache) -> None:
        self._cache = cache
        self._graph = cache.graph
        self._isa = cache.isa
        self._readers = cache.graph.consumers()
        self._channel_orders = channel_orders(cache.graph)
        self._deferred_images: dict[str, tuple[BlockedView, Expression]] = {}
        """Images whose conversion, such as quantization, is left to the padding of the conv that reads them."""
        self._row_quantizers: dict[str, QuantizeRows] = {}
        """By their input, since several layers may read it, as attention's three projections do."""

    def lower(self, group: FusedGroup) -> None:
        cache, node = self._cache, group.first
        if node.op == "dynamic_linear":
            self._dynamic_linear(group)
            return
        x = self._graph[node.inputs[0]]
        axis = output_channel_axis(self._graph, node)
        is_depthwise = self._graph.is_depthwise(node) and self._graph[node.output].channels == x.channels
        filter, weight_scale = self._filter(node, is_depthwise)
        accumulated = self._accumulated(node, filter, weight_scale)
        if is_depthwise:
            source = cache.as_blocked(x.name, axis, contiguous=True)
            epilogue = cache.new_epilogue(group, accumulated, axis, source.channels)
            padding, initial = cache.stored_zero_points(x.name), self._initial_sums(node, filter, epilogue)
            kernel = self._depthwise_kernel(source, filter)
            cache.kernels.append(kernel(node.output, self._isa, source, filter, padding, initial, epilogue))
        else:
            epilogue = cache.new_epilogue(group, accumulated, axis, self._choose_output_channels(group, axis))
            cache.kernels.append(self._matrix_kernel(node, filter, epilogue))

    def try_deferring(self, name: str, image_name: str, conversion: Expression) -> bool:
        """Leave the tensor `name`, a channelwise conversion of an image, to the padding of the conv that reads it."""
        readers = self._readers[name]
        if len(readers) != 1 or name in self._graph.outputs.values():
            return False
        if readers[0].op != "conv" or self._graph.is_depthwise(readers[0]):
            return False
        image = self._find_image(image_name)
        if image:
            self._deferred_images[name] = image, conversion
        return image is not None

    def _depthwise_kernel(self, source: BlockedView, filter: ConvFilter) -> type[Depthwise]:
        costs = self._isa.costs
        if not costs.direct_depthwise_rows or not suits_direct_kernel(source, filter):
            return RingDepthwise
        is_tapwise = costs.prefers_tapwise_depthwise and source.dtype == "int8" and filter.stride[1] <= MAX_STRIDE
        return TapwiseDepthwise if is_tapwise else DirectDepthwise

    def _matrix_kernel(self, layer: Node, filter: ConvFilter, epilogue: Epilogue) -> Kernel:
        x, axis = self._graph[layer.inputs[0]], epilogue.target.channel_axis
        initial = self._initial_sums(layer, filter, epilogue)
        if x.quantization and not x.quantization.is_16_bit and suits_sparse_kernel(filter):
            source = self._cache.as_blocked(x.name, axis, contiguous=True)
            return SparseConv(layer.output, self._isa, source, filter, initial, epilogue)
        return Conv(layer.output, self._isa, self._padded_input(layer, filter, axis), filter, initial, epilogue)

    def _dynamic_linear(self, group: FusedGroup) -> None:
        """Each row has a range of its own, even where the node would allow one for the whole tensor."""
        node, axis = group.first, output_channel_axis(self._graph, group.first)
        quantizer = self._quantize_rows(node.inputs[0], axis)
        on_bytes = replace(node, inputs=(quantizer.name, *node.inputs[1:]))
        filter, weight_scale = self._filter(on_bytes, is_depthwise=False)
        accumulated = self._accumulated(on_bytes, filter, weight_scale)
        weight_sums = filter.weights_oihw.sum((1, 2, 3), int)
        centred = fma(load(_ROW_ZERO_POINT), -weight_sums, accumulated.accumulator)
        accumulated = replace(accumulated, node=node, accumulator=centred * load(_ROW_SCALE))

        epilogue = self._cache.new_epilogue(group, accumulated, axis, self._choose_output_channels(group, axis))
        scales, zero_points = quantizer.scales_and_zero_points(epilogue.target)
        operands = {**epilogue.operands, _ROW_SCALE: scales, _ROW_ZERO_POINT: zero_points}
        self._cache.kernels.append(self._matrix_kernel(on_bytes, filter, replace(epilogue, operands=operands)))

    def _quantize_rows(self, x: str, axis: int) -> QuantizeRows:
        """Return the kernel, which is named as its bytes are. They join the graph with a scale of 1."""
        if x not in self._row_quantizers:
            cache = self._cache
            source = cache.as_contiguous(x, last_axis_only=True)
            self._graph.module = x.rpartition("#")[0]
            name = self._graph.fresh_name("quantize")
            self._graph.tensors[name] = Tensor(name, source.shape, quantization=QParams.affine(1.0))
            self._row_quantizers[x] = QuantizeRows(name, self._isa, source, cache.new_channels_last(name, axis)[0])
            cache.kernels.append(self._row_quantizers[x])
        return self._row_quantizers[x]

    def _filter(self, layer: Node, is_depthwise: bool) -> tuple[ConvFilter, np.ndarray]:
        """Return the layer's weights as the kernel stores them, and their scale: one, or one for each output."""
        x, weight = (self._graph[name] for name in layer.inputs[:2])
        if x.quantization:
            values, scale = weight.quantized_values, weight.qparams.scale.ravel()
        else:
            values, scale = (weight.values, np.ones(1)) if is_depthwise else weights_for_floats(weight)
        if layer.op != "conv":
            values = values[:, :, None, None]
        geometry = {field.name: layer.attrs[field.name] for field in fields(ConvFilter) if field.name in layer.attrs}
        return ConvFilter(values, store_dense=weight.store_dense, **geometry), scale

    def _accumulated(self, layer: Node, filter: ConvFilter, weight_scale: np.ndarray) -> AccumulatedNode:
        """Return how the layer's real output follows from its accumulator."""
        x, _, bias = (self._graph[name] for name in layer.inputs)
        channel_axis = output_channel_axis(self._graph, layer)
        per_channel = [-1 if axis == channel_axis else 1 for axis in range(len(x.shape))]
        scale, sums = weight_scale, accumulator()
        if x.quantization:
            scale = weight_scale * x.quantization.scale.astype(float)
            at_zero = -_sums_at(filter, x.quantization.zero_point)  # where every quantized input is 0
            weights, qmin, qmax = filter.weights_oihw, x.quantization.qmin, x.quantization.qmax
            positive, negative = (part.sum((1, 2, 3), int) for part in (weights.clip(min=0), weights.clip(max=0)))
            ends = at_zero + qmin * positive + qmax * negative, at_zero + qmax * positive + qmin * negative
            sums = accumulator_between(*(end.reshape(per_channel) for end in ends))
        return AccumulatedNode(layer, scale.reshape(per_channel), bias.values.reshape(per_channel), sums)

    def _initial_sums(self, layer: Node, filter: ConvFilter, epilogue: Epilogue) -> np.ndarray:
        """Return where each channel's accumulator starts: at −Σ weight × stored zero point, and the epilogue's bias."""
        x = self._graph[layer.inputs[0]]
        if x.quantization is None:
            return np.zeros(len(filter.weights_oihw), int)
        stored_zero_points = as_stored(x.quantization.zero_point, self._cache.stored_dtype(x.name))
        return epilogue.accumulator_start - _sums_at(filter, stored_zero_points)

    def _choose_output_channels(self, group: FusedGroup, channel_axis: int) -> np.ndarray:
        """A layer can put its channels in any lanes, so it matches a tensor that they will be combined with."""
        count = self._graph[group.output].shape[channel_axis]
        partners = group.operands(self._graph)
        for reader in self._readers[group.output]:
            if reader.kind is Kind.ELEMENTWISE:
                partners += reader.inputs
        for name in partners:
            partner = self._cache.find_blocked(name, channel_axis)
            if partner and partner.channel_count == count:
                return partner.channels
        return into_blocks(self._channel_orders.get(group.first.output, np.arange(count)), self._isa.lanes)

    def _padded_input(self, layer: Node, filter: ConvFilter, channel_axis: int) -> BlockedView:
        """Return the input of a `Conv`, which handles no borders itself, and has its taps at constant offsets."""
        cache, x = self._cache, layer.inputs[0]
        has_fixed_rows = filter.size[0] > 1 and is_open(self._graph[x].shape[3])
        if x in self._deferred_images:
            image, conversion = self._deferred_images[x]
            return cache.pad(x, image, filter.pads, conversion, has_fixed_rows)
        # An image is copied even without padding, since the conv reads a little beyond the end of a row.
        source = self._find_image(x) if layer.op == "conv" else None
        if source or any(filter.pads) or has_fixed_rows:
            source = source or cache.as_blocked(x, channel_axis, contiguous=True)
            return cache.pad(x, source, filter.pads, has_fixed_rows=has_fixed_rows)
        return cache.as_blocked(x, channel_axis)

    def _find_image(self, name: str) -> BlockedView | None:
        """Return a contiguous NCHW tensor of few channels as blocks of one lane, unless it has real blocks already."""
        view = self._cache.find_strided(name)
        if view is None or self._cache.find_blocked(name):
            return None
        if len(view.shape) != 4 or view.shape[1] > _MAX_IMAGE_CHANNELS:
            return None
        image = BlockedView.over(view, channel_axis=1, lanes=1)
        return image if image and image.is_contiguous else None


def _sums_at(filter: ConvFilter, inputs: np.ndarray) -> np.ndarray:
    """Return each output channel's sum where every pixel has these inputs: one, or one for each channel."""
    inputs_per_group = filter.weights_oihw.shape[1]
    per_channel = np.broadcast_to(inputs.ravel(), filter.groups * inputs_per_group)
    weights_per_input = filter.weights_oihw.sum((2, 3), int).reshape(filter.groups, -1, inputs_per_group)
    return (weights_per_input * per_channel.reshape(filter.groups, 1, -1)).sum(-1).ravel()


def weights_for_floats(weight: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of a product with floats as they are stored, and their scale: one, or one for each output.

    They stay int8, to be converted as they are loaded, if scaling the sums can stand for scaling the weights.
    """
    qparams = weight.quantization
    if qparams is None or qparams.effective_scale.size not in (1, weight.shape[0]):
        return weight.values, np.ones(1)
    return weight.quantized_values, qparams.effective_scale.ravel()
