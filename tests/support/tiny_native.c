/* The native interface around one 1x1 conv. tiny_files.py defines the names in capitals. */
#include <signal.h>
#include <stddef.h>
#include <unistd.h>

typedef const void *const *Inputs;
typedef void *const *Outputs;

const unsigned char model_manifest[] = {MANIFEST, 0};
static const float weights[8][3] = {WEIGHTS};
static int runs;

static int channels(Inputs inputs, Outputs outputs, int first, int stride) {
    const float *x = inputs[0];
    float *y = outputs[0];
    for (int o = first; o < 8; o += stride)
        for (int p = 0; p < PIXELS; p++)
            y[o * PIXELS + p] = weights[o][0] * x[p] + weights[o][1] * x[PIXELS + p] + weights[o][2] * x[2 * PIXELS + p];
    return 0;
}

size_t model_arena_size(int threads) { return sizeof(int); }

int model_run(Inputs inputs, Outputs outputs, void *arena) {
    BEFORE_RUN;
    runs++;
    return channels(inputs, outputs, 0, 1);
}

int model_run_thread(Inputs inputs, Outputs outputs, void *arena, int index, int threads) {
    return channels(inputs, outputs, index, threads);
}

void *model_pool_create(void *arena, int threads) {
    *(int *)arena = threads;
    return arena;
}

int model_pool_run(void *pool, Inputs inputs, Outputs outputs) {
    for (int index = 0; index < *(int *)pool; index++) channels(inputs, outputs, index, *(int *)pool);
    return 0;
}

void model_pool_destroy(void *pool) {}
int model_steps(void) { return 2; }
const char *model_step_name(int step) { return step ? "odd#conv" : "even#conv"; }
int model_run_step(Inputs inputs, Outputs outputs, void *arena, int step) { return channels(inputs, outputs, step, 2); }
