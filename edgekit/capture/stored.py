"""A model that came as a list of operators in a file. It runs as a module, and is traced like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from edgekit.capture import limits
from edgekit.capture.calling import inference
from edgekit.errors import InputError


@dataclass(frozen=True)
class InputSpec:
    name: str | None
    shape: tuple[int | None, ...]
    """Of one sample. None is an open size."""
    dtype: str = "float32"


class StoredModel(torch.nn.Module):
    def __init__(self, path: Path, inputs: Mapping[str, tuple[Sequence[int | None], str]]) -> None:
        """`inputs` has each one's whole shape and its type."""
        super().__init__()
        self.path = path
        batches = {shape[0] if shape else 0 for shape, _ in inputs.values()}
        if len(batches) != 1 or 0 in batches:
            raise InputError(f"the inputs of {path} must all have the batch as their first axis")
        self.batch = batches.pop()
        self.inputs = [
            InputSpec(name, tuple(shape[1:]), "float32" if "float" in dtype else dtype)
            for name, (shape, dtype) in inputs.items()
        ]
        for spec in self.inputs:
            limits.check_elements([length or 1 for length in spec.shape], f"the input `{spec.name}` of {path}")
        self.weights = torch.nn.ParameterList()
        self._weight_names: list[str] = []

    def keep(self, name: str, values: torch.Tensor) -> None:
        self._weight_names.append(name)
        self.weights.append(torch.nn.Parameter(values.float() if values.is_floating_point() else values, False))

    def named_weights(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._weight_names, self.weights, strict=True))

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: torch.Tensor) -> Any:
        # Its operators may have the batch size written into them, and then mix up samples without complaint.
        if self.batch is not None and inputs[0].shape[0] != 1:
            raise ValueError("its batch size is fixed, so it takes one sample at a time")
        return self.run([x.to(getattr(torch, spec.dtype)) for x, spec in zip(inputs, self.inputs, strict=True)])

    def answer(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The file's own outputs, for a batch of the size that it takes."""
        with inference():
            return _arrays(self.run([torch.tensor(x) for x in inputs]))

    def predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._check_inputs(inputs)
        inputs = [x.astype(spec.dtype, copy=False) for x, spec in zip(inputs, self.inputs, strict=True)]
        if self.batch is None:
            return self.answer(inputs)
        rows = [self.answer([x[i : i + 1].repeat(self.batch, 0) for x in inputs]) for i in range(len(inputs[0]))]
        return [np.concatenate([y[: len(y) // self.batch] for y in output]) for output in zip(*rows, strict=True)]

    def check(self, inputs: Sequence[np.ndarray]) -> None:
        """Refuse inputs that do not fit, and a fixed batch that does not come apart into single samples."""
        self._check_inputs(inputs)
        if self.batch in (None, 1):
            return
        single = [x[:1] for x in inputs]
        try:
            with inference(), limits.WithinLimits():
                alone = _arrays(self(*map(torch.tensor, single)))
        except (RuntimeError, IndexError):
            alone = []
        together = self.predict(single) if alone else []
        if not alone or not all(map(_same, alone, together)):
            raise InputError(f"{self.path} runs only batches of {self.batch}: save it with a batch of 1 or an open one")

    def _check_inputs(self, inputs: Sequence[np.ndarray]) -> None:
        if len(inputs) != len(self.inputs):
            raise InputError(f"{self.path} takes {[spec.name for spec in self.inputs]}; the data has {len(inputs)}")
        for spec, x in zip(self.inputs, inputs, strict=True):
            sizes_fit = all(wanted in (None, found) for wanted, found in zip(spec.shape, x.shape[1:], strict=False))
            if not sizes_fit or len(spec.shape) != x.ndim - 1 or (x.dtype.kind == "f") != (spec.dtype == "float32"):
                raise InputError(
                    f"`{spec.name}` of {self.path} takes {spec.dtype} samples of shape {spec.shape}, "
                    f"but the data has {x.dtype} of shape {x.shape[1:]}"
                )


def _arrays(outputs: Any) -> list[np.ndarray]:
    return [leaf.numpy() for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3 * float(np.abs(b).max()))
