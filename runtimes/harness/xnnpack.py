"""Finding which of a file's nodes each of XNNPACK's kernels came from.

The profiler gives only kernel names. XNNPACK keeps the nodes' order, but merges some and adds kernels of its own,
so the two sequences are aligned like two versions of a text.
"""

from __future__ import annotations

from typing import Any, Sequence

# A kernel's name starts with one of these.
_KERNELS = {
    "CONV_2D": ("Convolution", "Fully Connected"),
    "DEPTHWISE_CONV_2D": ("Convolution",),
    "TRANSPOSE_CONV": ("Deconvolution",),
    "FULLY_CONNECTED": ("Fully Connected", "Dynamic Fully Connected"),
    "BATCH_MATMUL": ("Batch Matrix", "Fully Connected"),
    "AVERAGE_POOL_2D": ("Average Pooling",),
    "MAX_POOL_2D": ("Max Pooling",),
    "MEAN": ("Mean", "Reduce", "Sum"),
    "SUM": ("Sum", "Reduce"),
    "PAD": ("Constant Pad",),
    "RESIZE_BILINEAR": ("Resize",),
    "SOFTMAX": ("Softmax",),
    "TRANSPOSE": ("Transpose",),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE"), ("Slice", "Copy")),
    **dict.fromkeys(("CONCATENATION", "RESHAPE", "SPLIT", "SQUEEZE", "EXPAND_DIMS"), ("Copy", "Static")),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), ("Convert", "Unary")),
    **dict.fromkeys(("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"), ("Clamp", "Unary")),
    "LOGISTIC": ("Sigmoid", "Unary"),
}
_HEAVY = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


def _affinity(operator: str, kernel: str) -> int:
    # Elementwise kernels begin like their operator (MUL, Multiply), unless several were merged into one.
    if not kernel.startswith(_KERNELS.get(operator, (operator[:3].title(), "Unary", "Binary"))):
        return 0
    return 10 if operator in _HEAVY else 1  # the heavy ones are never merged away, and anchor the rest


def align(operators: Sequence[str], kernels: Sequence[str]) -> list[int]:
    """For each kernel, the index of its operator. An added kernel counts for the operator before it."""
    best: list[list[Any]] = [[0] * (len(kernels) + 1) for _ in range(len(operators) + 1)]
    for i in reversed(range(len(operators))):
        for k in reversed(range(len(kernels))):
            best[i][k] = max(best[i + 1][k], best[i][k + 1], best[i + 1][k + 1] + _affinity(operators[i], kernels[k]))
    owners: list[int] = []
    i = 0
    while len(owners) < len(kernels):
        k = len(owners)
        affinity = _affinity(operators[i], kernels[k]) if i < len(operators) else 0
        if affinity and best[i][k] == best[i + 1][k + 1] + affinity:
            owners.append(i)
            i += 1
        elif best[i][k] == best[i][k + 1]:
            owners.append(owners[-1] if owners else 0)
        else:
            i += 1
    return owners
