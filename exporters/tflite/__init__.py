"""TFLite files, written straight from the graph with the flatbuffer schema."""

from edgekit.exporters.tflite.writer import write

__all__ = ["write"]
