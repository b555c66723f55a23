"""The profiles that `--accelerator` names: what each target takes, beyond what `--strict` already keeps to.

The quantizer reads this table through `quantize.formats`. docs/accelerators.md lists the sources in full.
"""

from dataclasses import dataclass

from edgekit.manifest import Format


@dataclass(frozen=True)
class Accelerator:
    format: Format
    takes_int4: bool = False
    """A conv's weights may have two values to a byte."""
    compresses_weights: bool = False
    """Its compiler entropy-codes the weights, so that few levels save memory even where the file is no smaller."""
    takes_int16: bool = False
    """It has the kernels of TFLite's 16x8 scheme: int16 activations, with int8 weights."""
    takes_open_sizes: bool = False
    takes_grouped_convs: bool = True
    """Other than depthwise ones."""
    takes_per_channel_linear: bool = True
    """A fully connected layer may have a scale for each output, as a conv may."""
    needs_symmetric_activations: bool = False
    """They are int8 with a zero point of 0."""
    needs_mul_multiplier_under_one: bool = False
    """A product's scale must exceed the product of its operands' scales."""
    missing_ops: frozenset[str] = frozenset()
    """The primitives that it cannot run. A `gather` that is a channel shuffle does not count: it is transposes."""
    further_ops: frozenset[str] = frozenset()
    """Those that it takes quantized, and the format's own runtime does not."""
    max_rank: int | None = None
    max_stride: int | None = None
    """Of a depthwise conv, and of a conv or a pooling that is padded or dilated."""
    resize_factors: tuple[int, ...] | None = None
    """The only ones that it enlarges by, with the same for height and width."""
    slices_with_step_only_pixels: bool = False
    """A slice may skip rows and columns, but nothing else."""


ACCELERATORS = {
    # From its reference kernels, in tensorflow/lite/micro/kernels.
    "tflite-micro": Accelerator("tflite", takes_int4=True, takes_int16=True),
    # From `vela --supported-ops-report` of Vela 5.2, for the Ethos-U55 and U65. The U85 takes more.
    "ethos-u": Accelerator(
        "tflite",
        compresses_weights=True,
        takes_int16=True,
        missing_ops=frozenset({"gather", "depth_to_space"}),
        max_stride=3,
        resize_factors=(2, 4, 8),
        slices_with_step_only_pixels=True,
    ),
    # For Android 11. From NeuralNetworks.h, and from `NNAPIDelegateKernel::Validate` in TFLite's delegate.
    "nnapi": Accelerator(
        "tflite",
        takes_grouped_convs=False,
        takes_per_channel_linear=False,
        needs_mul_multiplier_under_one=True,
        missing_ops=frozenset({"matmul"}),
        max_rank=4,
    ),
    # From `IQuantizeLayer` and `IDequantizeLayer` in NvInfer.h, and from onnx-tensorrt's table of operators.
    "tensorrt": Accelerator(
        "onnx",
        takes_open_sizes=True,
        needs_symmetric_activations=True,
        further_ops=frozenset({"tanh", "maximum", "minimum"}),
    ),
}
