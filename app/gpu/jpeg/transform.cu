// Makes the planes of a baseline file. A thread decodes one block that the crop needs, and transforms it.

// Returns the sum of a component's DC differences from the start of the scan up to one of its blocks.
__device__ unsigned dc_sum(const Image& image, Block block, int component) {
    const int stretch = block.start / STRETCH_BITS;
    const Segment& segment = image.segments[stretch / STRETCHES];
    return segment.dc_before[component] + segment.stretches[stretch % STRETCHES].dc_before[component] + block.dc;
}

// Each CUDA block transforms one tile of one component.
extern "C" __global__ void __launch_bounds__(TILE_BLOCKS) transform_blocks(const Image* images, long long count) {
    __shared__ Table tables[2];
    __shared__ Coefficients coefficients;
    __shared__ byte quantisers[64];
    const Image& image = OWNER(first_tile);
    const Layout& layout = *image.layout;
    const int me = threadIdx.x, component = blockIdx.y, first = (blockIdx.x - image.first_tile) * TILE_BLOCKS;
    if (is_doubted(image) || component >= layout.components) return;
    const Plane plane(image, component);
    if (first >= plane.columns * plane.rows) return;
    const int first_slot = component ? layout.across * layout.down + component - 1 : 0;
    if (plane.size > 1) {
        copy_tables(tables, layout.tables + (layout.choices[first_slot] & 3), 1);
        copy_tables(tables + 1, layout.tables + (layout.choices[first_slot] >> 2 & 3), 1);
        for (int pair = 0; pair < 32; pair++) coefficients[pair][me][0] = coefficients[pair][me][1] = 0;
    }
    if (me < 64) quantisers[me] = layout.quantisers[component][me];
    __syncthreads();

    const int row = (first + me) / plane.columns, column = (first + me) % plane.columns;
    const int x = plane.left + column, y = plane.top + row;
    const int unit = y / plane.down * layout.units_across + x / plane.across;
    const int number = unit * layout.slots + first_slot + y % plane.down * plane.across + x % plane.across;
    if (row >= plane.rows || x / plane.across >= layout.units_across || number >= layout.blocks) return;
    const Block block = image.blocks[number];
    unsigned dc = dc_sum(image, block, component);
    if (const int restart = unit - unit % layout.units_a_restart)
        dc -= dc_sum(
            image, image.blocks[(restart - 1) * layout.slots + first_slot + plane.across * plane.down - 1], component
        );
    const int mean = (short)dc * quantisers[0];
    float energy = (float)mean * mean;

    if (plane.size > 1) {
        coefficients[0][me][0] = mean;
        Reader reader(image.stream, block.start);
        reader.skip(reader.entry(tables[0]));
        for (int place = 0; place < 63;) {
            const int entry = reader.entry(tables[1]);
            place += covered_by(entry);
            if (place > 63) break;
            const int value = reader.value(entry) * quantisers[place];
            coefficients[place / 2][me][place % 2] = value;
            energy += (float)value * value;
            reader.skip(entry);
        }
    }
    write_block(image, plane, row, column, coefficients, mean, energy);
}
