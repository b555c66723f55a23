"""Runs any graph in torch. Quantized tensors are rounded to their grids, with straight-through gradients."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from edgekit.graph import NO_CLIP, OPS, Graph, Node, Quant

Observer = Callable[[str, torch.Tensor], None]


def fake_quantize(x: torch.Tensor, quant: Quant) -> torch.Tensor:
    step, zero_point = torch.from_numpy(np.array(quant.step)), torch.tensor(quant.zero_point, dtype=torch.float32)
    codes = torch.addcdiv(zero_point, x, step)
    if not codes.requires_grad:
        return codes.clamp_(quant.low, quant.high).round_().sub_(zero_point).mul_(step)
    codes = codes.clamp(quant.low, quant.high)
    return (codes + (codes.round() - codes).detach() - zero_point) * step


class Executor(torch.nn.Module):
    """With `trainable`, the float constants are parameters, and `trained_graph` returns them."""

    def __init__(self, graph: Graph, trainable: bool = False) -> None:
        super().__init__()
        self.graph = graph
        self.constants = {x: _to_torch(t.data) for x, t in graph.tensors.items() if t.data is not None}
        learned = [x for node in graph.nodes if trainable and node.op in ("conv", "linear") for x in node.inputs[1:]]
        self.constants |= {x: torch.nn.Parameter(self.constants[x].clone()) for x in learned}
        self.weights = torch.nn.ParameterList(self.constants[x] for x in dict.fromkeys(learned))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.run(dict(zip(self.graph.inputs, inputs, strict=True)), [*self.graph.outputs.values()])

    def run(
        self, known: Mapping[str, torch.Tensor], wanted: Sequence[str], observe: Observer | None = None
    ) -> list[torch.Tensor]:
        """Compute `wanted` from any `known` tensors, be they the inputs or cached from an earlier run."""
        nodes = self.graph.needed(wanted, [*known])
        last_reader = {x: node for node in nodes for x in node.inputs if x not in wanted}
        values = {x: self._rounded(x, _fast_layout(value)) for x, value in known.items()}
        for name, value in values.items() if observe else ():
            observe(name, value)  # type: ignore[misc]
        for node in nodes:
            operands = [values[x] if x in values else self._constant(x) for x in node.inputs]
            values[node.output] = self._apply(node, operands)
            if observe:
                observe(node.output, values[node.output])
            for name in node.inputs:
                if last_reader.get(name) is node:
                    values.pop(name, None)
        return [values[x] for x in wanted]

    def predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """NumPy in and out, for any number of samples."""
        with torch.no_grad():
            parts = [self(*batch) for batch in self.batches(inputs)]
        return [np.concatenate([np.atleast_1d(y.numpy()) for y in output]) for output in zip(*parts, strict=True)]

    def batches(self, inputs: Sequence[np.ndarray]) -> list[tuple[torch.Tensor, ...]]:
        """The inputs in pieces that the graph takes."""
        fixed = self.graph[self.graph.inputs[0]].shape[0]
        return list(zip(*(torch.tensor(x).split(len(x) if fixed < 0 else fixed) for x in inputs), strict=True))

    def trained_graph(self) -> Graph:
        graph = self.graph.copy()
        for name, value in self.constants.items():
            if value.requires_grad:
                graph.update(name, data=np.ascontiguousarray(self._constant(name).detach().numpy()))
        return graph

    def compute(self, node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
        """A node's result before it is clipped and rounded."""
        return OPS[node.op].meaning(torch, *operands, **node.attrs)

    def _constant(self, name: str) -> torch.Tensor:
        value = self.constants[name]
        return self._rounded(name, value) if value.requires_grad else value

    def _apply(self, node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
        result = self.compute(node, operands)
        if node.clip != NO_CLIP:
            # Unlike clamp, hardtanh has no gradient at the bounds, which is where a clipped tensor's values gather.
            result = torch.nn.functional.hardtanh(result, *node.clip)
        return self._rounded(node.output, result)

    def _rounded(self, name: str, value: torch.Tensor) -> torch.Tensor:
        quant = self.graph[name].quant
        return value if quant is None else fake_quantize(value, quant)


def _fast_layout(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _to_torch(data: np.ndarray) -> torch.Tensor:
    return _fast_layout(torch.from_numpy(np.require(data, requirements=["C", "W"])))
