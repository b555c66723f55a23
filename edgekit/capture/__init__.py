"""Importers: a model in, a simplified float graph out."""

from edgekit.capture.program import capture, from_program

__all__ = ["capture", "from_program"]
