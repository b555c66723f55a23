"""The model that a job works on, whichever form of MODEL it came in."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from edgekit.capture import capture
from edgekit.data import Preprocessing
from edgekit.errors import InputError
from edgekit.graph import Graph
from edgekit.models import resolve
from edgekit.report.schema import FileReport


@dataclass
class Subject:
    name: str
    module: torch.nn.Module
    """A copy, in evaluation mode."""
    preprocessing: Preprocessing | None = None
    labels: list[str] | None = None
    random_weights: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def input_names(self) -> list[str] | None:
        """The arguments that a call must give, where the signature tells."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        return required or None

    def predict(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            with torch.no_grad():
                outputs = self.module(*map(torch.tensor, inputs))
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(f"{self.name} cannot run on this data: {error}") from error
        return [leaf.numpy() for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]

    def graph(self, sample: Sequence[np.ndarray]) -> Graph:
        return capture(self.module, sample)

    def describe(self) -> FileReport:
        size_bytes = sum(parameter.nbytes for parameter in self.module.parameters())
        return FileReport(name="PyTorch", format="pytorch", precision="float32", size_bytes=size_bytes)


def open_subject(model: Any, weights: str | os.PathLike[str] | None = None) -> Subject:
    if not isinstance(model, str | os.PathLike | torch.nn.Module):
        raise InputError(f"a model is a torch.nn.Module, a name or a path, not {type(model).__name__}")
    source = resolve(model, None if weights is None else Path(weights))  # type: ignore[arg-type]
    notes = list(source.notes)
    if source.random_weights and not notes:
        notes.append(f"{source.name} has random weights: its answers mean nothing until it is trained")
    module = source.module.cpu().float()
    return Subject(source.name, module, source.preprocessing, source.labels, source.random_weights, notes)
