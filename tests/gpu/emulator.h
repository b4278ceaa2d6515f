// As much of CUDA as our kernels use, for a C++ compiler. CUDA blocks run from the last to the first, so that none can
// rely on the one before. Their threads take turns, in the other order at each launch, so that a missing barrier shows.

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
// The sanitizers cannot follow a change of stacks.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), noinline))

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
static struct {
    unsigned x, y;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16;
static struct {
    void* registers[5];
    bool exists, finished;
} threads[MAX_THREADS];
static void* scheduler[5];
static void (*kernel)(uint64_t, uint64_t, uint64_t);
static uint64_t arguments[3];
static int votes, counted, turn, launches;
static unsigned exchanged[2][MAX_THREADS];

UNCHECKED static void jump(void** registers) { __builtin_longjmp(registers, 1); }

UNCHECKED static void yield() {
    if (!__builtin_setjmp(threads[threadIdx.x].registers)) jump(scheduler);
}

UNCHECKED static void serve() {
    for (;; yield()) {
        kernel(arguments[0], arguments[1], arguments[2]);
        threads[threadIdx.x].finished = true;
    }
}

UNCHECKED static void resume(int thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    if (threads[thread].exists) jump(threads[thread].registers);
    threads[thread].exists = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// False if some threads wait at a barrier that others have left behind.
static bool run_block(int count) {
    for (int thread = 0; thread < count; thread++) threads[thread].finished = false;
    for (;; turn++) {
        int finished = 0;
        for (int step = 0; step < count; step++) {
            const int thread = launches % 2 ? count - 1 - step : step;
            resume(thread);
            finished += threads[thread].finished;
        }
        counted = votes, votes = 0;
        if (finished) return finished == count;
    }
}
}  // namespace emulator

extern "C" int launch(
    void* kernel, unsigned columns, unsigned rows, unsigned threads, const uint64_t* const* arguments
) {
    emulator::kernel = (void (*)(uint64_t, uint64_t, uint64_t))kernel;
    for (int place = 0; place < 3; place++) emulator::arguments[place] = *arguments[place];
    emulator::launches++;
    blockDim = {threads, 1}, gridDim = {columns, rows};
    for (int block = columns * rows - 1; block >= 0; block--) {
        blockIdx = {block % columns, block / columns};
        if (!emulator::run_block(threads)) abort();
    }
    return !(columns && rows && threads);
}

static int __syncthreads_count(bool vote) {
    emulator::votes += vote;
    emulator::yield();
    return emulator::counted;
}
static int __syncthreads_or(bool vote) { return __syncthreads_count(vote) > 0; }
static void __syncthreads() { __syncthreads_count(false); }

// Only for code that the whole CUDA block runs.
static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned step) {
    unsigned* values = emulator::exchanged[emulator::turn % 2];
    values[threadIdx.x] = value;
    __syncthreads();
    return threadIdx.x % 32 < step ? value : values[threadIdx.x - step];
}

static int min(int a, int b) { return a < b ? a : b; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
static int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((uint64_t)high << 32 | low) << shift % 32 >> 32;
}
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((uint64_t)high << 32 | low) >> shift % 32;
}
template <typename T>
static T __ldg(const T* at) { return *at; }
static void atomicMin(int* at, int value) { *at = min(*at, value); }
static int atomicAdd(int* at, int value) { return (*at += value) - value; }
