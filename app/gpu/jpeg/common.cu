// Every stage shares this file. kernels.py appends the stages, and defines the sizes that the host must know too.
//
// The files come from anyone. Every loop is bounded, every read and write stays in the image's own memory, and whatever
// is unusual makes the image `doubted`: later stages then skip it, and the CPU decides.

typedef unsigned char byte;

// placing.cu writes this record for each file. A launch may have more CUDA blocks than there is work.
struct Image {
    const byte* file;
    struct Layout* layout;
    struct Segment* segments;
    unsigned* stream;  // This is the scan without stuffed zeros and markers, in big-endian words.
    int* marks;  // Each restart interval ends at one of these bits of `stream`. A progressive file has `Scans` here.
    struct Block* blocks;
    byte* planes;
    unsigned* pixels;
    volatile byte* doubted;  // This lies in host memory.
    int size, first_segment, first_tile, first_patch;
    int width, height, subsampling, scale, orientation;  // A block's 8 pixels become `scale`.
    int cell_left, cell_top, cell_columns, cell_rows;  // These cells of 16 x 16 stored pixels are decoded.
    int left, top, columns, rows;  // These upright, scaled pixels are kept. `columns` is a multiple of 4.
};

// Longer codes have higher values, so a code is looked up by its first 10, 13 or 16 bits, according to its value. That
// needs no branch, and settles every code of a table that wastes none. A file that uses any other code is doubted.
constexpr int FIRST_MEDIUM_CODE = 0xF000, FIRST_LONG_CODE = 0xFE00;
constexpr int FIRST_MEDIUM_ENTRY = FIRST_MEDIUM_CODE >> 6;
constexpr int FIRST_LONG_ENTRY = FIRST_MEDIUM_ENTRY + ((FIRST_LONG_CODE - FIRST_MEDIUM_CODE) >> 3);
constexpr int ENTRIES = FIRST_LONG_ENTRY + 0x10000 - FIRST_LONG_CODE;

// A code's entry packs three counts: the symbol's bits (in 5 bits), those of them that are its value (in 4), and the
// coefficients that it covers (in 7).
struct alignas(16) Table {
    unsigned short entries[ENTRIES];
};

// A layout holds what a file's header says. A unit is a minimum coded unit, and a slot is a block's place in it.
struct Layout {
    Table tables[4];  // Two are for DC, and then two for AC.
    byte quantisers[3][64];
    int doubted, begin, end, bits;
    int components, across, down, slots, units_across;
    int period;  // After so many slots, the choice of tables repeats.
    unsigned choices[6];  // From each slot on, eight blocks name their DC and AC tables in four bits each.
    int blocks, restarts, units_a_restart;
};

// A thread walks one stretch of the stream, and a CUDA block one segment.
[[maybe_unused]] constexpr int STRETCH_BITS = 8 * STRETCH_BYTES, STRETCH_WORDS = STRETCH_BYTES / 4;
static_assert(STRETCH_BYTES % 8 == 4, "an odd number of words spreads the threads over shared memory's banks");

struct Stretch {
    int blocks_before;  // This and `dc_before` count from the start of the segment.
    unsigned short state, blocks, dc_before[3];
};

struct Segment {
    unsigned chunk_counts[CHUNKS];
    int end_state, blocks;
    unsigned dc[3], dc_before[3];
    Stretch stretches[STRETCHES];
};

struct alignas(8) Block {
    int start;  // The block's DC symbol begins at this bit.
    unsigned dc;  // This sums its component's differences since the stretch began.
};

static_assert(sizeof(Image) == IMAGE_BYTES && sizeof(Layout) <= LAYOUT_BYTES && sizeof(Segment) <= SEGMENT_BYTES, "");

__device__ int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

__device__ void doubt(const Image& image) { image.layout->doubted = *image.doubted = 1; }

// The whole CUDA block gets one answer, although another block may be changing it.
__device__ bool is_doubted(const Image& image) { return __syncthreads_or(threadIdx.x == 0 && image.layout->doubted); }

// Finds the image that this CUDA block works on, given each image's first block. It needs a thread for every image.
#define OWNER(first) \
    images[__syncthreads_count(threadIdx.x < count && images[threadIdx.x].first <= (int)blockIdx.x) - 1]

// Returns the sum of `value` over the CUDA block's threads before this one.
__device__ unsigned sum_before(unsigned value, unsigned& total) {
    __shared__ unsigned warps[32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned sum = value;
    for (int step = 1; step < 32; step *= 2) {
        const unsigned other = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += other;
    }
    __syncthreads();
    if (lane == 31) warps[warp] = sum;
    __syncthreads();
    total = 0;
    for (int other = 0; other < blockDim.x / 32; other++) {
        if (other == warp) sum += total;
        total += warps[other];
    }
    return sum - value;
}

__device__ void copy_tables(Table* to, const Table* from, int count) {
    for (int at = threadIdx.x; at < count * (int)sizeof(Table) / 16; at += blockDim.x)
        ((uint4*)to)[at] = ((const uint4*)from)[at];
}

constexpr int ENDS_BLOCK = 80;  // No run of zeros reaches this far.
constexpr int NO_SUCH_SIZE = 15;

__device__ int bits_of(int entry) { return entry & 31; }
__device__ int size_of(int entry) { return entry >> 5 & 15; }
__device__ int covered_by(int entry) { return entry >> 9; }

// Reads Huffman symbols. It looks up to two words past the one that `at` is in.
//
// Each symbol waits for the one before, so the time from one lookup to the next decides the speed. The following bits
// are therefore fetched during the lookup, and not after it.
struct Reader {
    const unsigned* words;
    int at;
    unsigned bits;

    __device__ Reader(const unsigned* words, int at) : words(words), at(at), bits(fetch(0)) {}

    __device__ unsigned fetch(int word) const {
        return __funnelshift_l(words[(at >> 5) + word + 1], words[(at >> 5) + word], at);
    }

    __device__ int entry(const Table& table) const {
        const int medium = (bits >> 19) - (FIRST_MEDIUM_CODE >> 3) + FIRST_MEDIUM_ENTRY;
        const int longest = (bits >> 16) - FIRST_LONG_CODE + FIRST_LONG_ENTRY;
        return table.entries[max(max((int)(bits >> 22), medium), longest)];
    }

    // A value whose first bit is 0 is negative.
    __device__ int value(int entry) const {
        const int size = size_of(entry), ones = (1 << size) - 1, value = bits >> (32 - bits_of(entry)) & ones;
        return 2 * value > ones ? value : value - ones;
    }

    __device__ void skip(int entry) {
        bits = __funnelshift_l(fetch(1), bits, entry);
        at += bits_of(entry);
    }

    // `later` comes from `fetch(1)`, which the caller can start before it knows the count.
    __device__ void advance(int count, unsigned later) {
        bits = __funnelshift_l(later, bits, count);
        at += count;
        if (count >= 32) bits = fetch(0);
    }
};
