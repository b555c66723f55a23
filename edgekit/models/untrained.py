"""Recognizing random weights, and making them behave enough like trained ones to test an export."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from edgekit.errors import InputError
from edgekit.models.card import card_of, update_card


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw weights from `seed`, and leave the caller's random sequence where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def forget(module: nn.Module, seed: int) -> None:
    """Give every layer fresh random weights, in place."""
    with seeded(seed):
        for layer in module.modules():
            if reset := getattr(layer, "reset_parameters", None):
                reset()


def _digest(module: nn.Module) -> str:
    last = [parameter for parameter in module.parameters() if parameter.ndim > 1][-1:]
    return hashlib.sha256(b"".join(p.detach().float().cpu().numpy().tobytes() for p in last)).hexdigest()


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]


def mark_untrained(module: nn.Module) -> None:
    update_card(module, untrained_digest=_digest(module))


def is_untrained(module: nn.Module) -> bool:
    """True if the last layer is as edgekit made it, or if no batch norm has ever seen data."""
    if marked := card_of(module).untrained_digest:
        return marked == _digest(module)
    statistics: list[Any] = [(norm.running_mean, norm.running_var) for norm in batch_norms(module)]
    return bool(statistics) and all((mean == 0).all() and (variance == 1).all() for mean, variance in statistics)


@torch.no_grad()
def settle(module: nn.Module, batches: Iterable[Any]) -> nn.Module:
    """Give `module` non-zero gains and batch-norm statistics from `batches`, in place, and return it in eval mode.

    With the statistics it is born with, a deep network's signal fades until every input gives the same output.
    A batch is an array, a tensor, or a tuple of them for a model with several inputs.
    """
    if is_untrained(module):
        mark_untrained(module)  # its statistics are about to stop giving it away
    module.eval()
    momenta = {norm: norm.momentum for norm in batch_norms(module)}
    count = 0
    try:
        for norm in momenta:
            if norm.affine:
                norm.weight[norm.weight == 0] = 1
            norm.train()
        for count, batch in enumerate(batches, 1):
            for norm in momenta:
                norm.momentum = 1 / count  # a plain mean over the batches
            module(*map(torch.as_tensor, batch if isinstance(batch, tuple | list) else [batch]))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        module.eval()
    if not count:
        raise InputError("there is no data to take batch-norm statistics from")
    return module
