"""Keeping part of a model as it is while the rest trains."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from edgekit.models.untrained import batch_norms
from edgekit.training.objective import Inputs
from edgekit.training.scores import evaluating


def early_layers(model: nn.Module, example: Inputs, share: float) -> set[str]:
    """Return the names of the modules with parameters that run first, and that make up this share of all such."""
    names = {module: name for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    in_order: dict[nn.Module, None] = {}
    with ExitStack() as hooks, evaluating(model):
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: in_order.setdefault(module)))
        model(*example)
    # A late module's parts are late too, even if it reads their weights and never calls them, as attention does.
    late = {part for module in [*in_order][int(share * len(in_order)) :] for part in module.modules()}
    return {name for module, name in names.items() if module not in late}


@contextmanager
def freezing(model: nn.Module, names: Collection[str], all_statistics: bool) -> Iterator[None]:
    """Within the block, the named modules' own parameters and batch-norm statistics do not change.

    With `all_statistics`, no batch norm's statistics do: each normalizes as it does in eval mode.
    """
    modules = [model.get_submodule(name) for name in names]
    parameters = [each for module in modules for each in module.parameters(recurse=False) if each.requires_grad]

    def use_running_statistics(norm: nn.Module, _: Any) -> None:
        norm.training = False

    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(parameter.requires_grad_(False).requires_grad_, True)
        for norm in batch_norms(model):
            if all_statistics or norm in modules:
                stack.enter_context(norm.register_forward_pre_hook(use_running_statistics))
        yield
