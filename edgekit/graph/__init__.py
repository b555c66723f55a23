"""The graph that every model becomes. It works without torch.

ir               tensors, nodes and the graph
ops              the primitive operators
sizes            lengths that are known only at run time
cells            the equations of recurrent cells
compose          operators that are compositions of primitives
qparams          quantization parameters, and the arithmetic of quantization
weight_limits    what a backend's integer kernels require of quantized weights
packing          what the stock formats can store in fewer bits
channel_regions  the tensors whose channels can only be added or removed together
float_only       the nodes that must stay in float
cost             operation counts
passes           the contract of a graph-to-graph pass, which `verifier` checks in the tests
rewriting        applies rewrite rules until none fires; `rewrites` has the rules
"""

from edgekit.graph.ir import NO_CLIP, Graph, Node, Tensor
from edgekit.graph.ops import OPS, Kind, Shape
from edgekit.graph.qparams import QParams

__all__ = ["NO_CLIP", "OPS", "Graph", "Kind", "Node", "QParams", "Shape", "Tensor"]
