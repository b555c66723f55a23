"""Recognizes x × (1 + erf(x / √2)), which is how older code and most ONNX files spell GELU."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import torch
from torch import fx

from edgekit.capture.context import Context, Value, operator_name
from edgekit.capture.terms import Term


def as_gelu(c: Context, values: Mapping[fx.Node, Any]) -> Value | None:
    """The call in hand as a multiple of a GELU, if it is one."""

    def operands(node: Any, name: str) -> tuple[Any, ...]:
        matches = isinstance(node, fx.Node) and node.op == "call_function" and operator_name(node.target) == name
        return node.args if matches and not node.kwargs else ()

    def number(argument: Any) -> float | None:
        value = values[argument] if isinstance(argument, fx.Node) else argument
        single = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        return float(value) if single else None

    def unscaled(node: Any) -> tuple[Any, float]:
        for name, order, power in (("mul", 1, 1), ("mul", -1, 1), ("div", 1, -1)):
            if (pair := operands(node, name)[::order]) and (factor := number(pair[1])):
                base, scale = unscaled(pair[0])
                return base, scale * factor**power
        return node, 1.0

    factors = [unscaled(argument) for argument in operands(c.node, "mul")]
    for (x, scale), (gate, gate_scale) in (factors, factors[::-1]) if factors else ():
        terms = operands(gate, "add")
        for erf, one in (terms, terms[::-1]) if terms else ():
            if number(one) == 1 and operands(erf, "erf") and (inner := unscaled(erf.args[0]))[0] is x:
                stretch = round(inner[1] * sqrt(2), 6)
                return ((Term(c, values[x]) * stretch).apply("gelu") * (2 * scale * gate_scale / stretch)).value
    return None
