"""Translations of arithmetic, activations and reductions."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from edgekit.capture.context import TRANSLATIONS, Context, Unsupported, Value, array, translates
from edgekit.graph import compose


def _same_name(op: str) -> Callable[..., str]:
    return lambda c, *operands: c.elementwise(op, *operands)


_PRIMITIVES = (
    "mul",
    "maximum",
    "minimum",
    "hardswish",
    "silu",
    "sigmoid",
    "tanh",
    "exp",
    "log",
    "sqrt",
    "abs",
    "floor",
)
TRANSLATIONS.update({op: _same_name(op) for op in _PRIMITIVES})


def _times(c: Context, x: Value, alpha: float) -> Value:
    if alpha == 1:
        return x
    return c.elementwise("mul", x, alpha) if isinstance(x, str) else x * alpha


@translates("add")
def add(c: Context, a: Value, b: Value, alpha: float = 1) -> str:
    return c.elementwise("add", a, _times(c, b, alpha))


@translates("sub")
def sub(c: Context, a: Value, b: Value, alpha: float = 1) -> str:
    return c.elementwise("sub", a, _times(c, b, alpha))


@translates("rsub")
def rsub(c: Context, a: Value, b: Value, alpha: float = 1) -> str:
    return sub(c, b, a, alpha)


@translates("neg")
def neg(c: Context, x: str) -> str:
    return c.elementwise("mul", x, -1.0)


@translates("div")
def div(c: Context, a: Value, b: Value, rounding_mode: str | None = None) -> str:
    if rounding_mode:
        raise Unsupported("with a rounding mode")
    return c.elementwise("div", a, b)


@translates("clamp", "clip", "clamp_min")
def clamp(c: Context, x: str, min: Value | None = None, max: Value | None = None) -> str:
    if all(isinstance(bound, int | float | None) for bound in (min, max)):
        low, high = (default if bound is None else float(bound) for bound, default in ((min, -inf), (max, inf)))
        return c.elementwise("clip", x, clip=(low, high))
    x = x if min is None else c.elementwise("maximum", x, min)
    return x if max is None else c.elementwise("minimum", x, max)


@translates("clamp_max")
def clamp_max(c: Context, x: str, max: Value) -> str:
    return clamp(c, x, None, max)


@translates("hardtanh")
def hardtanh(c: Context, x: str, min_val: float = -1.0, max_val: float = 1.0) -> str:
    return clamp(c, x, min_val, max_val)


@translates("relu")
def relu(c: Context, x: str) -> str:
    return clamp(c, x, 0.0)


@translates("relu6")
def relu6(c: Context, x: str) -> str:
    return clamp(c, x, 0.0, 6.0)


@translates("leaky_relu")
def leaky_relu(c: Context, x: str, negative_slope: float = 0.01) -> str:
    return c.elementwise("leaky_relu", x, slope=float(array(negative_slope)))


@translates("hardsigmoid")
def hardsigmoid(c: Context, x: str) -> str:
    return compose.hardsigmoid(c.graph, x)


@translates("gelu")
def gelu(c: Context, x: str, approximate: str = "none") -> str:
    if approximate != "none":
        raise Unsupported("with the tanh approximation")
    return c.elementwise("gelu", x)


@translates("softmax", "_softmax")
def softmax(c: Context, x: str, dim: int, _: Any = None) -> str:
    perm = list(range(len(c.shape(x))))
    perm[dim], perm[-1] = perm[-1], perm[dim]
    last = c.graph.add("softmax", c.graph.add("transpose", c.real(x), perm=tuple(perm)))
    return c.graph.add("transpose", last, perm=tuple(perm))


def _reduction(op: str) -> Callable[..., str]:
    def reduce(c: Context, x: str, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> str:
        axes = tuple(sorted(c.axis(x, d) for d in dim or range(len(c.shape(x)))))
        return c.reshape(c.graph.add(op, c.real(x), axes=axes))

    return reduce


TRANSLATIONS.update({op: _reduction(op) for op in ("mean", "sum", "amax")})
