"""Turning a MODEL argument into a torch module with its preprocessing and labels."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from edgekit.data import Preprocessing
from edgekit.errors import InputError
from edgekit.models import foreign, zoo
from edgekit.models.card import Origin, card_of, update_card
from edgekit.models.download import WeightsUnavailable, read_weights
from edgekit.models.untrained import is_untrained


@dataclass
class Source:
    module: nn.Module
    """In eval mode, and never the caller's own object."""
    name: str
    preprocessing: Preprocessing | None
    labels: list[str] | None
    random_weights: bool
    notes: list[str] = field(default_factory=list)
    """What the user must be told, such as why the weights are random."""


def resolve(model: str | Path | nn.Module, weights: Path | None = None) -> Source:
    """Take a zoo name, `timm:NAME`, `torchvision:NAME`, `file.py:factory`, a checkpoint or a module.

    Where published weights cannot be had, the model gets seeded random ones, and the result says so.
    """
    notes = []
    if isinstance(model, nn.Module):
        module = copy.deepcopy(model)
    else:
        origin = Origin(model=str(model))
        try:
            module = build(origin, pretrained=weights is None)
        except WeightsUnavailable as error:
            module = build(origin, pretrained=False)
            notes.append(f"{model} has random weights: {error}. Give it a file with --weights, or train it.")
    if hasattr(module, "pretrained_cfg") and card_of(module).preprocessing is None:
        update_card(module, **foreign.describe_timm(module))
    if weights is not None:
        _load_weights(module, Path(weights))
    card = card_of(module)
    return Source(module.eval(), card.name, card.preprocessing, card.labels, is_untrained(module), notes)


def build(origin: Origin, pretrained: bool) -> nn.Module:
    prefix, _, name = origin.model.rpartition(":")
    if prefix.endswith(".py"):
        return foreign.from_file(Path(prefix), name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # so that `validate --reference NAME` rebuilds what `export NAME` used
        if prefix == "timm":
            return foreign.from_timm(name, pretrained)
        if prefix == "torchvision":
            return foreign.from_torchvision(name, pretrained)
        if origin.model in zoo.ZOO:
            return zoo.create(name, pretrained, origin.width, origin.num_classes, origin.in_channels)
    raise InputError(
        f"unknown model {origin.model!r}. Give timm:NAME, torchvision:NAME, file.py:factory, the path of a "
        f"checkpoint, or one of {', '.join(zoo.ZOO)}"
    )


def _load_weights(module: nn.Module, path: Path) -> None:
    state = read_weights(path)
    if all(key.startswith("module.") for key in state) and not hasattr(module, "module"):  # saved from DataParallel
        state = {key.removeprefix("module."): value for key, value in state.items()}
    origin = card_of(module).origin
    naming = zoo.ZOO[origin.model].naming if origin and origin.model in zoo.ZOO else None
    if naming and next(iter(module.state_dict())) not in state:  # the published file, fetched by hand
        state = naming.translate(module, state)
    load_state(module, state, path)


def load_state(module: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n", 1)[-1].split())
        raise InputError(f"the weights in {path} do not fit {card_of(module).name}: {detail[:300]}") from error
