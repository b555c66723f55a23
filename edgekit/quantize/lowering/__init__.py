"""Lowering: the passes that write a plan into the graph, and bring it into the forms that a format's kernels have.

They run in three stages, in this order. Those marked * are only for formats with one scale per activation: ONNX and
TFLite.

In `Quantizer.simulate`, whose tensors keep the float model's values:

    scale_limits *          enlarges scales until the runtimes' fixed-point multipliers can hold their ratios
    placement               attaches the quantization parameters, and inserts conversions between int8 and float nodes
    int16_activations *     widens the activations of the sensitive nodes, for a profile that takes 16 bits
    decomposition *         composes the integer operators that the runtimes lack, such as hard-swish

In `Quantizer.lower`, whose result `repair` measures:

    equalization_folding *  moves the equalization scales into the weights
    channel_padding         pads depthwise convs to a whole number of vectors
    dead_channels           removes the channels that `channel_bounds` shows to be constant, or that no layer reads
    sparsity                prepares for, or forbids, sparse and packed encodings of the weights
    short_scales *          rounds scales and biases to float16, beside weights of a few bits

In `QuantizedGraph.lowered`, after that measurement:

    ports                   makes the inputs and outputs integers. After a pixel input is added, `lower` runs again.

For a model that came quantized, `conversion` starts with these two in the place of the first two:

    integer_constants       gives weights, tables and other constants their own integers back
    qdq_fusion              turns the float nodes between a dequantization and a quantization into integer nodes

`dead_channels` also runs between those two, and on a float graph before it is calibrated.
"""
