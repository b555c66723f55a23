"""The rewrite rule that finds channel shuffles, however a model spells them.

As reshapes and transposes, a shuffle hides which channel is which. Then no channel can have a scale of its own, on
either side of it. So a chain of moves is run on the positions of its input's values, to see what it does.
"""

from math import prod

import numpy as np

from edgekit.graph import compose
from edgekit.graph.ir import NO_CLIP, Graph, Node
from edgekit.graph.ops import Shape
from edgekit.graph.rewriting import RewriteContext
from edgekit.graph.sizes import is_open, typical

_PROBE_BATCH = 2
"""Enough to show that a chain keeps samples apart."""


def recognize_shuffle(context: RewriteContext, node: Node) -> str | None:
    """Turn reshapes, transposes and slices that only pick whole channels into a gather, or a slice of one."""
    graph = context.graph
    chain = _moves_since_feature_map(context, node) if node.op == "reshape" else []
    if not any(move.op == "transpose" for move in chain):
        return None
    x = chain[0].inputs[0]
    picked = _picked_channels(graph[x].shape, chain)
    if picked is None:
        return None

    # A shuffle and a split, written as one, pick every g-th channel. Runtimes are fast only at the whole shuffle.
    channels, count = graph[x].channels, len(picked)
    if count == channels or channels % count:
        return compose.take(graph, x, 1, picked)
    shuffle = np.arange(channels).reshape(count, -1).T.ravel()
    start = picked[0] * count
    if not np.array_equal(shuffle[start : start + count], picked):
        return compose.take(graph, x, 1, picked)
    shuffled = _existing_gather(graph, x, shuffle) or compose.take(graph, x, 1, shuffle)
    return compose.crop(graph, shuffled, 1, int(start), int(start + count))


def _moves_since_feature_map(context: RewriteContext, last: Node) -> list[Node]:
    """Return the moves that lead to `last` from a tensor with the same batch, height and width, if there is one."""
    graph = context.graph
    shape = graph[last.output].shape
    chain: list[Node] = []
    node: Node | None = last if len(shape) == 4 and not is_open(shape[1]) else None
    while node and node.op in ("reshape", "transpose", "slice") and node.clip == NO_CLIP:
        chain.insert(0, node)
        source = graph[node.inputs[0]]
        if source.quantization or (node.op == "slice" and is_open(node.attrs)):
            break
        if len(source.shape) == 4 and (source.shape[0], source.shape[2:]) == (shape[0], shape[2:]):
            return [] if is_open(source.shape[1]) else chain
        node = context.producers.get(source.name)
    return []


def _picked_channels(shape: Shape, chain: list[Node]) -> np.ndarray | None:
    """Return the channel that each of the result's is a copy of, or None if the chain does anything else."""
    concrete = _with_probe_batch(shape)
    start = np.arange(prod(concrete)).reshape(concrete)
    positions = start
    for move in chain:
        if move.op == "reshape":
            positions = positions.reshape(_with_probe_batch(move.attrs["shape"]))
        elif move.op == "transpose":
            positions = positions.transpose(move.attrs["perm"])
        else:
            kept = np.arange(move.attrs["start"], move.attrs["stop"], move.attrs["step"])
            positions = positions.take(kept, move.attrs["axis"])
    picked = positions[0, :, 0, 0] // prod(concrete[2:]) % concrete[1]
    return picked if np.array_equal(positions, start[:, picked]) else None


def _with_probe_batch(shape: Shape) -> Shape:
    return tuple(-length * _PROBE_BATCH if length < 0 else length for length in typical(shape))


def _existing_gather(graph: Graph, x: str, indices: np.ndarray) -> str | None:
    for node in reversed(graph.nodes):
        is_match = node.op == "gather" and node.inputs[0] == x and node.attrs["axis"] == 1
        if is_match and np.array_equal(graph[node.inputs[1]].data, indices):  # type: ignore[arg-type]
            return node.output
    return None


def shuffle_groups(indices: np.ndarray | None, length: int) -> int | None:
    """Return the number of groups, if gathering these indices is a channel shuffle."""
    if indices is None or indices.shape != (length,) or length < 2:
        return None
    group_size = int(indices[1])
    if not group_size or length % group_size:
        return None
    is_shuffle = np.array_equal(indices, np.arange(length).reshape(-1, group_size).T.ravel())
    return length // group_size if is_shuffle else None
