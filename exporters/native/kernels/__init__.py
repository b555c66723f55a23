"""The kernels. Each is a Python class that emits LLVM IR for one layer, with all shapes and strides as constants.

A kernel is written once for all CPUs, in terms of an `isa.description.Isa`. Most work on channel blocks (NCHWc, see
`layout`), so that a vector holds one channel block of one pixel. In reading order:

    base         `Kernel`: its arguments, how threads and row tiles divide its work, and what memory it may touch
    vectors      loading and storing any element type as vectors of floats
    epilogue     requantization and the fused elementwise operators, with which every blocked kernel ends
    channelwise  the simplest blocked kernels: elementwise operators, pooling, resizing and padding
    taps         the positions that pooling and resizing read
    k_groups     a conv as a GEMM: the address and the weights of each K group
    conv         convs and linear layers, as loops around the ISA's microkernel (read `isa.microkernel` first)
    k_loops      the forms of a conv's innermost loop
    codebook     few-bit weights, as indices into a table. `panels` brings a conv's weights to its microkernel.
    depthwise    depthwise convs, on dot products over neighbouring pixels. `depthwise_ring` and `depthwise_direct` have
                 the loops, and `depthwise_taps` is for CPUs without a dot product.
    sparse       block-sparse 1×1 convs and linear layers
    reorder      moving channels to other lanes
    strided      generic loops for everything else: copies, transposes, reductions, float matrix products and gathers
    ranking      top-k and non-maximum suppression
    generators   ranges, and the rows of quantized tables
    recurrent    the loop over the steps of an LSTM, a GRU or a plain RNN
    row_quantization   rounding each row over its own range, for dynamic quantization

**Arithmetic.** The three kernels that multiply by weights (conv, depthwise and sparse) compute, for a quantized layer,

    accumulator[c] = initial[c] + Σ weight[c, k] × stored_input[k]     in int32
    initial[c] = −Σ weight[c, k] × stored_zero_point[k]                from `lowering.selection`, at compile time
    output[c] = narrow(epilogue(float(accumulator[c])))

Weights are symmetric int8, and have no zero point. Each input channel has one. The graph's quantized values and zero
points are unsigned, and a *stored* one is the byte in memory, which is 128 less on an ISA that multiplies int8 (see
`vectors`). The inner loops and the padding use stored values, and epilogues use unsigned ones.

So the inner loops multiply bytes as they are, as in Jacob et al., Quantization and training of neural networks for
efficient integer-arithmetic-only inference (2018). Unlike there, requantization is in float32, and the bias is added
with it. Padding is filled with the stored zero point, so `initial` holds at the borders too. A float layer's
accumulators start at zero. Most quantized layers' `initial` also has a magic bias (see `lowering.magic_bias`).

**Sums in int16.** A CPU without a 32-bit dot product, such as AVX2, multiplies bytes into int16, and widening those to
int32 costs as much again. So it adds several K groups in int16 first, which is exact only while their weights are too
small to overflow it for any input. `isa.int16_accumulator` has the bound. It is why the kernels ask the ISA to split
large weights into addends, to reorder K groups, and to form accumulation groups. On other CPUs these change nothing.

**Words.**

    code                the `builder.FunctionBuilder`. `code.range` emits a loop, and Python's `range` unrolls one.
    element             one value in a vector, of any type
    lane                the room of one float32 or int32 in a vector, and so also a channel's place in its block
    block               a channel block: as many channels as a vector has lanes
    pixel               a position in a feature map, or a token or a sample of a linear layer
    contiguous          without gaps in memory. "Dense" is only the opposite of sparse.
    k                   an index along K, the filter's taps × the input channels, over which a layer sums
    K group             the `kr` products that one instruction sums for one output: four for an int8 dot product
    accumulation group  K groups that are summed in int16, and then widened and added to the accumulator at once
    conv group          one of the `groups` of a grouped conv
    register tile       the mr pixels × nr output channels whose accumulators a conv keeps in registers
    pixel tile          the pixels whose sums a conv or the sparse kernel finishes together, before their epilogue
    panel               the packed weights of nr output channels
    chunk               four vectors of few-bit weights, which are stored and decoded together
    K slice             a part of the K loop whose weights fit in the L1 cache
    channel tile        the unit in which threads can divide output channels: a conv's nr channels, or else a block
    row tile            the few rows of a feature map that exist at a time between fused kernels
"""
