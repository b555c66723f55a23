"""The kernels. Each is written once, over the description of a CPU."""
