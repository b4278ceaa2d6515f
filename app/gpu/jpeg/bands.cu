// Decodes the scans of a progressive file, each of which holds one band of coefficients, or one more bit of them.
//
// A scan that refines cannot be entered in the middle, since its bits mean nothing without knowing their block. So one
// thread walks each scan, and notes only where each block begins. Then a thread for each block reads its values.

// A component's part of the blocks is padded to whole units.
struct Grid {
    BandedBlock* blocks;
    int across, down, pitch;  // The first two count the blocks of a unit.
    int columns, rows;  // These leave the padding out.

    __device__ Grid(const Image& image, int component) {
        const Layout& layout = *image.layout;
        const int slots_before = component ? layout.across * layout.down + component - 1 : 0;
        blocks = (BandedBlock*)image.blocks + layout.blocks / layout.slots * slots_before;
        across = component ? 1 : layout.across, down = component ? 1 : layout.down;
        pitch = layout.units_across * across;
        columns = divide_up(image.width * across, 8 * layout.across);
        rows = divide_up(image.height * down, 8 * layout.down);
    }
};

struct IgnoredValues {
    __device__ void set(Mask, int) const {}
    __device__ void refine(Mask, int) const {}
};

// Reads one block's part of a scan. `run` counts the blocks that have ended already. Returns false on any fault.
//
// A symbol passes some zeros and gives the next a value. One bit follows for each earlier value that it has passed.
template <typename Values>
__device__ bool read_band(Mask band, const Table& table, Reader& reader, Mask& nonzero, int& run, Values values) {
    Mask zeros = band & ~nonzero, earlier = band & nonzero;
    while (!run && (zeros | earlier)) {
        const int entry = reader.entry(table), size = size_of(entry);
        if (covered_by(entry) == ENDS_BLOCK) {
            run = 1 << size | (reader.bits >> (32 - bits_of(entry)) & ((1 << size) - 1));
            reader.skip(entry);
            break;
        }
#pragma unroll 1
        for (int left = covered_by(entry); left > 1; left--) zeros &= zeros - 1;
        if (!zeros || size == NO_SUCH_SIZE) return false;
        const Mask reached = zeros ^ (zeros - 1), found = zeros & reached, passed = earlier & reached;
        zeros ^= found, earlier ^= passed;
        if (size) nonzero |= found, values.set(found, reader.value(entry));
        values.refine(passed, reader.at + bits_of(entry));
        reader.advance(bits_of(entry) + __popcll(passed));
    }
    if (run) {
        run--;
        values.refine(earlier, reader.at);
        reader.advance(__popcll(earlier));
    }
    return true;
}

// A scan needs to know which values the earlier ones have made nonzero, so it follows them one step behind.
constexpr int STEPS = 32;

// A walk looks for its scan's end after each block, and the stream has room for one block beyond that.
struct Walk {
    Reader reader;
    int run, dc[3];

    __device__ bool step_through_ac(const Image& image, const Scan& scan, int step) {
        const Grid grid(image, __ffs(scan.components) - 1);
        const Mask band = scan.band;
        const int number = scan.number, end = scan.end;
        for (int row = grid.rows * step / STEPS; row < grid.rows * (step + 1) / STEPS; row++) {
            BandedBlock *block = grid.blocks + row * grid.pitch, *last = block + grid.columns - 1;
            for (Mask next = block->nonzero; block <= last; block++) {
                Mask nonzero = next;
                if (block < last) next = block[1].nonzero;  // It arrives while this block is read.
                block->starts[number] = 2 * reader.at + (run > 0);
                if (!read_band(band, scan.table, reader, nonzero, run, IgnoredValues()) || reader.at > end) return false;
                block->nonzero = nonzero;
            }
        }
        return true;
    }

