// Reads each file's header, and builds its Huffman lookup tables. It refuses at least all that libjpeg does.

constexpr int MAX_MARKERS = 10000;
constexpr int SOF0 = 0xC0, DHT = 0xC4, RST0 = 0xD0, EOI = 0xD9, SOS = 0xDA, DQT = 0xDB, DRI = 0xDD;

// Each field says where a part of the file begins, or is 0 if the file lacks it.
struct Parts {
    int frame, scan, interval, huffman[2][4], quantisers[4];  // The tables for DC come before those for AC.
};

__device__ int two_bytes(const byte* at) { return at[0] << 8 | at[1]; }

__device__ bool find_huffman_tables(const byte* data, int at, int end, Parts& parts) {
    while (at < end) {
        const int name = data[at];
        if (at + 17 > end || name & 0xEC) return false;
        parts.huffman[name >> 4][name & 3] = at + 1;
        int symbols = 0;
        bool fits = true;
        for (int length = 1, code = 0; length <= 16; length++, code <<= 1) {
            symbols += data[at + length];
            code += data[at + length];
            fits &= code < 1 << length;  // No code is all ones.
        }
        at += 17 + symbols;
        if (!fits || symbols > 256 || at > end) return false;
        for (int symbol = at - symbols; name < 16 && symbol < at; symbol++)
            if (data[symbol] > 15) return false;
    }
    return true;
}

// Adds the parts from `at` up to the next scan. The frame's marker must be `kind`.
__device__ bool find_parts(const byte* data, int size, int at, int kind, Parts& parts) {
    for (int markers = 0; at + 4 <= size && markers < MAX_MARKERS; markers++) {
        if (data[at] != 0xFF) return false;
        const int marker = data[at + 1], start = at + 4, length = two_bytes(data + at + 2) - 2;
        at = start + length;
        if (length < 0 || at > size || (parts.scan && marker != DHT && marker != SOS)) return false;
        if (marker == kind) {
            if (parts.frame || length < 9 || length != 6 + 3 * data[start + 5]) return false;
            parts.frame = start;
        } else if (marker == DRI) {
            if (length != 2) return false;
            parts.interval = start;
        } else if (marker == DQT) {
            for (int table = start; table < at; table += 65) {
                if (table + 65 > at || data[table] > 3) return false;
                parts.quantisers[data[table]] = table + 1;
            }
        } else if (marker == DHT) {
            if (!find_huffman_tables(data, start, at, parts)) return false;
        } else if (marker == SOS) {
            parts.scan = start;
            return parts.frame && length >= 6 && length == 4 + 2 * data[start];
        }
    }
    return false;
}

// The host has checked the colour space and the order of the components. This checks what decides the use of memory.
__device__ bool read_frame(const Image& image, const Parts& parts, Layout& layout) {
    const byte* frame = image.file + parts.frame;
    const int components = frame[5], across = frame[7] >> 4, down = frame[7] & 15, luma = across * down;
    if (two_bytes(frame + 1) != image.height || two_bytes(frame + 3) != image.width) return false;
    if (components == 3 ? frame[10] != 0x11 || frame[13] != 0x11 : components != 1 || luma != 1) return false;
    if (luma != image.subsampling || across > 2 || down > 2) return false;
    for (int component = 0; component < components; component++)
        if (frame[8 + 3 * component] > 3 || !parts.quantisers[frame[8 + 3 * component]]) return false;
    layout.components = components, layout.across = across, layout.down = down, layout.slots = luma + components - 1;
    layout.units_across = divide_up(image.width, 8 * across);
    layout.blocks = layout.units_across * divide_up(image.height, 8 * down) * layout.slots;
    return true;
}

__device__ int restart_interval(const Image& image, const Parts& parts) {
    return parts.interval ? two_bytes(image.file + parts.interval) : 0;
}

__device__ void copy_quantisers(const Image& image, const Parts& parts) {
    for (int at = threadIdx.x; at < 64 * image.layout->components; at += blockDim.x)
        image.layout->quantisers[at / 64][at % 64] =
            image.file[parts.quantisers[image.file[parts.frame + 8 + at / 64 * 3]] + at % 64];
}

