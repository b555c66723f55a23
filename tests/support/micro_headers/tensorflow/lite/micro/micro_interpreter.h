// A stand-in, as TFLite Micro's makers package no headers. Invoke() has `$INVOKE ARENA_BYTES` do the work on files.
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

struct TfLiteTensor {
    union {
        uint8_t *uint8;
        int8_t *int8;
    } data;
};

namespace tflite {

struct Model;
inline const Model *GetModel(const void *data) { return static_cast<const Model *>(data); }

class MicroInterpreter {
  public:
    MicroInterpreter(const Model *model, const MicroOpResolver &, uint8_t *arena, size_t size)
        : model_(reinterpret_cast<const char *>(model)), arena_(reinterpret_cast<char *>(arena)), size_(size) {
        tensor_.data.uint8 = arena;
    }
    TfLiteStatus AllocateTensors() { return (uintptr_t(model_) | uintptr_t(arena_)) % 16 ? kTfLiteError : kTfLiteOk; }
    TfLiteTensor *input(size_t) { return &tensor_; }
    TfLiteTensor *output(size_t) { return &tensor_; }
    TfLiteStatus Invoke() {
        std::ofstream("array.bin", std::ios::binary).write(model_, MODEL_DATA_SIZE);
        std::ofstream("input.bin", std::ios::binary).write(arena_, MODEL_INPUT0_COUNT);
        if (std::system(("eval \"$INVOKE\" " + std::to_string(size_)).c_str())) return kTfLiteError;
        std::ifstream("output.bin", std::ios::binary).read(arena_, MODEL_OUTPUT0_COUNT);
        return kTfLiteOk;
    }

  private:
    const char *model_;
    char *arena_;
    size_t size_;
    TfLiteTensor tensor_;
};

}  // namespace tflite
