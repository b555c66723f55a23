// A stand-in with the real class's names for some methods. Each prints the operator that the real one registers.
#pragma once
#include <cstdio>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };

#define METHOD(name, op) \
    TfLiteStatus name() { return std::puts(#op), ++used_ <= capacity ? kTfLiteOk : kTfLiteError; }

namespace tflite {

class MicroOpResolver {};

template <unsigned capacity>
class MicroMutableOpResolver : public MicroOpResolver {
  public:
    METHOD(AddAdd, ADD)
    METHOD(AddBatchMatMul, BATCH_MATMUL)
    METHOD(AddConv2D, CONV_2D)
    METHOD(AddDepthwiseConv2D, DEPTHWISE_CONV_2D)
    METHOD(AddDequantize, DEQUANTIZE)
    METHOD(AddFullyConnected, FULLY_CONNECTED)
    METHOD(AddMaxPool2D, MAX_POOL_2D)
    METHOD(AddMean, MEAN)
    METHOD(AddMul, MUL)
    METHOD(AddPad, PAD)
    METHOD(AddPadV2, PADV2)
    METHOD(AddQuantize, QUANTIZE)
    METHOD(AddReshape, RESHAPE)
    METHOD(AddSlice, SLICE)
    METHOD(AddSoftmax, SOFTMAX)
    METHOD(AddStridedSlice, STRIDED_SLICE)
    METHOD(AddTranspose, TRANSPOSE)

  private:
    unsigned used_ = 0;
};

}  // namespace tflite
