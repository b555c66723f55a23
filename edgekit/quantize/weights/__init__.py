"""Weight quantization. With any storage but float16, a rounded weight is int8, with a scale per output channel.
Only `int16` makes others.

The rounding functions take a layer's weights as [group, output, term]. A row is one output channel, and a term is one
position in its dot product: one filter tap of one input channel. Exact zeros stay zero, so pruning survives.

layers           the pass that quantizes the weights of the int8 layers, and all few-bit ones
weight_only      the pass that shrinks the weights of the layers that compute in float
int16            the pass that runs small float convs in 16 bits, where the CPU gains from that
bias_correction  the pass that removes each quantized layer's mean error
storage          the `--storage` option, and which of the methods below it selects for a layer
int8_rounding    8 bits: the choice of scales, and the limits of narrow accumulators
low_bit          fewer bits: uniform or entropy-coded levels, and the codebooks that `codebooks` fits
bit_allocation   `mixed-N`: a storage for each layer, by the errors that `sensitivity` measures
gptq             error-compensated rounding, which all but product quantization use
"""
