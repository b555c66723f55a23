"""Reads what `torch.export.save` wrote, as data.

`torch.export.load` unpickles parts of the archive, evaluates its shape expressions and calls whatever it names.
This reads only the JSON and the raw tensors, and calls only tensor operators and arithmetic on sizes.
"""

import json
import operator
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import serialize
from torch.fx.traceback import annotate

from edgekit.capture import limits
from edgekit.capture.stored import StoredModel
from edgekit.capture.translation import UnsupportedOperators, place
from edgekit.errors import InputError

Json = dict[str, Any]

_SCHEMA_MAJOR = 8
_MAX_JSON_BYTES = 200_000_000
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod")},
    **{f"_operator.{name}": getattr(operator, name) for name in ("neg", "eq", "ne", "lt", "le", "gt", "ge", "and_")},
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int", "sym_not")},
}
# Gradients and autocasting do not matter here, so these only call their block. By the block's place in the arguments.
_WRAPPERS = {"torch.ops.higher_order.wrap_with_set_grad_enabled": 1, "torch.ops.higher_order.wrap_with_autocast": 4}
_ENUMS = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_KEYWORD = 2


def read_pt2(path: Path) -> "Pt2Model":
    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_weight_bytes(sum(entry.file_size for entry in archive.infolist()), str(path))
            return Pt2Model(path, zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/"))
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError) as error:
        raise InputError(f"{path} is not a whole archive from torch.export.save of PyTorch 2.9 or later") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path} is a damaged .pt2 file ({type(error).__name__}: {error})") from error


class Pt2Model(StoredModel):
    def __init__(self, path: Path, root: zipfile.Path) -> None:
        program = _read_json(root / "models/model.json")
        if program["schema_version"]["major"] != _SCHEMA_MAJOR:
            raise InputError(f"{path} is from PyTorch {program.get('torch_version')}, whose format edgekit cannot read")
        module = program["graph_module"]
        graph, specs = module["graph"], [_only(spec) for spec in module["signature"]["input_specs"]]
        given = [spec["arg"]["as_tensor"]["name"] for kind, spec in specs if kind == "user_input"]
        metas = {name: graph["tensor_values"][name] for name in given}
        super().__init__(path, {name: (_sizes(meta["sizes"]), _dtype_name(meta)) for name, meta in metas.items()})

        nodes = list(_all_nodes(graph))
        limits.check_operators(len(nodes), str(path))
        if unknown := [node for node in nodes if node["target"] not in _WRAPPERS and not _function(node["target"])]:
            raise UnsupportedOperators([f"{node['target']}, in {place(**_origin(node))}" for node in unknown])
        stored = _read_tensors(path, root, "weights") | _read_tensors(path, root, "constants")
        for kind, spec in specs:
            if kind in ("parameter", "buffer", "tensor_constant"):
                self.keep(spec["arg"]["name"], stored[spec[f"{kind}_name"]])
        self._graph = graph
        self._is_result = ["user_output" in spec for spec in module["signature"]["output_specs"]]
        self._nesting = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        known = {spec.name or "": x for spec, x in zip(self.inputs, inputs, strict=True)}
        outputs = _run_block(self._graph, known | self.named_weights())
        return _nested(self._nesting, (y for y, wanted in zip(outputs, self._is_result, strict=True) if wanted))


def _read_json(entry: zipfile.Path) -> Json:
    with entry.open("rb") as file:
        return json.loads(file.read(_MAX_JSON_BYTES))


def _only(union: Json) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


def _sizes(sizes: list[Json]) -> list[Any]:
    return [size.get("as_int") for size in sizes]


def _dtype_name(meta: Json) -> str:
    return str(_ENUMS["as_scalar_type"][meta["dtype"]]).removeprefix("torch.")


def _read_tensors(path: Path, root: zipfile.Path, kind: str) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, entry in _read_json(root / f"data/{kind}/model_{kind}_config.json")["config"].items():
        if entry["use_pickle"]:
            raise InputError(f"{path} holds `{name}` as a pickle, which could run code: save it with plain tensors")
        meta, content = entry["tensor_meta"], bytearray((root / f"data/{kind}/{entry['path_name']}").read_bytes())
        dtype, sizes = getattr(torch, _dtype_name(meta)), _sizes(meta["sizes"])
        limits.check_elements(sizes, f"`{name}` of {path}")
        flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        tensors[name] = flat.as_strided(sizes, _sizes(meta["strides"]), meta["storage_offset"]["as_int"])
    return tensors


