"""A fake-quantized graph as a torch module, with some of its constants and ranges as parameters."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.graph import Graph
from edgekit.quantize.executor import Executor, fake_quantize


class TrainableConstant(nn.Module):
    """initial + offset × unit. The unit suits the tensor, so that one learning rate suits every layer."""

    initial: Tensor
    unit: Tensor
    limit: Tensor

    def __init__(self, initial: np.ndarray, unit: np.ndarray, limit: np.ndarray | float = np.inf) -> None:
        super().__init__()
        for name, values in {"initial": initial, "unit": unit, "limit": limit}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.offset = nn.Parameter(torch.zeros(initial.shape))

    def forward(self) -> Tensor:
        return (self.initial + self.offset * self.unit).clamp(-self.limit, self.limit)


class TrainableGraph(nn.Module):
    """A quantized constant is rounded in each call, and its gradient passes straight through. It runs on the CPU."""

    def __init__(self, graph: Graph, constants: Mapping[str, TrainableConstant]) -> None:
        super().__init__()
        self.graph = graph
        self.executor = Executor(graph)  # its constants are not buffers, so it stays on the CPU
        self.names = list(constants)
        self.trainable = nn.ModuleList(constants.values())

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        self.executor.constants |= self._constants()
        return [y.to(inputs[0].device) for y in self.executor(*(x.cpu() for x in inputs))]

    def trained_graph(self) -> Graph:
        """Return a copy of the graph with the current weights and biases."""
        return self.with_constants(self.graph)

    @torch.no_grad()
    def with_constants(self, graph: Graph) -> Graph:
        """Return a copy of any graph that has these constants, with their current values."""
        graph = graph.copy()
        for name, values in self._constants().items():
            graph.update(name, data=values.contiguous().numpy())
        return graph

    def _constants(self) -> dict[str, Tensor]:
        constants = {}
        for name, constant in zip(self.names, self.trainable, strict=True):
            values, qparams = constant().cpu(), self.graph[name].quantization
            constants[name] = fake_quantize(values, qparams) if qparams else values
        return constants
