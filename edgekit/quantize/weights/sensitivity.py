"""Measures the distortion that each layer causes if it alone has 4-bit weights, in one pass for all layers.

With δy the change in a layer's result, and g its gradient for a random direction at the outputs (see `distortion`):

    error = the mean over samples of  ½ Σ over channels (Σ over positions g·δy)²

A weight's error repeats at every position, so the sum over positions comes first. That between channels averages out.
The samples are held out: GPTQ's error on those of its own covariance is up to ten times too small. On MobileNetV2's
layers, this was 1.1 to 1.7 times the KL divergence of running the model once for each.
"""

from collections.abc import Sequence

import numpy as np
import torch

from edgekit.data import Batch
from edgekit.graph import NO_CLIP, OPS, Graph, Node
from edgekit.progress import track
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.executor import Executor, batch_size
from edgekit.quantize.weights import codebooks, low_bit
from edgekit.quantize.weights.int8_rounding import MIN_WEIGHT_SCALE, RowLimits

PROBE_BITS = 4
_MAX_SAMPLES = 50
"""A heuristic: a layer's width changes only with each factor of four in its error."""


def weight_errors(graph: Graph, statistics: Statistics, layers: Sequence[Node]) -> dict[str, float]:
    """Return each layer's error with uniform levels of `PROBE_BITS`. `statistics` keeps them for later calls."""
    unmeasured = [layer for layer in layers if layer.output not in statistics.weight_errors]
    if unmeasured:
        changes = {layer: _rounding_change(graph, statistics, layer) for layer in unmeasured}
        data = (statistics.held_out or statistics.data)[:_MAX_SAMPLES]
        executor, random = Executor(graph), torch.Generator().manual_seed(0)
        batches = track(data.batches(batch_size(graph)), "Weighing layers", data.batch_count(batch_size(graph)))
        errors = sum(_summed_errors(executor, statistics, changes, batch, random) for batch in batches) / len(data)
        statistics.weight_errors |= zip((layer.output for layer in unmeasured), np.ravel(errors).tolist(), strict=True)
    return {layer.output: statistics.weight_errors[layer.output] for layer in layers}


def _rounding_change(graph: Graph, statistics: Statistics, layer: Node) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the change in the layer's weight, and in its corrected bias."""
    weight, inputs = graph[layer.inputs[1]].values, statistics.layer_inputs[layer.output]
    rows, limits = weight.reshape(len(inputs.mean), -1, inputs.terms), RowLimits(2**PROBE_BITS, MIN_WEIGHT_SCALE)
    levels, scale = low_bit.round_to_levels(
        rows, inputs.regularized_covariance(), limits, codebooks.uniform, PROBE_BITS
    )
    change = levels * scale[..., None] - rows
    return torch.tensor(change.reshape(weight.shape)), torch.tensor(-inputs.mean_output_error(change))


def _summed_errors(
    executor: Executor,
    statistics: Statistics,
    changes: dict[Node, tuple[torch.Tensor, torch.Tensor]],
    batch: Batch,
    random: torch.Generator,
) -> np.ndarray:
    graph, values, probed = executor.graph, {}, {layer.output for layer in changes}

    def keep(name: str, value: torch.Tensor) -> None:
        values[name] = value.requires_grad_() if name in probed else value

    with torch.enable_grad():
        feeds = dict(zip(graph.inputs, map(torch.tensor, batch.inputs), strict=True))
        outputs = executor.run(feeds, [*graph.outputs.values()], keep)
        directions = statistics.distortion.random_directions(batch.inputs, outputs, random)
        projection = sum(((y * v).sum() for y, v in zip(outputs, directions, strict=True)), torch.zeros(()))
    if not projection.requires_grad:
        return np.zeros(len(changes))
    gradients = torch.autograd.grad(projection, [values[layer.output] for layer in changes], materialize_grads=True)

    errors = []
    for (layer, change), gradient in zip(changes.items(), gradients, strict=True):
        x, y = values[layer.inputs[0]].detach(), values[layer.output].detach()
        effects = gradient * OPS[layer.op].reference(torch, x, *change, **layer.attrs)
        if layer.clip != NO_CLIP:
            effects *= (layer.clip[0] < y) & (y < layer.clip[1])
        effects = effects.movedim(1, -1) if layer.op == "conv" else effects
        samples = len(batch) if graph[layer.output].shape[0] < 0 else 1
        errors.append(float(effects.reshape(samples, -1, effects.shape[-1]).sum(1).nan_to_num(0, 0, 0).square().sum()))
    return np.array(errors) / 2
