"""Making a PyTorch model smaller. Each function works on a copy, which saves, reloads, trains and exports."""

from edgekit.compress.channels import prune_channels
from edgekit.compress.common import Compressed
from edgekit.compress.depth import prune_blocks
from edgekit.compress.factorization import factorize
from edgekit.compress.gradual import GradualPruning
from edgekit.compress.heads import prune_heads
from edgekit.compress.sharing import share_weights
from edgekit.compress.tree import DecisionTree
from edgekit.compress.weights import prune_weights

__all__ = [
    "Compressed",
    "DecisionTree",
    "GradualPruning",
    "factorize",
    "prune_blocks",
    "prune_channels",
    "prune_heads",
    "prune_weights",
    "share_weights",
]
