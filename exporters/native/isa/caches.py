"""What the compiler assumes about data caches. One set of sizes serves all ISAs."""

L1_WEIGHT_BYTES = 16_000
"""Weights that may be assumed to stay in the L1 cache. A heuristic: half of 32 KB, with the rest for activations."""
L1_ALIASING_BYTES = 2048
"""Addresses a multiple of this apart fall into one or two sets of a typical L1 cache, whose ways hold 4 KB each."""
L2_ACTIVATION_BYTES = 160_000
"""Activations that may be assumed to stay in the L2 cache. A heuristic: it leaves room for weights in 256 KB."""
L2_WEIGHT_BYTES = 100_000
"""That room. A panel of few-bit weights is kept within it once it is decoded."""
L2_MISS_CYCLES_PER_BYTE = 0.12
"""A heuristic: writing a feature map beyond the L2 cache, and reading it back, at about 8 bytes a cycle."""
