/* Reads one preprocessed input as raw bytes from stdin, and prints the best class.
 *
 *     cc examples/classify.c build/model.o -I build -pthread -o classify
 */
#include <stdio.h>

#include "model.h"

static model_input0_t input[MODEL_INPUT0_COUNT];
static model_output0_t scores[MODEL_OUTPUT0_COUNT];
static char arena[MODEL_ARENA_SIZE(1)];

int main(void) {
    if (fread(input, sizeof input, 1, stdin) != 1) {
        fprintf(stderr, "expected %zu bytes of input\n", sizeof input);
        return 2;
    }
    const void *inputs[] = {input};
    void *outputs[] = {scores};
    if (model_run(inputs, outputs, arena) != MODEL_OK) {
        fprintf(stderr, "this CPU lacks the instructions that the model was compiled for\n");
        return 1;
    }
    int best = 0;
    for (int n = 1; n < MODEL_OUTPUT0_COUNT; n++)
        if (scores[n] > scores[best]) best = n;
    printf("%d\n", best);
    return 0;
}
