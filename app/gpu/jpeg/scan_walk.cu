// Finds where each block begins in each scan of a progressive file, and sums its DC.
//
// A scan that refines cannot be entered in the middle, since its bits mean nothing without knowing their block. So one
// thread walks each scan, and its speed is that of the whole. It walks 32 blocks at a time, and all that can be done
// for those in parallel, the threads of its warp do before and after.

// Each thread of a warp has one of these, for a block or for a unit's DC. An odd number of words avoids conflicts.
struct Stop {
    int start;
    unsigned placed[2];  // Bit n says that the nth zero gets a value.
    union {
        byte passed[64];  // So many earlier values lie before the nth zero, counted from 1.
        short dc[6];
    };
    short zeros, earlier;
    int padding;
};
static_assert(sizeof(Stop) % 8 == 4, "");

// A scan of one component goes block by block, and a scan of several goes unit by unit.
struct Route {
    int components, luma_blocks, columns, stops;

    __device__ Route(const Image& image, const Scan& scan) : components(scan.components) {
        const Grid grid(image, components != 1);
        luma_blocks = components == 1 ? 1 : components & 1 ? image.layout->across * image.layout->down : 0;
        columns = grid.columns, stops = grid.columns * grid.rows;
    }

    __device__ int slots() const { return luma_blocks + __popc(components >> 1); }

    __device__ int component(int slot) const {
        return slot < luma_blocks ? 0 : slot == luma_blocks && components & 2 ? 1 : 2;
    }

    __device__ BandedBlock& block(const Image& image, int stop, int slot) const {
        const Grid grid(image, component(slot));
        const int across = components == 1 ? 1 : grid.across, down = components == 1 ? 1 : grid.down;
        const int inner = slot < luma_blocks ? slot : 0;
        const int row = stop / columns * down + inner / across, column = stop % columns * across + inner % across;
        return grid.blocks[row * grid.pitch + column];
    }
};

// A walk looks for its scan's end after each stop, and the stream has room for one block beyond that.
struct Walk {
    const unsigned* stream;
    int at, end;
    int run, dc[3];  // `run` counts the coming blocks that have ended already.

    // A symbol passes some zeros and gives the next a value. One bit follows for each earlier value that it has passed.
    __device__ bool read_band(const Table& table, Stop& stop) {
        const int zeros = stop.zeros, earlier = stop.earlier, last = stop.passed[zeros] == earlier ? zeros : -1;
        int before = 0;
        Mask placed = 0;
        stop.start = 2 * at + (run > 0);
        if (!run) {
            Reader reader(stream, at);
            int entry, reached = 0, largest = 0;
            do {
                entry = reader.entry(table);
                const unsigned later = reader.fetch(1);
                reached += covered_by(entry);
                if (reached > zeros) break;
                const int passed = stop.passed[reached], size = entry & NO_SUCH_SIZE << 5;
                reader.advance(bits_of(entry) + passed - before, later);
                before = passed, largest = max(largest, size), placed |= (Mask)(size > 0) << reached;
            } while (reached != last);
            if (size_of(largest) == NO_SUCH_SIZE) return false;
            at = reader.at;
            if (reached > zeros) {
                if (covered_by(entry) != ENDS_BLOCK) return false;
                run = 1 << size_of(entry) | (reader.bits >> (32 - bits_of(entry)) & ((1 << size_of(entry)) - 1));
                at += bits_of(entry);
            }
        }
        if (run) run--, at += earlier - before;
        stop.placed[0] = placed, stop.placed[1] = placed >> 32;
        return at <= end;
    }

    __device__ bool read_dc(const Table* tables, const Route& route, bool refines, Stop& stop) {
        Reader reader(stream, at);
        int slot = 0, largest = 0;
#pragma unroll
        for (int component = 0; component < 3; component++)
            for (int left = component ? route.components >> component & 1 : route.luma_blocks; left; left--) {
                const int entry = refines ? 1 : reader.entry(tables[component]);
                dc[component] = refines ? reader.bits >> 31 : (short)(dc[component] + reader.value(entry));
                stop.dc[slot++] = dc[component], largest = max(largest, size_of(entry));
                reader.skip(entry);
            }
        at = reader.at;
        return at <= end && largest != NO_SUCH_SIZE;
    }
};

__device__ void prepare_band(Mask band, Mask nonzero, Stop& stop) {
    int zeros = 0, earlier = 0;
    stop.passed[0] = 0;
    for (Mask bit = band & -band; bit & band; bit <<= 1) {
        if (nonzero & bit) earlier++;
        else stop.passed[++zeros] = earlier;
    }
    stop.zeros = zeros, stop.earlier = earlier;
}

__device__ void note_band(const Scan& scan, const Stop& stop, BandedBlock& block) {
    Mask found = 0;
    for (Mask placed = (Mask)stop.placed[1] << 32 | stop.placed[0]; placed; placed &= placed - 1) {
        const int reached = __ffsll(placed) - 1;
        found |= (scan.band & -scan.band) << (reached - 1 + stop.passed[reached]);
    }
    block.nonzero |= found, block.starts[scan.number] = stop.start;
}

// Each CUDA block walks one image, and each warp one scan. A scan needs to know which values the earlier ones have
// made nonzero, so it follows them one turn behind.
extern "C" __global__ void __launch_bounds__(32 * MAX_SCANS) walk_scans(const Image* images, long long) {
    __shared__ Stop all_stops[MAX_SCANS][32];
    const Image& image = images[blockIdx.x];
    if (!image.size || is_doubted(image)) return;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const bool has_scan = warp < scans_of(image).count;
    const Scan& scan = scans_of(image).all[has_scan ? warp : 0];
    const Route route(image, scan);
    const Grid luma(image, 0);
    const bool is_dc = scan.band == 1, refines = scan.refines;
    Stop* stops = all_stops[warp];
    Walk walk = {image.stream, scan.begin, scan.end};
    for (int turn = 0; turn < divide_up(luma.columns * luma.rows, 32) + MAX_BANDS - 1; turn++) {
        const int first = 32 * (turn - scan.number), count = has_scan && first >= 0 ? min(32, route.stops - first) : 0;
        if (lane < count && !is_dc) prepare_band(scan.band, route.block(image, first + lane, 0).nonzero, stops[lane]);
        __syncthreads();
        bool is_sound = true;
        for (int stop = 0; lane == 0 && is_sound && stop < count; stop++)
            is_sound = is_dc ? walk.read_dc(image.layout->tables, route, refines, stops[stop])
                             : walk.read_band(scan.table, stops[stop]);
        if (__syncthreads_or(!is_sound)) return doubt(image);
        if (lane < count && !is_dc) note_band(scan, stops[lane], route.block(image, first + lane, 0));
        // A sum comes out the same whichever scan is first.
        for (int slot = 0; lane < count && is_dc && slot < route.slots(); slot++)
            atomicAdd(&route.block(image, first + lane, slot).dc, stops[lane].dc[slot] * (1 << scan.shift));
        __syncthreads();
    }
    if (has_scan && lane == 0 && (walk.run || walk.at <= scan.end - 8)) doubt(image);
}
