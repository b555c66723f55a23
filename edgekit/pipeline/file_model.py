"""A model file as the pipeline sees every model: with the batch first, and its state kept apart from its answers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edgekit.data import Preprocessing
from edgekit.manifest import Manifest, Port
from edgekit.runtimes.batch_first import answer_outputs, fed_inputs, predict_batch_first


class Runner(Protocol):
    manifest: Manifest

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class Recorder:
    """Runs a file, and keeps each call's outputs. Inputs are large, so they are kept only on request."""

    def __init__(self, run: Runner, *, keep_inputs: bool = False) -> None:
        self.manifest, self._run, self._keep_inputs = run.manifest, run, keep_inputs
        self.inputs: list[list[np.ndarray]] = []
        self.outputs: list[list[np.ndarray]] = []

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._keep_inputs:
            self.inputs.append([*map(np.asarray, inputs)])
        self.outputs.append(self._run.run(inputs))
        return self.outputs[-1]


def input_ports(manifest: Manifest) -> list[Port]:
    return [*map(_with_batch_first, fed_inputs(manifest))]


def answer_ports(manifest: Manifest) -> list[Port]:
    """Return the outputs other than the state."""
    return [*map(_with_batch_first, answer_outputs(manifest))]


def _with_batch_first(port: Port) -> Port:
    if port.batch_axis == 0:
        return port
    batch = 1 if port.batch_axis is None else port.shape[port.batch_axis]
    return port.model_copy(update={"shape": (batch, *port.sample_shape), "batch_axis": 0})


def predict_file(run: Runner, used: Preprocessing | None, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`used` is the preprocessing that the inputs went through, if that may not be the file's."""
    return predict_batch_first(run.manifest, lambda own: run.run(file_inputs(run.manifest, own, used)), inputs)


def file_inputs(manifest: Manifest, inputs: Sequence[np.ndarray], used: Preprocessing | None) -> list[np.ndarray]:
    """Return the model's inputs as a file takes them: raw pixels where it normalizes them itself."""
    converted = list(inputs)
    for index, port in enumerate(manifest.inputs):
        if port.pixels and converted[index].dtype.kind == "f":
            preprocessing = used or Preprocessing.model_validate(manifest.preprocessing)
            converted[index] = preprocessing.to_pixels(converted[index])
    return converted
