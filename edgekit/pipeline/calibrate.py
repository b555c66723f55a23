"""The fourth stage: the statistics that every format is quantized by."""

from dataclasses import dataclass, replace
from typing import Self

from edgekit.errors import InputError
from edgekit.pipeline.capture import Captured
from edgekit.pipeline.splits import Splits
from edgekit.quantize import GraphCalibration, calibrate_graph, check_accelerator, suits_dynamic_quantization
from edgekit.recipe import Recipe

NEEDS_SAMPLES = "int8 needs samples to calibrate on: give --calib, or --precision float32"


@dataclass(frozen=True)
class Calibrated:
    captured: Captured
    calibration: GraphCalibration | None = None
    """None for dynamic quantization, and for float arithmetic unless real samples help to compress its weights."""

    def with_recipe(self, recipe: Recipe) -> Self:
        """The statistics hold for any recipe with the same samples and seed."""
        return replace(self, captured=replace(self.captured, recipe=recipe))


def calibrate(captured: Captured, splits: Splits) -> Calibrated:
    recipe = captured.recipe
    check_accelerator(captured.graph, recipe)
    if captured.stored.quantization:
        return Calibrated(captured)
    if recipe.precision == "int8" and splits.is_noise:
        if not suits_dynamic_quantization(captured.graph):
            raise InputError(NEEDS_SAMPLES)
        return Calibrated(captured)
    compresses_weights = bool(recipe.storage) and not splits.is_noise
    if recipe.precision != "int8" and not compresses_weights:
        return Calibrated(captured)
    task = captured.task.of_own_outputs() if captured.task else None
    has_classes = bool(captured.labels) or (task is not None and task.spec.basis != "outputs")
    calibration = calibrate_graph(captured.graph, splits.calibration, splits.validation, recipe.seed, has_classes, task)
    return Calibrated(captured, calibration)
