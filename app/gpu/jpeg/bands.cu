// Makes the planes of a progressive file. A thread gathers one block from all its scans, and transforms it.

// Adds one scan's part to the thread's block. The walk has found these very symbols to be sound.
__device__ void add_band(const Image& image, const Scan& scan, int start, Mask& nonzero, Coefficients& coefficients) {
    const int unit = 1 << scan.shift;
    const auto lowest = [&](Mask mask) -> short& {
        const int place = __ffsll(mask) - 1;
        return coefficients[place / 2][threadIdx.x][place % 2];
    };
    Reader reader(image.stream, start / 2);
    Mask zeros = scan.band & ~nonzero, earlier = scan.band & nonzero;
    while (zeros | earlier) {
        const int entry = start % 2 ? ENDS_BLOCK << 9 : reader.entry(scan.table);
        Mask reached = ~0ull;
        if (covered_by(entry) != ENDS_BLOCK) {
            for (int left = covered_by(entry); left > 1; left--) zeros &= zeros - 1;
            reached = zeros ^ (zeros - 1);
            if (size_of(entry)) nonzero |= zeros & reached, lowest(zeros) = reader.value(entry) * unit;
        }
        int at = reader.at + bits_of(entry);
        for (Mask passed = earlier & reached; passed; passed &= passed - 1, at++)
            if (image.stream[at >> 5] << (at & 31) >> 31) lowest(passed) += lowest(passed) > 0 ? unit : -unit;
        reader = Reader(image.stream, at);
        zeros &= ~reached, earlier &= ~reached;
    }
}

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
        for (const Scan* scan = scans.all; scan < scans.all + scans.count; scan++)
            if (scan->band != 1 && scan->components == 1 << component)
                add_band(image, *scan, block.starts[scan->number], nonzero, coefficients);
        for (; nonzero; nonzero &= nonzero - 1) {
            const int place = __ffsll(nonzero) - 1, value = coefficients[place / 2][me][place % 2] * quantisers[place];
            coefficients[place / 2][me][place % 2] = value;
            energy += (float)value * value;
        }
    }
    write_block(image, plane, row, column, coefficients, mean, energy);
}
