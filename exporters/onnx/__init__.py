"""ONNX files. Integer arithmetic is written as standard QuantizeLinear and DequantizeLinear pairs."""

from edgekit.exporters.onnx.writer import write

__all__ = ["write"]
