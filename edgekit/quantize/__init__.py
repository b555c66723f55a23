"""Post-training quantization: from a float graph and unlabelled samples, to a mixed int8 and float32 graph.

The common measure of error is the distortion of the model's outputs. One calibration pass, forwards and backwards,
gives each tensor's second-order sensitivity, so the distortion can be estimated without running the model. The range
search minimizes that estimate, and the precision planner trades it against time. Weight rounding minimizes each layer's
own output error instead. The result is then measured on other samples, and repaired if it misses any of its tolerances.

In reading order:

    ptq.py            the entry: calibrate once, then quantize, measure and repair for each format
    quantizer.py      the stages for one format: plan, simulate, lower
    formats.py        the table of what each format's integer kernels can do, and what they cost
    accelerator_limits.py  refuses a model that the recipe's accelerator cannot run
    calibration/      the distortion, and the statistics from which it is estimated
    equalization/     the activations' quantization parameters: equalization scales and clip ranges
    mixed_precision/  which nodes stay in float: a minimum cut for each Lagrange multiplier
    weights/          GPTQ rounding, bias correction, dynamic layers, tables, and storage in fewer than 8 bits
    learning/         learned rounding and ranges, from running the graph beside the float model
    lowering/         the graph passes that give a format's kernels the forms that they take
    repair/           measurement on the validation split, fallback to float, and when to learn
    conversion.py     the entry for a model that came quantized, whose integers are kept
    executor.py       runs a graph in torch, with fake quantization

Throughout, a *layer* is a conv or linear node, a node has the name of its output tensor, and a *port* is an input or an
output of the model. An *error* of a tensor, a node or a plan is the distortion that it causes at the model's outputs.

`edgekit.graph.qparams` has the arithmetic. Other packages use only the names below.
"""

from edgekit.quantize.accelerator_limits import check_accelerator
from edgekit.quantize.conversion import converted_graph, dequantized_graph
from edgekit.quantize.executor import Executor
from edgekit.quantize.formats import suits_dynamic_quantization
from edgekit.quantize.learning.trainable import TrainableConstant, TrainableGraph
from edgekit.quantize.lowering.dead_channels import remove_dead_channels
from edgekit.quantize.ptq import (
    GraphCalibration,
    QuantizedGraph,
    calibrate_graph,
    dynamic_graph,
    float_graph,
    low_bit_weights,
    pareto_plans,
    quantize_graph,
    storage_notes,
)
from edgekit.quantize.weights.storage import check_storage

__all__ = [
    "Executor",
    "GraphCalibration",
    "QuantizedGraph",
    "TrainableConstant",
    "TrainableGraph",
    "calibrate_graph",
    "check_accelerator",
    "check_storage",
    "converted_graph",
    "dequantized_graph",
    "dynamic_graph",
    "float_graph",
    "low_bit_weights",
    "pareto_plans",
    "quantize_graph",
    "remove_dead_channels",
    "storage_notes",
    "suits_dynamic_quantization",
]
