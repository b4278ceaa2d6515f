// Finds where every 8x8 block begins in the stream, with a thread for each stretch of it.
//
// A thread cannot know the decoder's state at the start of its stretch, so it guesses. Huffman codes soon fall back
// into step, so many threads end in the right state anyway; each then starts again from its neighbour's end, until
// nothing changes (Weissenberger and Schmidt, arXiv 2111.09219). A last walk notes the blocks, and trusts nothing: it
// checks that each stretch ends as the next begins, which proves the whole equal to one walk from the start.

// Each segment also walks the last stretches of the one before, to find its step there.
constexpr int WALKERS = LEAD_IN + STRETCHES, SLACK_WORDS = 4;
// Codes that never fall into step, as on a large blank page, would hold up the batch. Such a file goes to the CPU.
constexpr int MAX_ROUNDS = 128;
static_assert(MAX_ROUNDS < STRETCHES, "a repair moves one stretch a round, and must not reach the next segment");

// A state says where a walk stands: how many bits past the start of a stretch, and at which slot and coefficient.
__device__ int pack_state(int bits, int slot, int coefficient) { return bits << 9 | slot << 6 | coefficient; }

// Keeps track of the tables that the next symbols need.
struct Choice {
    unsigned blocks;  // This is packed as `Layout::choices` is.
    int table, repeat_shift;

    __device__ Choice(const Layout& layout, int slot, int coefficient)
        : blocks(layout.choices[slot]),
          table(blocks >> (coefficient ? 2 : 0) & 3),
          repeat_shift(32 - 4 * layout.period) {}

    __device__ void advance(bool ends_block) {
        const unsigned later = __funnelshift_r(blocks, blocks >> repeat_shift, 4);
        table = ends_block ? later & 3 : blocks >> 2 & 3;
        blocks = ends_block ? later : blocks;
    }
};

// Holds some stretches of one image in shared memory. Bits are counted from the first.
template <int COUNT>
struct Window {
    Table tables[4];
    unsigned words[COUNT * STRETCH_WORDS + SLACK_WORDS];

    __device__ void load(const Image& image, int first, int count) {
        copy_tables(tables, image.layout->tables, 4);
        const unsigned* from = image.stream + first * STRETCH_WORDS;
#pragma unroll 8
        for (int at = threadIdx.x; at < count * STRETCH_WORDS + SLACK_WORDS; at += blockDim.x) words[at] = from[at];
    }
};

__device__ int count_stretches(const Image& image) { return divide_up(image.layout->bits, STRETCH_BITS); }
__device__ int count_segments(const Image& image) { return divide_up(count_stretches(image), STRETCHES); }

