"""A classifier as a table of stages: what `search` chooses among, and what its checkpoints store."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt
from torch import nn

from edgekit.blocks import (
    ConvNorm,
    GhostBottleneck,
    InvertedResidual,
    SandGlass,
    ShuffleUnitV2,
    SqueezeExcite,
    round_channels,
)
from edgekit.blocks.basic import Activation
from edgekit.models.classifier import Classifier

ACTIVATIONS: dict[str, Activation] = {"relu": nn.ReLU, "hardswish": nn.Hardswish}


class Stage(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    block: Literal["inverted", "ghost", "shuffle", "sandglass"]
    channels: PositiveInt
    depth: NonNegativeInt
    stride: Literal[1, 2]
    """Of the first block."""
    kernel: Literal[3, 5] = 3
    expansion: int = Field(default=3, ge=1, le=6)
    """The hidden width: this many inputs, or for a Shuffle unit quarters of them. SandGlass narrows by 7 less this."""
    squeeze_excite: bool = False
    act: Literal["relu", "hardswish"] = "relu"

    def __str__(self) -> str:
        gate = ", squeeze-excite" if self.squeeze_excite else ""
        return (
            f"{self.depth} × {self.block} {self.kernel}×{self.kernel}, {self.channels} channels, "
            f"stride {self.stride}, expansion {self.expansion}, {self.act}{gate}"
        )


def _inverted(stage: Stage, before: int, stride: int) -> nn.Module:
    hidden, act = before * stage.expansion, ACTIVATIONS[stage.act]
    return InvertedResidual(before, stage.channels, hidden, stride, stage.kernel, act, stage.squeeze_excite)


def _ghost(stage: Stage, before: int, stride: int) -> nn.Module:
    hidden, act = round_channels(before * stage.expansion, 16), ACTIVATIONS[stage.act]
    return GhostBottleneck(before, stage.channels, hidden, stride, stage.kernel, stage.squeeze_excite, act)


def _shuffle(stage: Stage, before: int, stride: int) -> nn.Module:
    hidden = round_channels(before * stage.expansion / 4)
    return _gated(stage, ShuffleUnitV2(before, stage.channels, stride, stage.kernel, ACTIVATIONS[stage.act], hidden))


def _sandglass(stage: Stage, before: int, stride: int) -> nn.Module:
    act = ACTIVATIONS[stage.act]
    return _gated(stage, SandGlass(before, stage.channels, stride, 7 - stage.expansion, kernel=stage.kernel, act=act))


def _gated(stage: Stage, block: nn.Module) -> nn.Module:
    """For blocks that have no place for squeeze-excite inside."""
    return nn.Sequential(block, SqueezeExcite(stage.channels)) if stage.squeeze_excite else block


BLOCKS: dict[str, Callable[[Stage, int, int], nn.Module]] = {
    "inverted": _inverted,
    "ghost": _ghost,
    "shuffle": _shuffle,
    "sandglass": _sandglass,
}
"""Each takes the stage, the input channels and the stride."""


class Architecture(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    in_channels: PositiveInt
    classes: PositiveInt
    fine: NonNegativeInt = 0
    """The channels of a convolution at full size, before the one that halves it. 0 for none."""
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=16)
    """The stem gives the first one's channels."""
    head: PositiveInt

    def build(self) -> Classifier:
        before = self.stages[0].channels
        stem = nn.Sequential(ConvNorm(self.fine or self.in_channels, before, 3, 2, act=nn.ReLU))
        if self.fine:
            stem.insert(0, ConvNorm(self.in_channels, self.fine, 3, act=nn.ReLU))
        stages = []
        for stage in self.stages:
            stages.append(nn.Sequential())
            for index in range(stage.depth):
                stages[-1].append(BLOCKS[stage.block](stage, before, 1 if index else stage.stride))
                before = stage.channels
        return Classifier(stem, stages, ConvNorm(before, self.head, act=nn.ReLU), self.head, self.classes, dropout=0)

    def scaled(self, width: float) -> Self:
        stages = [each.model_copy(update={"channels": round_channels(each.channels * width)}) for each in self.stages]
        fine = self.fine and round_channels(self.fine * width)
        return self.model_copy(update={"fine": fine, "stages": (*stages,), "head": round_channels(self.head * width)})

    def __str__(self) -> str:
        stem = " then ".join(str(channels) for channels in (self.fine, self.stages[0].channels) if channels)
        stages = [str(stage) for stage in self.stages if stage.depth]
        return "\n".join([f"stem, {stem} channels", *stages, f"head, {self.head} channels"])
