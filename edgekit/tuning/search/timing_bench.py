"""Times networks on a target, as int8 files of their shapes. Their weights and accuracy do not matter here."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from torch import nn

from edgekit.data import IndexedData
from edgekit.manifest import Format
from edgekit.models.architecture import Architecture
from edgekit.models.untrained import seeded, settle
from edgekit.quantize import statistics
from edgekit.quantize.recipe import FASTEST, Recipe
from edgekit.runtimes.profiler import profile_files
from edgekit.runtimes.targets import Target
from edgekit.steps.build import prepare
from edgekit.steps.subject import open_subject
from edgekit.tuning.search.latency import Predictor, Work, work_of
from edgekit.tuning.search.space import Space, create_study, fit_width

_SAMPLES = 8
_FIRST_GUESSES = 6
_AROUND = (0.6, 1.8)


class Timing(BaseModel):
    architecture: Architecture
    latency_ms: float


@dataclass
class TimingBench:
    device: Target
    format: Format
    data: IndexedData
    scratch: Path

    def write(self, module: nn.Module) -> Path:
        subject, samples = open_subject(module), self.data[:_SAMPLES]
        settle(subject.module, [samples.take(slice(None)).inputs])
        recipe = Recipe(to=[self.format], fast=True, plans={self.format: FASTEST})
        build = prepare(subject, samples, recipe, self.device)
        build.statistics = statistics.gather(build.graph, samples)
        return build.file(self.format, Path(tempfile.mkdtemp(dir=self.scratch)), by_layer=False).path

    def time(self, paths: Sequence[Path], seconds: float = 0.3) -> list[float]:
        """At their quietest, since a busy moment says nothing of a network."""
        return [profile.quietest_ms or 0 for profile in profile_files(paths, self.device, seconds=seconds)]

    def time_beside(self, module: nn.Module, earlier: Timing) -> float:
        """As it would have been timed together with `earlier`, however busy the machine has become since."""
        with seeded(0):
            own, other = self.time([self.write(module), self.write(earlier.architecture.build())], 1.0)
        return own / other * earlier.latency_ms

    def work(self, architecture: Architecture) -> Work:
        with seeded(0):
            return work_of(architecture.build(), self.data.sample_shapes[0])

    def predictor(self, timings: Sequence[Timing]) -> Predictor:
        return Predictor.fit([self.work(t.architecture) for t in timings], [t.latency_ms for t in timings])

    def survey(self, space: Space, around_ms: float, enough: Callable[[int], bool], seed: int) -> list[Timing]:
        """Time the smallest architecture, then random ones of about that latency until there are `enough`."""
        study, random = create_study(seed, random=True), np.random.default_rng(seed)
        architectures, works, paths, glances = list[Architecture](), list[Work](), list[Path](), list[float]()
        while not enough(len(paths)):
            if not paths:
                architecture = space.smallest()
            elif len(paths) < _FIRST_GUESSES:
                architecture = space.suggest(study.ask()).scaled(0.25 * len(paths))
            else:
                predict, wanted = Predictor.fit(works, glances), around_ms * random.uniform(*_AROUND)
                architecture = fit_width(space.suggest(study.ask()), lambda a, p=predict: p(self.work(a)), wanted)  # type: ignore[misc]
            with seeded(seed):
                paths.append(self.write(architecture.build()))
            architectures.append(architecture)
            works.append(self.work(architecture))
            glances += self.time(paths[-1:], 0.05)
        # In turns, so that a machine that warms up or gets busy slows them all alike.
        return [Timing(architecture=a, latency_ms=ms) for a, ms in zip(architectures, self.time(paths), strict=True)]