    // A scan of one component goes block by block, and a scan of several goes unit by unit.
    __device__ bool step_through_dc(const Image& image, const Scan& scan, int step) {
        const Grid grids[3] = {{image, 0}, {image, 1}, {image, 2}};
        const int components = scan.components, refines = scan.refines, shift = scan.shift, end = scan.end;
        const Grid outer(image, components != 1);
        const int across = components == 1 ? 1 : grids[0].across, down = components == 1 ? 1 : grids[0].down;
        for (int row = outer.rows * step / STEPS; row < outer.rows * (step + 1) / STEPS; row++)
            for (int column = 0; column < outer.columns; column++) {
#pragma unroll
                for (int component = 0; component < 3; component++) {
                    const int wide = component ? 1 : across, high = component ? 1 : down;
                    for (int slot = 0; components >> component & 1 && slot < wide * high; slot++) {
                        const int entry = refines ? 1 : reader.entry(image.layout->tables[component]);
                        if (size_of(entry) == NO_SUCH_SIZE) return false;
                        dc[component] = refines ? reader.bits >> 31 : (short)(dc[component] + reader.value(entry));
                        reader.skip(entry);
                        const int y = row * high + (slot >> (wide - 1)), x = column * wide + (slot & (wide - 1));
                        const Grid& grid = grids[component];
                        // A sum comes out the same whichever scan is first.
                        atomicAdd(&grid.blocks[y * grid.pitch + x].dc, dc[component] * (1 << shift));
                    }
                }
                if (reader.at > end) return false;
            }
        return true;
    }
};

// Each CUDA block walks one image. Each scan has a warp to itself, since the threads of one warp would take turns.
extern "C" __global__ void __launch_bounds__(32 * MAX_SCANS) walk_scans(const Image* images, long long) {
    const Image& image = images[blockIdx.x];
    if (is_doubted(image)) return;
    const Scans& scans = scans_of(image);
    const bool walks = threadIdx.x % 32 == 0 && threadIdx.x / 32 < scans.count;
    const Scan& scan = scans.all[walks ? threadIdx.x / 32 : 0];
    Walk walk = {{image.stream, scan.begin}};
    for (int turn = 0; turn < STEPS + MAX_BANDS - 1; turn++) {
        const int step = turn - scan.number;
        bool is_sound = true;
        if (walks && 0 <= step && step < STEPS)
            is_sound = scan.band == 1 ? walk.step_through_dc(image, scan, step) : walk.step_through_ac(image, scan, step);
        if (__syncthreads_or(!is_sound)) return doubt(image);
    }
    if (walks && (walk.run || walk.reader.at <= scan.end - 8)) doubt(image);
}

// Gathers the values of the thread's block.
struct KeptValues {
    Coefficients& coefficients;
    const unsigned* stream;
    int unit;

    __device__ short& lowest(Mask mask) const {
        const int place = __ffsll(mask) - 1;
        return coefficients[place / 2][threadIdx.x][place % 2];
    }

    __device__ void set(Mask found, int value) const { lowest(found) = value * unit; }

    __device__ void refine(Mask passed, int at) const {
        for (; passed; passed &= passed - 1, at++)
            if (stream[at >> 5] << (at & 31) >> 31) lowest(passed) += lowest(passed) > 0 ? unit : -unit;
    }
};

// Each CUDA block transforms one tile of one component.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS) transform_bands(const Image* images, long long count) {
    __shared__ Coefficients coefficients;
    const Image& image = OWNER(first_tile);
    const Layout& layout = *image.layout;
    const int me = threadIdx.x, component = blockIdx.y, first = (blockIdx.x - image.first_tile) * TILE_BLOCKS;
    if (is_doubted(image) || component >= layout.components) return;
    const Plane plane(image, component);
    const Grid grid(image, component);
    const int row = (first + me) / plane.columns, column = (first + me) % plane.columns;
    if (row >= plane.rows || plane.top + row >= grid.rows || plane.left + column >= grid.columns) return;
    const BandedBlock& block = grid.blocks[(plane.top + row) * grid.pitch + plane.left + column];
    const byte* quantisers = layout.quantisers[component];
    const int mean = (short)block.dc * quantisers[0];
    float energy = (float)mean * mean;

    if (plane.size > 1) {
        for (int pair = 0; pair < 32; pair++) coefficients[pair][me][0] = coefficients[pair][me][1] = 0;
        coefficients[0][me][0] = mean;
        const Scans& scans = scans_of(image);
        Mask nonzero = 0;
        for (const Scan* scan = scans.all; scan < scans.all + scans.count; scan++) {
            if (scan->band == 1 || scan->components != 1 << component) continue;
            Reader reader(image.stream, block.starts[scan->number] / 2);
            int run = block.starts[scan->number] % 2;
            const KeptValues values = {coefficients, image.stream, 1 << scan->shift};
            read_band(scan->band, scan->table, reader, nonzero, run, values);
        }
        for (; nonzero; nonzero &= nonzero - 1) {
            const int place = __ffsll(nonzero) - 1, value = coefficients[place / 2][me][place % 2] * quantisers[place];
            coefficients[place / 2][me][place % 2] = value;
            energy += (float)value * value;
        }
    }
    write_block(image, plane, row, column, coefficients, mean, energy);
}
