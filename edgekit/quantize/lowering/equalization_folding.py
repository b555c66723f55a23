"""Folds the equalization scales into the weights, so that each activation has one scale.

Until this pass, every tensor has the float model's values. After it, an equalized activation holds x / s. For a layer
whose input has the equalization scales s_in and whose output has s_out (Nagel et al., Data-Free Quantization, 2019):

    w' = w × s_in / s_out,    bias' = bias / s_out

The quantized weights already include s_in (see `weights.layers`), and s_out only changes each row's scale, so no
quantized value changes. At a conversion from or to float, a float mul applies s. It then folds into a neighbouring
float layer, if there is one.
"""

from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Kind, Node, rewrites, rewriting
from edgekit.graph.passes import graph_pass


@graph_pass
def fold_equalization_scales(graph: Graph) -> Graph:
    def equalization_scale(name: str) -> np.ndarray | None:
        qparams = graph[name].quantization if name in graph.tensors else None
        return None if qparams is None else qparams.equalization_scale

    def fold(new: Graph, node: Node) -> str | None:
        x = node.inputs[0]
        input_scale, output_scale = equalization_scale(x), equalization_scale(node.output)
        if output_scale is not None:
            new.update(node.output, quantization=replace(new[node.output].qparams, equalization_scale=None))
        if node.kind is Kind.WEIGHTED and any(
            equalization_scale(each) is not None for each in (*node.inputs, node.output)
        ):
            return _fold_into_layer(new, node, 1 if output_scale is None else output_scale.ravel())
        if node.op == "convert" and input_scale is not None and output_scale is not None:
            return None  # between 8 and 16 bits, which share their equalization scales
        if node.op == "convert" and output_scale is not None:
            return new.add_variant(node, new.add("mul", x, 1 / output_scale))
        if node.op == "convert" and input_scale is not None:
            return new.add("mul", new.add("convert", x), input_scale, name=node.output)
        return None

    return rewriting.apply(
        graph.rewritten(fold), rewrites.fold_into_layer_before, rewrites.fold_into_layer_after, rewrites.merge_constants
    )


def _fold_into_layer(graph: Graph, layer: Node, output_scale: np.ndarray | float) -> str:
    x, weight, bias = (graph[name] for name in layer.inputs)
    row_scales = (weight.qparams.scale.T / output_scale).T.astype(np.float32)
    qparams = replace(weight.qparams, scale=row_scales, equalization_scale=None)
    folded_weight = graph.constant(qparams.dequantize(weight.quantized_values), qparams)
    return graph.add_variant(layer, x.name, folded_weight, bias.values / output_scale)
