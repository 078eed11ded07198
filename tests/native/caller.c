/* Runs the export `net` on the frames in standard input, and writes its outputs to standard output.
 *
 * It does so several times, and fails unless all give the same bits: with every buffer against a
 * guard page at either end or at an odd address, in blocks of several sizes, and in other modes of
 * the floating-point unit. With an argument, it plants an overrun to show that the guards work. */
#include <assert.h>
#include <fenv.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

enum place { AT_START, AT_END, ODD, PLACES };
enum { GUARD = 1 << 20, MOST_VALUES = 1 << 18 };

static void *guarded(size_t size, enum place place) {
    size_t page = (size_t)getpagesize(), room = (size + 1 + page) / page * page;
    char *start = (char *)mmap(0, room + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0) + GUARD;
    assert(mprotect(start, room, PROT_READ | PROT_WRITE) == 0);
    memset(start, place == AT_END ? 0xff : 0x7f, room); /* NaN, or 3e38. */
    return start + (place == AT_END ? room - size : place == ODD);
}

static unsigned long mode(void) {
#ifdef __aarch64__
    unsigned long value;
    __asm__ __volatile__("mrs %0, fpcr" : "=r"(value));
#else
    unsigned value;
    __asm__ __volatile__("stmxcsr %0" : "=m"(value));
#endif
    return value;
}

static float frames[MOST_VALUES];

int main(int argc, char **argv) {
    (void)argv;
    if (!net_supported()) return 77;
    size_t in = sizeof(float) * net_inputs_size, out = sizeof(float) * net_outputs_size;
    size_t steps = fread(frames, in, sizeof frames / in, stdin);
    const int roundings[PLACES] = {FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO};
    const size_t blocks[] = {steps, 1, 2, 7};
    char *first = 0;

    for (enum place place = 0; place < PLACES; place++) {
        for (size_t b = 0; b < sizeof blocks / sizeof *blocks; b++) {
            net_state *state = guarded(sizeof *state, place);
            char *inputs = guarded(steps * in, place), *outputs = guarded(steps * out, place);
            memcpy(inputs, frames, steps * in);
            fesetround(roundings[place]);
            unsigned long before = mode();
            net_reset(state);
            for (size_t t = 0; t < steps; t += blocks[b]) {
                size_t count = steps - t < blocks[b] ? steps - t : blocks[b];
                net_run(state, 0, 0, 0);
                net_run(state, (float *)(inputs + t * in), (float *)(outputs + t * out), count + argc - 1);
                if (blocks[b] == 7) /* The state moves to an address of another alignment. */
                    state = memcpy(guarded(sizeof *state, t % PLACES), (char *)state, sizeof *state);
            }
            assert(mode() == before);
            assert(memcmp(inputs, frames, steps * in) == 0);
            first = first ? first : outputs;
            assert(argc > 1 || memcmp(outputs, first, steps * out) == 0);
        }
    }
    return fwrite(first, out, steps, stdout) != steps;
}
