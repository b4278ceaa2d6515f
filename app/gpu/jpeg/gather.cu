// Fetches scattered files from pinned host memory. One launch costs the host as much as a single copy would.

struct Copy {
    uint4* target;
    const uint4* source;
    long long bytes;  // Both sides are padded to a multiple of 16.
};

extern "C" __global__ void __launch_bounds__(1024) gather(const Copy* copies, long long count) {
    for (int number = blockIdx.x; number < count; number += gridDim.x) {
        const Copy copy = copies[number];
        const int pieces = (copy.bytes + 15) / 16;
        // Several reads are under way at once, since each waits for the bus.
        for (int first = threadIdx.x; first < pieces; first += 4 * blockDim.x) {
            uint4 held[4];
#pragma unroll
            for (int turn = 0; turn < 4; turn++)
                if (first + turn * blockDim.x < pieces) held[turn] = copy.source[first + turn * blockDim.x];
#pragma unroll
            for (int turn = 0; turn < 4; turn++)
                if (first + turn * blockDim.x < pieces) copy.target[first + turn * blockDim.x] = held[turn];
        }
    }
}