// Returns the restart interval that a bit of the stream is in.
__device__ int interval_at(const Image& image, int bit) {
    int low = 0, high = image.layout->restarts;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (image.marks[middle] > bit) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Walks the symbols that begin in stretch `index`, from a state that may be wrong. Returns the next state.
__device__ int walk(const Image& image, const Window<WALKERS>& window, int origin, int index, int state, int& blocks) {
    const Layout& layout = *image.layout;
    const int end = (index + 1) * STRETCH_BITS;
    int at = index * STRETCH_BITS + (state >> 9), slot = state >> 6 & 7, coefficient = state & 63;
    blocks = 0;
    for (int interval = interval_at(image, origin + index * STRETCH_BITS); interval <= layout.restarts; interval++) {
        const int mark = image.marks[interval] - origin, limit = min(mark, end), blocks_before = blocks;
        Reader reader(window.words, at);
        Choice choice(layout, slot, coefficient);
        // The ones that pad an interval are no code, or begin one that reaches past the mark. Neither ends a block.
        while (reader.at < limit) {
            const int entry = reader.entry(window.tables[choice.table]);
            reader.skip(entry);
            coefficient += covered_by(entry);
            choice.advance(coefficient >= 64);
            if (coefficient >= 64) coefficient = 0, blocks++;
        }
        if (mark > end)
            return pack_state(reader.at - end, (slot + blocks - blocks_before) % layout.period, coefficient);
        at = mark, slot = coefficient = 0;
    }
    return 0;
}

// Brings the stretches of one segment into step.
struct Settling {
    Window<WALKERS> window;
    unsigned short states[WALKERS + 1], blocks[WALKERS], queue[WALKERS];
    int queued;

    // Walks the first `pending` stretches, then each one whose start has changed.
    __device__ void settle(const Image& image, int first, int count, int pending) {
        const int me = threadIdx.x;
        window.load(image, first, count);
        queue[me] = me;
        __syncthreads();
        // The queue keeps the work in few warps.
        for (int round = 0; pending && round < MAX_ROUNDS; round++) {
            const int index = me < pending ? queue[me] : 0, state = states[index];
            __syncthreads();
            if (me == 0) queued = 0;
            __syncthreads();
            if (me < pending) {
                int found;
                const int next = walk(image, window, first * STRETCH_BITS, index, state, found);
                blocks[index] = found;
                if (next != states[index + 1] && index + 1 < count) queue[atomicAdd(&queued, 1)] = index + 1;
                states[index + 1] = next;
            }
            __syncthreads();
            pending = queued;
        }
        if (pending) doubt(image);
    }

    __device__ void store(Segment& segment, int lead_in, int count) const {
        const int me = threadIdx.x;
        const bool is_mine = lead_in <= me && me < count;
        unsigned total;
        const int before = sum_before(is_mine ? blocks[me] : 0, total);
        if (is_mine) segment.stretches[me - lead_in] = {before, states[me], blocks[me]};
        if (me == 0) segment.blocks = total, segment.end_state = states[count];
    }
};

extern "C" __global__ void __launch_bounds__(WALKERS) guess_states(const Image* images, long long count) {
    __shared__ Settling settling;
    const Image& image = OWNER(first_segment);
    const int number = blockIdx.x - image.first_segment;
    if (is_doubted(image) || number >= count_segments(image)) return;
    const int lead_in = number ? LEAD_IN : 0, first = number * STRETCHES - lead_in;
    const int stretches = min(lead_in + STRETCHES, count_stretches(image) - first);
    settling.states[threadIdx.x] = 0;
    settling.settle(image, first, stretches, stretches);
    settling.store(image.segments[number], lead_in, stretches);
}

// Settles again the segments whose lead-in was too short, as it often is at quality 100.
extern "C" __global__ void __launch_bounds__(WALKERS) repair_segments(const Image* images, long long count) {
    __shared__ Settling settling;
    const Image& image = OWNER(first_segment);
    const int me = threadIdx.x, number = blockIdx.x - image.first_segment;
    if (is_doubted(image) || !number || number >= count_segments(image)) return;
    Segment& segment = image.segments[number];
    const int state = image.segments[number - 1].end_state;
    if (state == segment.stretches[0].state) return;
    const int stretches = min(STRETCHES, count_stretches(image) - number * STRETCHES);
    if (me < stretches) {
        settling.states[me] = me ? segment.stretches[me].state : state;
        settling.blocks[me] = segment.stretches[me].blocks;
    }
    if (me == 0) settling.states[stretches] = segment.end_state;
    settling.settle(image, number * STRETCHES, stretches, 1);
    settling.store(segment, 0, stretches);
}

// Walks a stretch from its true state, notes its blocks, and sums their DC in `dc`. Returns false on any fault.
__device__ bool note_blocks(
    const Image& image, const Window<STRETCHES>& window, int number, int blocks_before, unsigned (*dc)[STRETCHES]
) {
    const Layout& layout = *image.layout;
    const Segment& segment = image.segments[number];
    const int index = threadIdx.x;
    const Stretch stretch = segment.stretches[index];
    const int slots = layout.slots, luma = layout.across * layout.down;
    const int origin = number * STRETCHES * STRETCH_BITS, end = (index + 1) * STRETCH_BITS;
    const int first_block = blocks_before + stretch.blocks_before;
    Block* blocks = image.blocks;
    int at = index * STRETCH_BITS + (stretch.state >> 9), coefficient = stretch.state & 63;
    int block = first_block, slot = block % slots;
    if (slot % layout.period != (stretch.state >> 6 & 7)) return false;

    for (int interval = interval_at(image, origin + index * STRETCH_BITS); interval <= layout.restarts; interval++) {
        const int mark = image.marks[interval] - origin, limit = min(mark, end);
        const int goal = min((interval + 1) * layout.units_a_restart * slots, layout.blocks);
        Reader reader(window.words, at);
        Choice choice(layout, slot, coefficient);
        int largest = 0;
        unsigned least_past_end = ~0u;  // A run of zeros must not pass the block's end.
        while (reader.at < limit && block < goal) {
            const int entry = reader.entry(window.tables[choice.table]);
            if (!coefficient)
                blocks[block] = {origin + reader.at, dc[max(0, slot - luma + 1)][index] += reader.value(entry)};
            reader.skip(entry);
            largest = max(largest, entry & NO_SUCH_SIZE << 5);
            coefficient += covered_by(entry);
            least_past_end = min(least_past_end, (unsigned)(coefficient - 65));
            choice.advance(coefficient >= 64);
            if (coefficient >= 64) coefficient = 0, block++, slot = slot + 1 == slots ? 0 : slot + 1;
        }
        if (least_past_end < ENDS_BLOCK - 65 || size_of(largest) == NO_SUCH_SIZE) return false;
        if (mark > end) {
            const int next = index + 1 < STRETCHES ? segment.stretches[index + 1].state
                                                   : image.segments[number + 1].stretches[0].state;
            return reader.at >= end && block == first_block + stretch.blocks &&
                   next == pack_state(reader.at - end, slot % layout.period, coefficient);
        }
        if (block != goal || coefficient || reader.at > mark || reader.at <= mark - 8) return false;
        at = mark;
    }
    return true;
}

extern "C" __global__ void __launch_bounds__(STRETCHES) find_blocks(const Image* images, long long count) {
    __shared__ Window<STRETCHES> window;
    __shared__ unsigned dc[3][STRETCHES];
    const Image& image = OWNER(first_segment);
    const int me = threadIdx.x, number = blockIdx.x - image.first_segment;
    if (is_doubted(image) || number >= count_segments(image)) return;
    const int stretches = min(STRETCHES, count_stretches(image) - number * STRETCHES);
    window.load(image, number * STRETCHES, stretches);
    dc[0][me] = dc[1][me] = dc[2][me] = 0;
    unsigned blocks = 0, blocks_before;
    for (int other = me; other < number; other += STRETCHES) blocks += image.segments[other].blocks;
    sum_before(blocks, blocks_before);
    __syncthreads();
    if (me < stretches && !note_blocks(image, window, number, blocks_before, dc)) doubt(image);
    Segment& segment = image.segments[number];
    for (int component = 0; component < 3; component++) {
        unsigned total;
        segment.stretches[me].dc_before[component] = sum_before(dc[component][me], total);
        if (me == 0) segment.dc[component] = total;
    }
}

// Each CUDA block sums the DC differences of one component of one image.
extern "C" __global__ void sum_dc(const Image* images, long long) {
    const Image& image = images[blockIdx.x];
    if (!image.size || is_doubted(image)) return;
    const int me = threadIdx.x, count = count_segments(image);
    unsigned sum = 0, total;
    for (int first = 0; first < count; first += blockDim.x, sum += total) {
        const unsigned before = sum_before(first + me < count ? image.segments[first + me].dc[blockIdx.y] : 0, total);
        if (first + me < count) image.segments[first + me].dc_before[blockIdx.y] = sum + before;
    }
}