def _all_nodes(graph: Json) -> Iterator[Json]:
    for node in graph["nodes"]:
        yield node
        if node["target"] in _WRAPPERS:
            yield from _all_nodes(node["inputs"][_WRAPPERS[node["target"]]]["arg"]["as_graph"]["graph"])


def _function(target: str) -> Callable[..., Any] | None:
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if not target.startswith("torch.ops.aten.") or not hasattr(torch.ops.aten, name):
        return _ON_SIZES.get(target)
    op = getattr(getattr(torch.ops.aten, name), overload, None)
    if not isinstance(op, torch._ops.OpOverload):
        return None
    if name.startswith(("_assert", "sym_constrain")):
        return lambda *args, **kwargs: None
    # ATen also has operators that read and write files, and print.
    outside = not op._schema.returns or any(argument.name == "filename" for argument in op._schema.arguments)
    return None if outside else op


def _origin(node: Json) -> dict[str, str]:
    innermost = node["metadata"].get("nn_module_stack", ",").split(";")[-1]
    return {"module": innermost.split(",")[1], "stack_trace": node["metadata"].get("stack_trace", "")}


def _value(argument: Json, known: Json) -> Any:
    kind, value = _only(argument)
    if kind in ("as_tensor", "as_name"):
        return known[value["name"] if kind == "as_tensor" else value]
    if kind in _ENUMS:
        constant = _ENUMS[kind][value]
        return torch.float32 if getattr(constant, "is_floating_point", False) else constant
    if kind in ("as_none", "as_device"):
        return None if kind == "as_none" else torch.device("cpu")
    if kind == "as_tensors":
        return [known[item["name"]] for item in value]
    if isinstance(value, list):
        return [_value(item if isinstance(item, dict) else {kind[:-1]: item}, known) for item in value]
    return _value(value, known) if isinstance(value, dict) else float(value) if kind == "as_float" else value


def _bind(argument: Json, result: Any, known: Json) -> None:
    kind, value = _only(argument)
    if kind == "as_tensors":
        known.update({item["name"]: part for item, part in zip(value, result, strict=True)})
    elif isinstance(value, dict):
        known[value.get("name") or value.get("as_name", "")] = result


def _run_block(graph: Json, known: Json) -> list[Any]:
    for node in graph["nodes"]:
        inputs = node["inputs"]
        if (position := _WRAPPERS.get(node["target"])) is not None:
            block, inner = inputs[position]["arg"]["as_graph"]["graph"], Json()
            for parameter, given in zip(block["inputs"], inputs[position + 1 :], strict=True):
                _bind(parameter, _value(given["arg"], known), inner)
            results = _run_block(block, inner)
            results = [results] if len(node["outputs"]) == 1 and "as_tensors" in node["outputs"][0] else results
        else:
            args = [_value(x["arg"], known) for x in inputs if x["kind"] != _KEYWORD]
            kwargs = {x["name"]: _value(x["arg"], known) for x in inputs if x["kind"] == _KEYWORD}
            with annotate(_origin(node)):
                result = _function(node["target"])(*args, **kwargs)  # type: ignore[misc]
            results = result if len(node["outputs"]) > 1 else [result]
        for output, result in zip(node["outputs"], results, strict=False):
            _bind(output, result, known)
    return [_value(output, known) for output in graph["outputs"]]


def _nested(spec: Json, leaves: Iterator[Any]) -> Any:
    """A container whose context lists its keys, such as a Hugging Face output, becomes a dict."""
    if spec["type"] is None:
        return next(leaves)
    parts = [_nested(child, leaves) for child in spec["children_spec"]]
    context = spec["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
    if isinstance(keys, list) and len(keys) == len(parts) and all(isinstance(key, str | int) for key in keys):
        return dict(zip(keys, parts, strict=True))
    return parts if spec["type"] == "builtins.list" else tuple(parts)
