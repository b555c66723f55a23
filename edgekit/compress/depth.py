"""Depth pruning: removing whole residual blocks.

Each block is skipped in turn, and the one without which the outputs change least is removed first. A gradient would be
cheaper, but says little about so large a change.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.layers import dotted, matching_names
from edgekit.compress.outputs import float_outputs
from edgekit.compress.result import Compressed
from edgekit.compress.surgery import editable_copy
from edgekit.errors import InputError
from edgekit.models.card import apply_edit
from edgekit.models.edits import RemoveBlocks
from edgekit.progress import track
from edgekit.training.objective import Inputs
from edgekit.training.self_distillation import relative_error

_MAX_SAMPLES, _BATCH_SIZE = 64, 8
"""Heuristics: the samples run once for every block that might go."""
_MIN_CORRELATION = 0.3
"""Between a residual block's input and output. A heuristic: without a shortcut, the correlation is near zero."""


def prune_blocks(model: nn.Module, blocks: int, data: Any, *, exclude: Sequence[str] = ()) -> Compressed:
    """Remove the `blocks` least important residual blocks.

    They go one at a time, and the remaining ones are scored again on `data`, which needs no labels. At least one block
    stays. `exclude` takes module names and wildcards.
    """
    model = editable_copy(model)
    samples = CalibrationSamples.of(model, data)
    excluded = matching_names(model, exclude)
    names = [name for name in _residual_blocks(model, samples.example) if name not in excluded]
    if not 0 <= blocks < len(names):
        raise InputError(f"the model has {len(names)} residual blocks and keeps one, so {blocks} cannot go")
    samples = samples.draw(_MAX_SAMPLES, seed=0)
    expected = _outputs_without(model, [], samples)
    chosen: list[str] = []

    def error_without(name: str) -> float:
        outputs = _outputs_without(model, [*chosen, name], samples)
        return sum(float(relative_error(*pair)) for pair in zip(outputs, expected, strict=True))

    for _ in track(range(blocks), "Removing blocks"):
        chosen.append(min((name for name in names if name not in chosen), key=error_without))
    removed = tuple(name for name in names if name in chosen)
    apply_edit(model, RemoveBlocks(layers=removed))
    float_outputs(model, samples.example)  # raises if the model's code cannot do without them
    return Compressed(model, dict.fromkeys(removed, "removed"))


def _outputs_without(model: nn.Module, blocks: Sequence[str], samples: CalibrationSamples) -> list[Tensor]:
    def pass_input_on(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        return inputs[0] if isinstance(output, Tensor) else (inputs[0], *output[1:])

    with ExitStack() as hooks:
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(pass_input_on))
        batches = [float_outputs(model, inputs) for inputs in samples.batches(_BATCH_SIZE)]
    return [torch.cat([output.flatten() for output in outputs]) for outputs in zip(*batches, strict=True)]


def _main_output(output: Any) -> Any:
    """Return a block's features. Transformer blocks often return them as the first of a tuple."""
    return output[0] if isinstance(output, tuple) else output


def _candidate_blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of a `Sequential` or `ModuleList` that have layers and a `forward` of their own."""
    for container_name, container in model.named_modules():
        if not isinstance(container, nn.Sequential | nn.ModuleList):
            continue
        for name, block in container.named_children():
            has_layers = any(list(child.parameters()) for child in block.children())
            if has_layers and not isinstance(block, nn.Sequential):
                yield dotted(container_name, name), block


def _residual_blocks(model: nn.Module, example: Inputs) -> list[str]:
    """Return the outermost candidates whose output has the shape of their input, and correlates with it."""
    residual: list[str] = []

    def check_for_shortcut(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        x = inputs[0] if inputs else None
        y = _main_output(output)
        if isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape:
            correlation = torch.corrcoef(torch.stack([x.flatten(), y.flatten()]))[0, 1]
            if correlation > _MIN_CORRELATION and name not in residual:
                residual.append(name)

    with ExitStack() as hooks:
        for name, block in _candidate_blocks(model):
            hooks.enter_context(block.register_forward_hook(partial(check_for_shortcut, name)))
        float_outputs(model, example)
    return [name for name in residual if not any(name.startswith(f"{outer}.") for outer in residual)]
