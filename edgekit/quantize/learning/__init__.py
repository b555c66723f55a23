"""Learned rounding and ranges: improves a quantized graph by running it beside the float model on unlabelled samples.

samples         the calibration split, with augmented copies of its images
reconstruction  few-bit weights: each layer is fitted to the float model's output, and then rounded
ranges          activation ranges and biases, by gradient descent on the distortion
trainable       a quantized graph as a torch module, which quantization-aware training uses too

`repair.learning` decides when they run and for how long, and keeps each only if the validation split gains from it.
"""
