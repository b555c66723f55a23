"""From a module, through `torch.export`, to a graph."""

import copy
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from edgekit.capture import aten_layers, aten_math, aten_shapes  # noqa: F401  (they fill TRANSLATIONS)
from edgekit.capture.context import TRANSLATIONS, BatchIsFixed, Context, Unsupported, shape_of
from edgekit.errors import InputError
from edgekit.graph import Graph
from edgekit.graph.rewrites import simplify


class _NeedsDecomposing(Exception):
    """Worth a second, slower trace that removes mutation and breaks unknown operators into simpler ones."""


def capture(module: torch.nn.Module, sample: Sequence[np.ndarray]) -> Graph:
    """Trace a copy of `module` in evaluation mode. `sample` is one batch of inputs; only its first row is used."""
    module = copy.deepcopy(module).cpu().float().eval()
    single = tuple(torch.tensor(x[:1]) for x in sample)
    try:
        with torch.no_grad():
            module(*(x.clone() for x in single))
    except Exception as error:
        shapes = ", ".join(str(list(x.shape)) for x in single)
        raise InputError(f"{type(module).__name__} does not run on input of shape {shapes}: {error}") from error

    # torch.export takes a dimension of 1 as fixed, so an open batch is traced with 2.
    pair = tuple(torch.cat([x, x]) for x in single)
    open_batch = torch.export.ShapesCollection()
    for x in pair:
        open_batch[x] = {0: Dim.AUTO}
    try:
        graph = from_program(_export(module, pair, open_batch))
        if all(graph[x].shape[0] == -1 for x in graph.inputs):
            return graph
    except (BatchIsFixed, _NotTraceable):
        pass
    return from_program(_export(module, single, None))


class _NotTraceable(InputError):
    pass


def _export(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], dynamic_shapes: Any) -> ExportedProgram:
    try:
        with torch.no_grad():
            return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise _NotTraceable(f"torch.export cannot trace {type(module).__name__}: {reason}") from error


def from_program(program: ExportedProgram) -> Graph:
    try:
        if _mutates_shared_memory(program.graph):
            raise _NeedsDecomposing
        graph = _translate(program, final=False)
    except _NeedsDecomposing:
        table = {op: f for op, f in torch.export.default_decompositions().items() if _name(op) not in TRANSLATIONS}
        graph = _translate(program.run_decompositions(table), final=True)
    return simplify(graph.pruned())


def _name(target: Any) -> str:
    name = getattr(target, "overloadpacket", target).__name__
    return name if name.endswith("__") else name.removesuffix("_")


def _mutates_shared_memory(graph: fx.Graph) -> bool:
    """Whether an in-place operator changes a weight, or a tensor that is read later under another name."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        is_view = node.target is operator.getitem or (schema and schema.returns and schema.returns[0].alias_info)
        aliases[node] = aliases[node.all_input_nodes[0]] if is_view and node.all_input_nodes else []
        if schema and schema.is_mutable:
            read_later = any(order[user] > order[node] for alias in aliases[node] for user in alias.users)
            if read_later or not aliases[node] or aliases[node][0].op == "placeholder":
                return True
        aliases[node].append(node)
    return False


def _translate(program: ExportedProgram, final: bool) -> Graph:
    graph = Graph()
    context, problems = Context(graph), []
    stored = {**program.state_dict, **program.constants}
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    values: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and specs[node.name].kind is not InputKind.USER_INPUT:
            values[node] = stored[specs[node.name].target or ""].detach()
        elif node.op == "placeholder":
            values[node] = _declare(graph, node.name, node.meta["val"])
        elif node.op == "call_function":
            graph.module, context.result = _module_path(node), node.meta.get("val")
            try:
                values[node] = _call(context, node, *fx.node.map_arg((node.args, node.kwargs), values.get))
            except Unsupported as reason:
                if not final:
                    raise _NeedsDecomposing from reason
                problems.append(f"{_name(node.target)} {reason}".strip() + f", in {_place(node)}")
                values[node] = pytree.tree_map(lambda t: _declare(graph, graph.fresh_name("gap"), t), context.result)
        elif node.op == "output":
            results = zip(program.graph_signature.output_specs, fx.node.map_arg(node.args[0], values.get), strict=True)
            leaves = [value for spec, value in results if spec.kind is OutputKind.USER_OUTPUT]
            graph.structure = _name_outputs(context, pytree.tree_unflatten(leaves, program.call_spec.out_spec), "")
    if problems:
        raise InputError("unsupported operators:\n  " + "\n  ".join(dict.fromkeys(problems)))
    return graph


def _declare(graph: Graph, name: str, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    dtype = "float32" if example.is_floating_point() else str(example.dtype).removeprefix("torch.")
    return graph.input(name, shape_of(example), dtype)


def _call(context: Context, node: fx.Node, args: Any, kwargs: Any) -> Any:
    name = _name(node.target)
    if name.startswith(("_assert", "sym_constrain")):
        return None
    if isinstance(context.result, torch.SymInt | torch.SymBool):
        return context.result
    if node.target is operator.getitem:
        return args[0][args[1]]
    leaves = pytree.tree_leaves((args, kwargs))
    computed = any(isinstance(x, str) and x in context.graph.tensors for x in leaves)
    if not computed and not any(isinstance(x, torch.SymInt) for x in leaves):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and name not in TRANSLATIONS:
            raise Unsupported("draws random numbers")
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if name not in TRANSLATIONS or not computed:
        raise Unsupported("") if computed else BatchIsFixed()
    return TRANSLATIONS[name](context, *args, **kwargs)


def _module_path(node: fx.Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0] if stack else ""


def _place(node: fx.Node) -> str:
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    line = next((f" ({path}:{line})" for path, line in reversed(frames) if "/torch/" not in path), "")
    return (f"module `{path}`" if (path := _module_path(node)) else "the model's own forward") + line


def _name_outputs(context: Context, value: Any, path: str) -> Any:
    """Register the outputs, and return their nesting as the manifest has it."""
    graph = context.graph
    if isinstance(value, dict):
        items = {str(key): item for key, item in value.items() if item is not None}
        return {"dict": {k: _name_outputs(context, v, f"{path}.{k}" if path else k) for k, v in items.items()}}
    if isinstance(value, list | tuple):
        parts = [_name_outputs(context, item, f"{path or 'output'}.{i}") for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": parts}
    if not isinstance(value, str):
        raise InputError(f"the model's {path or 'output'} is not a tensor that depends on its input")
    port = path or "output"
    graph.outputs[f"{port}_out" if port in graph.inputs else port] = value
    return len(graph.outputs) - 1