__device__ bool read_baseline_scan(const Image& image, const Parts& parts, Layout& layout) {
    const byte* scan = image.file + parts.scan;
    const int components = layout.components, slots = layout.slots, luma = layout.across * layout.down;
    if (scan[0] != components) return false;
    unsigned long long choices = 0;
    int period = 1;
    for (int slot = 0; slot < slots; slot++) {
        const int names = scan[2 + 2 * max(0, slot - luma + 1)], dc = names >> 4, ac = 2 + (names & 1);
        if (names & 0xEE || !parts.huffman[0][dc] || !parts.huffman[1][names & 1]) return false;
        choices |= (ac << 2 | dc) << 4 * slot;
        if (names != scan[2]) period = slots;
    }
    for (int filled = slots; filled < 16; filled *= 2) choices |= choices << 4 * filled;
    for (int slot = 0; slot < slots; slot++) layout.choices[slot] = choices >> 4 * slot;
    const int units = layout.blocks / slots, interval = restart_interval(image, parts);
    layout.begin = parts.scan + 4 + 2 * components, layout.end = image.size, layout.bits = 0, layout.period = period;
    layout.units_a_restart = interval ? interval : units;
    layout.restarts = (units - 1) / layout.units_a_restart;
    return true;
}

// In a progressive scan, the symbol that ends a block may end a run of them, whose length follows as its value.
enum Symbols { DC, AC, AC_WITH_RUNS };

// Describes a Huffman table's codes of each length.
struct Codes {
    int end_of[17];  // The codes are shifted left to fill 16 bits.
    int symbols_at[17];  // Adding a code gives its symbol's place in the file.

    // `at` is 0 for a table that the file lacks.
    __device__ void read(const byte* data, int at) {
        for (int length = 1, code = 0, symbols = at + 16; length <= 16; length++, code <<= 1) {
            const int count = at ? data[at + length - 1] : 0;
            symbols_at[length] = symbols - code;
            code += count, symbols += count;
            end_of[length] = code << (16 - length);
        }
    }

    __device__ void fill(Table& table, const byte* data, Symbols symbols, int largest_size = 11) const {
        for (int place = threadIdx.x; place < ENTRIES; place += blockDim.x)
            table.entries[place] = entry(data, symbols, largest_size, place);
    }

    __device__ int entry(const byte* data, Symbols symbols, int largest_size, int place) const {
        const int known = place < FIRST_MEDIUM_ENTRY ? 10 : place < FIRST_LONG_ENTRY ? 13 : 16;
        const int code = known == 10   ? place << 6
                         : known == 13 ? FIRST_MEDIUM_CODE + ((place - FIRST_MEDIUM_ENTRY) << 3)
                                       : FIRST_LONG_CODE + place - FIRST_LONG_ENTRY;
        int length = 1;
        for (int shorter = 1; shorter <= 16; shorter++) length += code >= end_of[shorter];
        if (length > known) return 1 << 9 | NO_SUCH_SIZE << 5 | 16;
        const int symbol = data[symbols_at[length] + (code >> (16 - length))], size = symbol & 15;
        const int covered = symbols == DC ? 1 : size || symbol == 0xF0 ? (symbol >> 4) + 1 : ENDS_BLOCK;
        if (covered == ENDS_BLOCK && symbols == AC_WITH_RUNS)
            return ENDS_BLOCK << 9 | symbol >> 4 << 5 | (length + (symbol >> 4));
        return covered << 9 | (size > largest_size ? NO_SUCH_SIZE : size) << 5 | (length + size);
    }
};

// Each CUDA block reads one image's header.
extern "C" __global__ void read_headers(const Image* images, long long) {
    __shared__ Parts parts;
    __shared__ Codes codes[4];
    const Image& image = images[blockIdx.x];
    if (!image.size) return;
    Layout& layout = *image.layout;
    const int me = threadIdx.x;
    if (me == 0) {
        layout.doubted = 0, parts = {};
        const bool has_frame = find_parts(image.file, image.size, 2, SOF0, parts) && read_frame(image, parts, layout);
        if (!has_frame || !read_baseline_scan(image, parts, layout)) doubt(image);
    }
    if (is_doubted(image)) return;

    if (me < 4) codes[me].read(image.file, parts.huffman[me / 2][me % 2]);
    copy_quantisers(image, parts);
    __syncthreads();
    for (int table = 0; table < 4; table++) codes[table].fill(layout.tables[table], image.file, table < 2 ? DC : AC);
}
