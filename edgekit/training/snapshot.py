"""Snapshots: the state of a training run in progress, from which it resumes after being killed."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file
from torch import Tensor, nn

from edgekit.distributed import is_main_process
from edgekit.errors import InputError
from edgekit.models.checkpoint import read_header_text, write_tensors
from edgekit.results.training import History


class _SnapshotHeader(BaseModel):
    version: Literal[1] = 1
    run: str
    """The `run_digest` of the run that wrote the file."""
    history: History


def run_digest(objective: nn.Module, *settings: str) -> str:
    """Return a hash that is equal for two runs that start from the same weights with the same settings."""
    digest = hashlib.sha256("\n".join(settings).encode())
    for tensor in objective.state_dict().values():
        digest.update(
            tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
    return digest.hexdigest()


@dataclass
class Snapshot:
    """One run's snapshot file, in safetensors.

    Tensors are named `now/KEY` for the objective's state, `best/KEY` for the best weights so far, and `INDEX/KEY` for
    the optimizer's state of each parameter.
    """

    path: Path
    run_digest: str
    objective: nn.Module
    optimizer: torch.optim.Optimizer

    def save(self, history: History, best: dict[str, Tensor]) -> None:
        parts = {"now": self.objective.state_dict(), "best": best}
        parts |= {str(index): state for index, state in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        write_tensors(self.path, tensors, _SnapshotHeader(run=self.run_digest, history=history))

    def restore(self) -> tuple[History, dict[str, Tensor]]:
        """Load the objective and the optimizer, and return the history and the best weights so far."""
        try:
            header = _SnapshotHeader.model_validate_json(read_header_text(self.path) or "")
        except ValidationError as error:
            raise InputError(f"cannot resume from {self.path}: delete it to start again") from error
        if header.run != self.run_digest:
            raise InputError(
                f"{self.path} belongs to an unfinished run with another model, other data or other options: "
                "repeat that command to finish it, or delete the file to start again"
            )
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(self.path).items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor.clone()  # the next save replaces the mapped file
        self.objective.load_state_dict(parts.pop("now"))
        best = parts.pop("best", {})
        optimizer_state = {int(index): state for index, state in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        return header.history.model_copy(update={"resumed_at": header.history.steps}), best


@dataclass
class Snapshots:
    """The snapshot files beside a checkpoint, one for each call of `fit` that goes into it."""

    checkpoint: Path
    paths: list[Path] = field(default_factory=list)

    def next(self) -> Path:
        """Return the path for the next call. A repeated job gets the same paths in turn."""
        self.paths.append(self.checkpoint.with_suffix(f".{len(self.paths)}.resume"))
        return self.paths[-1]

    def delete(self) -> None:
        if is_main_process():
            for path in self.paths:
                path.unlink(missing_ok=True)
