"""Runs any graph in torch, with fake quantization: a quantized tensor is rounded, and at once turned back into floats.

    fake_quantize(x) = scale × (round(clamp(x / scale + zero_point, qmin, qmax)) − zero_point)

The gradient of the rounding is taken as 1: the straight-through estimator (Bengio et al., 2013). With that,
the scale has a gradient too, as in LSQ (Esser et al., 2020).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from edgekit.graph import NO_CLIP, OPS, Graph, Node, QParams, sizes

Observer = Callable[[str, torch.Tensor], None]

_MAX_BATCH_ELEMENTS, _MAX_BATCH_SIZE = 32_000_000, 32
"""Limits on memory. All activations of a batch, which a backward pass keeps, stay within 128 MB."""


def batch_size(graph: Graph) -> int:
    """Return the graph's fixed batch size, or else the largest that the limits on memory allow."""
    fixed = graph[graph.inputs[0]].shape[0]
    if fixed > 0:
        return fixed
    elements_per_sample = sum(graph[node.output].size for node in graph.nodes)
    return int(np.clip(_MAX_BATCH_ELEMENTS // max(elements_per_sample, 1), 1, _MAX_BATCH_SIZE))


def fake_quantize(x: torch.Tensor, qparams: QParams, log_multiplier: torch.Tensor | None = None) -> torch.Tensor:
    """Round `x` to the values that `qparams` represents. Gradients pass straight through, unless it saturates.

    The scale is multiplied by exp(`log_multiplier`), which gets a gradient.
    """
    return _FakeQuantize.apply(x, log_multiplier, qparams)


class _FakeQuantize(torch.autograd.Function):
    """Autograd would take twice the passes over the tensor."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, log_multiplier: torch.Tensor | None, qparams: QParams) -> torch.Tensor:
        scale = torch.from_numpy(np.array(qparams.effective_scale))
        scale = scale if log_multiplier is None else scale * log_multiplier.exp()
        zero_point = torch.tensor(qparams.zero_point, dtype=torch.float32)
        unrounded = torch.addcdiv(zero_point, x, scale)
        q = unrounded.clone() if any(context.needs_input_grad) else unrounded
        y = q.clamp_(qparams.qmin, qparams.qmax).round_().sub_(zero_point).mul_(scale)
        context.save_for_backward(x, unrounded, y, log_multiplier)
        context.unsaturated = qparams.qmin - 0.5, qparams.qmax + 0.5
        return y

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, unrounded, y, log_multiplier = context.saved_tensors
        x_gradient = torch.ops.aten.hardtanh_backward(gradient, unrounded, *context.unsaturated)
        if log_multiplier is None:
            return x_gradient, None, None
        # ∂y / ∂ log scale is the rounding error y − x, or y itself where that saturates.
        return x_gradient, (gradient * y).addcmul_(x_gradient, x, value=-1).sum_to_size(log_multiplier.shape), None


class Values(dict[str, torch.Tensor]):
    """The tensors of one batch, by name."""

    sizes: Mapping[str, int]
    """The open sizes of that batch."""


class Executor(torch.nn.Module):
    """A graph as a torch module. Gradients reach its inputs, and any tensor in `constants` or `log_multipliers`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.constants = {x: _to_torch(t.data) for x, t in graph.tensors.items() if t.data is not None}
        self.log_multipliers: Mapping[str, torch.Tensor] = {}
        """By activation, for `fake_quantize`."""

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.run(dict(zip(self.graph.inputs, inputs, strict=True)), [*self.graph.outputs.values()])

    def run(
        self, known: Mapping[str, torch.Tensor], wanted: Sequence[str], observe: Observer = lambda *_: None
    ) -> list[torch.Tensor]:
        """Compute `wanted` from any `known` tensors, such as the inputs. `observe` is shown every tensor on the way."""
        nodes = self.graph.needed(wanted, [*known])
        last_consumer = {x: node for node in nodes for x in node.inputs if x not in wanted}
        values = self.prepare(known)
        for name, value in values.items():
            observe(name, value)
        for node in nodes:
            values[node.output] = self.clip_and_quantize(node, self.compute(node, values))
            observe(node.output, values[node.output])
            for name in node.inputs:
                if last_consumer.get(name) is node:
                    values.pop(name, None)
        return [values[x] if x in values else self.constants[x] for x in wanted]

    def predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs for any number of samples, as NumPy arrays."""
        with torch.no_grad():
            parts = [self(*batch) for batch in self._batches(inputs)]
        return [np.concatenate([np.atleast_1d(y.numpy()) for y in output]) for output in zip(*parts, strict=True)]

    def _batches(self, inputs: Sequence[np.ndarray]) -> list[tuple[torch.Tensor, ...]]:
        """Split the inputs by the graph's batch size, if that is fixed."""
        fixed = self.graph[self.graph.inputs[0]].shape[0]
        return list(zip(*(torch.tensor(x).split(len(x) if fixed < 0 else fixed) for x in inputs), strict=True))

    def prepare(self, tensors: Mapping[str, torch.Tensor]) -> Values:
        """Return given tensors as the graph holds them: in the fast layout, and fake-quantized where it says so.

        They must include the inputs, if those have open sizes.
        """
        graph = self.graph
        values = Values({x: self._fake_quantized(x, _fast_layout(value)) for x, value in tensors.items()})
        values.sizes = graph.sizes_of([tensors[x].shape for x in graph.inputs]) if graph.open_sizes else {}
        return values

    def compute(self, node: Node, values: Values) -> torch.Tensor:
        """Return a node's result before it is clipped and quantized. `values` has its activations."""
        operands = [values[x] if x in values else self.constants[x] for x in node.inputs]
        attrs = sizes.at(node.attrs, values.sizes) if values.sizes else node.attrs
        return OPS[node.op].reference(torch, *operands, **attrs)

    def clip_and_quantize(self, node: Node, result: torch.Tensor) -> torch.Tensor:
        if node.clip != NO_CLIP:
            # Unlike clamp, hardtanh has no gradient at the bounds, which is where a clipped tensor's values gather.
            result = torch.nn.functional.hardtanh(result, *node.clip)
        return self._fake_quantized(node.output, result)

    def _fake_quantized(self, name: str, value: torch.Tensor) -> torch.Tensor:
        qparams = self.graph[name].quantization
        return value if qparams is None else fake_quantize(value, qparams, self.log_multipliers.get(name))


def _fast_layout(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _to_torch(data: np.ndarray) -> torch.Tensor:
    return _fast_layout(torch.from_numpy(np.require(data, requirements=["C", "W"])))
