"""The model zoo, and the one place where a MODEL argument becomes a torch module."""

from edgekit.models.source import Source, resolve
from edgekit.models.untrained import settle
from edgekit.models.zoo import create, names

__all__ = ["Source", "create", "names", "resolve", "settle"]
