/* Runs the model with every buffer against an unreadable page, first behind it and then before it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static void *guarded(size_t size, int at_end) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *start = (char *)mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    if (mprotect(start, room, PROT_READ | PROT_WRITE)) exit(3);
    memset(start, 0xff, room); /* NaN as floats: nothing may depend on what the arena held */
    return at_end ? start + room - size : start;
}

/* The arguments are the bytes of each input and then each output. Inputs come from stdin, and outputs go to stdout. */
int main(int argc, char **argv) {
    if (argc != 1 + MODEL_INPUTS + MODEL_OUTPUTS || model_arena_size(2) != MODEL_ARENA_SIZE(2)) return 4;
    for (int at_end = 0; at_end < 2; at_end++) {
        void *ports[MODEL_INPUTS + MODEL_OUTPUTS];
        for (int n = 0; n < argc - 1; n++) {
            ports[n] = guarded(atol(argv[n + 1]), at_end);
            if (n < MODEL_INPUTS && !fread(ports[n], atol(argv[n + 1]), 1, stdin)) return 5;
        }
        int status = model_run((const void *const *)ports, ports + MODEL_INPUTS, guarded(model_arena_size(1), at_end));
        if (status != MODEL_OK) return status;
        for (int n = MODEL_INPUTS; n < argc - 1; n++) fwrite(ports[n], atol(argv[n + 1]), 1, stdout);
    }
    return 0;
}
