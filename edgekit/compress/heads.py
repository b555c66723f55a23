"""Attention-head pruning (Michel, Levy and Neubig, 2019, "Are sixteen heads really better than one?").

Each head's output is multiplied by a gate g, and its importance is E|∂loss/∂g|. The gates of the least important heads
are closed, the output projections are refitted to do without them, and they are then cut out.

The paper also normalizes the importances within each layer. That takes heads from the layers that need them most, and
on DeiT-Tiny it does worse than removing heads at random.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from edgekit.compress.arguments import check_share
from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.curvature import measure_curvature, refit
from edgekit.compress.gradients import gate_importance
from edgekit.compress.layers import dotted, matching_names
from edgekit.compress.outputs import float_outputs, reproduces
from edgekit.compress.result import Compressed
from edgekit.compress.surgery import editable_copy, replace_tensors, select_outputs, unpack_attention
from edgekit.errors import InputError
from edgekit.training.objective import Inputs

# What model libraries call the query, key and value projections, and the output projection.
_PROJECTION_NAMES = (
    (("qkv",), "proj"),
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("q_lin", "k_lin", "v_lin"), "out_lin"),
    (("self.query", "self.key", "self.value"), "output.dense"),
    (("attention.query", "attention.key", "attention.value"), "output.dense"),
)
# What they call the number of heads, and the width of all heads together.
_HEAD_COUNT_ATTRIBUTES = ("num_heads", "num_attention_heads", "n_heads")
_WIDTH_ATTRIBUTES = ("attn_dim", "all_head_size")

_SHARE_PER_SCORING = 0.1
"""The share of all heads that is removed before the rest are scored again, as in the paper."""


@dataclass(frozen=True)
class _AttentionLayer:
    """Where the parts of one attention layer are in the model, as dotted names."""

    qkv_projections: tuple[str, ...]
    """Three linear layers, or a single one that computes queries, keys and values side by side."""
    output_projection: str
    owner: str
    """The module whose attributes give the number of heads."""
    head_count: int


_AttentionLayers = Mapping[str, _AttentionLayer]


def prune_heads(
    model: nn.Module, heads: float, data: Any, *, exclude: Sequence[str] = (), random_seed: int | None = None
) -> Compressed:
    """Remove the least important `heads` share of all attention heads.

    They go a tenth at a time, and the remaining ones are scored again on `data`, which needs no labels. Every layer
    keeps at least one head, and is refitted to its original outputs. With `random_seed`, heads are chosen at random
    instead, as a baseline. `exclude` takes module names and wildcards.
    """
    check_share("heads", heads)
    model = editable_copy(model)
    unpack_attention(model)
    samples = CalibrationSamples.of(model, data)
    layers, skipped = _find_attention(model, matching_names(model, exclude))
    for name in _layers_with_fixed_heads(model, layers, samples.example):
        skipped[name] = "its code depends on the number of heads"
        del layers[name]
    if not layers:
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "it has no attention of a known form"
        raise InputError(f"the model has no heads to remove: {reasons}")

    kept_heads = _choose_heads(model, layers, heads, samples, random_seed)
    _refit_projections(model, layers, kept_heads, samples)
    _cut_heads(model, layers, kept_heads)
    changed = {name: f"{layers[name].head_count} to {len(kept)} heads" for name, kept in kept_heads.items()}
    return Compressed(model, changed, skipped)


def _find_attention(model: nn.Module, excluded: set[str]) -> tuple[dict[str, _AttentionLayer], dict[str, str]]:
    """Return the attention layers of a known form, and the reason why each of the others cannot be pruned."""
    modules = dict(model.named_modules())
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    layers, skipped = {}, {}
    for name, module in modules.items():
        if isinstance(module, nn.MultiheadAttention):  # `unpack_attention` replaced all that it could
            skipped[name] = "it has extra keys, is a subclass, or is the whole model"
        for qkv_names, output_name in _PROJECTION_NAMES:
            qkv_projections = tuple(dotted(name, qkv_name) for qkv_name in qkv_names)
            output_projection = dotted(name, output_name)
            if not linears.keys() >= {*qkv_projections, output_projection}:
                continue
            owner = qkv_projections[0].rpartition(".")[0]
            head_count = _head_count(modules[owner])
            qkv_width = sum(linears[projection].out_features for projection in qkv_projections)
            if name in excluded:
                skipped[name] = "excluded"
            elif head_count < 2 or qkv_width != 3 * linears[output_projection].in_features:
                skipped[name] = "it has one head, does not count them, or shares keys among them"
            else:
                layers[name] = _AttentionLayer(qkv_projections, output_projection, owner, head_count)
    return layers, skipped


def _head_count(owner: nn.Module) -> int:
    """Return the number of heads that the module states, or 0 if it states none."""
    for attribute in _HEAD_COUNT_ATTRIBUTES:
        if hasattr(owner, attribute):
            return getattr(owner, attribute)
    return 0


def _layers_with_fixed_heads(model: nn.Module, layers: _AttentionLayers, example: Inputs) -> list[str]:
    """Return the layers that break when their first head is cut out, as those with a bias table per head do."""
    all_but_first = {name: torch.arange(1, layer.head_count) for name, layer in layers.items()}
    if _can_cut(model, layers, all_but_first, example):
        return []
    return [name for name, kept in all_but_first.items() if not _can_cut(model, layers, {name: kept}, example)]


def _can_cut(model: nn.Module, layers: _AttentionLayers, kept_heads: Mapping[str, Tensor], example: Inputs) -> bool:
    """Return whether cutting out the other heads gives the same outputs as closing their gates."""
    gates = {name: torch.zeros(layers[name].head_count).index_fill(0, kept, 1) for name, kept in kept_heads.items()}
    with _gated(model, layers, gates):
        expected = float_outputs(model, example)
    trial = copy.deepcopy(model)
    _cut_heads(trial, layers, kept_heads)
    return reproduces(trial, example, expected)


def _choose_heads(
    model: nn.Module, layers: _AttentionLayers, share: float, samples: CalibrationSamples, random_seed: int | None
) -> dict[str, Tensor]:
    """Return the indices of the heads that stay, for each layer that loses any."""
    total = sum(layer.head_count for layer in layers.values())
    remove_count = round(share * total)
    removable = total - len(layers)
    if remove_count > removable:
        raise InputError(f"each layer keeps a head, so at most {removable} of the {total} can go, not {remove_count}")

    gates = {name: torch.ones(layer.head_count, requires_grad=True) for name, layer in layers.items()}
    gate_list = list(gates.values())
    generator = torch.Generator().manual_seed(random_seed or 0)
    heads_per_scoring = math.ceil(_SHARE_PER_SCORING * total)
    with _gated(model, layers, gates):
        for removed in range(0, remove_count, heads_per_scoring):
            if random_seed is None:
                scores = gate_importance(model, gate_list, samples)
            else:
                scores = [torch.rand(len(gate), generator=generator) for gate in gate_list]
            for _ in range(min(heads_per_scoring, remove_count - removed)):
                _close_lowest_gate(gate_list, scores)
    return {name: gate.nonzero()[:, 0] for name, gate in gates.items() if not gate.all()}


def _close_lowest_gate(gates: list[Tensor], scores: list[Tensor]) -> None:
    """Close the open gate with the lowest score, among the layers that have more than one open."""
    candidates = []
    for layer, gate in enumerate(gates):
        open_heads = gate.nonzero()[:, 0].tolist()
        if len(open_heads) > 1:
            candidates += [(float(scores[layer][head]), layer, head) for head in open_heads]
    _, layer, head = min(candidates)
    gates[layer].data[head] = 0


def _gated(model: nn.Module, layers: _AttentionLayers, gates: Mapping[str, Tensor]) -> ExitStack:
    """Return a context in which each head's input to the output projection is multiplied by its gate."""

    def apply_gate(gate: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        head_width = inputs[0].shape[-1] // len(gate)
        return inputs[0] * gate.repeat_interleave(head_width)

    hooks = ExitStack()
    for name, gate in gates.items():
        projection = model.get_submodule(layers[name].output_projection)
        hooks.enter_context(projection.register_forward_pre_hook(partial(apply_gate, gate)))
    return hooks


def _refit_projections(
    model: nn.Module, layers: _AttentionLayers, kept_heads: Mapping[str, Tensor], samples: CalibrationSamples
) -> None:
    """Fit each output projection, in place, to give its outputs from the heads that stay."""
    projections: dict[str, Any] = {name: model.get_submodule(layers[name].output_projection) for name in kept_heads}
    for name, curvature in measure_curvature(model, projections, samples).items():
        projection = projections[name]
        dense = projection.weight.detach().clone()
        is_kept = torch.isin(torch.arange(layers[name].head_count), kept_heads[name])
        keep = is_kept.repeat_interleave(dense.shape[1] // len(is_kept)) & (dense != 0)
        projection.weight.data = refit(dense, keep, curvature)
        if projection.bias is not None:
            projection.bias.data += (dense - projection.weight.data) @ curvature.mean_patch[0]


def _cut_heads(model: nn.Module, layers: _AttentionLayers, kept_heads: Mapping[str, Tensor]) -> None:
    """Keep only these heads' rows of the query, key and value projections, and their columns of the output's."""
    tensors: dict[str, Tensor] = {}
    attributes: dict[str, int] = {}
    for name, kept in kept_heads.items():
        layer = layers[name]
        output_key = dotted(layer.output_projection, "weight")
        output_weight = model.get_parameter(output_key).detach()
        width = output_weight.shape[1]
        features = torch.arange(width).reshape(layer.head_count, -1)[kept].flatten()
        tensors[output_key] = output_weight[:, features]

        is_fused = len(layer.qkv_projections) == 1
        rows = torch.cat([features, features + width, features + 2 * width]) if is_fused else features
        for projection in layer.qkv_projections:
            tensors |= select_outputs(projection, model.get_submodule(projection), rows)

        owner = model.get_submodule(layer.owner)
        values = dict.fromkeys(_HEAD_COUNT_ATTRIBUTES, len(kept)) | dict.fromkeys(_WIDTH_ATTRIBUTES, len(features))
        attributes |= {dotted(layer.owner, key): value for key, value in values.items() if hasattr(owner, key)}
    replace_tensors(model, tensors, attributes)
