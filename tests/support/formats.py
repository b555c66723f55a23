"""Every format that can be written, and how to get a test's graph into each."""

import os

from edgekit.data import open_data
from edgekit.jobs.build import Build
from edgekit.quantize.recipe import Recipe
from edgekit.quantize.statistics import gather
from edgekit.runtimes.targets import open_target

FORMATS = os.environ.get("F", "onnx,tflite").split(",")  # TEMP


def build_for(graph, calibration=None):
    """A `Build` for this CPU: int8 with samples to calibrate on, and float32 without."""
    with open_target("local") as device:
        recipe = Recipe(precision="float32" if calibration is None else "int8", cpu=[device.cpu().native_cpu])
    statistics = None if calibration is None else gather(graph, open_data(calibration, inputs=len(graph.inputs)))
    return Build("test", graph, recipe, None, None, statistics)
