/* Two models in one program: one on the caller's threads, and one on its own pool. Prints both outputs. */
#include <pthread.h>
#include <stdio.h>

#include "first/model.h"
#include "second/model.h"

static float input[FIRST_INPUT0_COUNT], one[FIRST_OUTPUT0_COUNT], two[SECOND_OUTPUT0_COUNT];
static char first_arena[FIRST_ARENA_SIZE(2)], second_arena[SECOND_ARENA_SIZE(3)];
static const void *inputs[] = {input};
static void *first_outputs[] = {one}, *second_outputs[] = {two};

static void *helper(void *unused) {
    first_run_thread(inputs, first_outputs, first_arena, 1, 2);
    return unused;
}

int main(void) {
    pthread_t thread;
    if (!fread(input, sizeof input, 1, stdin) || pthread_create(&thread, NULL, helper, NULL)) return 3;
    if (first_run_thread(inputs, first_outputs, first_arena, 0, 2) || pthread_join(thread, NULL)) return 4;
    if (first_run_thread(inputs, first_outputs, first_arena, 2, 2) != FIRST_BAD_ARGUMENT) return 5;

    void *pool = second_pool_create(second_arena, 3);
    for (int run = 0; run < 50; run++)
        if (!pool || second_pool_run(pool, inputs, second_outputs)) return 6;
    second_pool_destroy(pool);
    return !fwrite(one, sizeof one, 1, stdout) || !fwrite(two, sizeof two, 1, stdout);
}
