// Is a baseline JPEG's compressed data whole? The JPEG hardware does not say: where the data runs out it stops,
// reports success, and leaves the rest of the picture as an earlier image left it.
//
// A block walks one file's Huffman codes and counts its 8x8 blocks. Each thread takes a stretch of the data and
// guesses the decoder's state at its start. Huffman codes soon fall back into step, so most threads end in the right
// state anyway; each then starts again from its neighbour's end, until nothing changes.
// The files come from anyone: every read stays inside the file, and every loop is bounded.

typedef unsigned char byte;

constexpr int THREADS = 512, MIN_STRETCH = 128, MAX_ROUNDS = 64, QUICK_BITS = 10;

struct File {
    long long data, size;
};

// Tables 0 and 1 are for DC, 2 and 3 for AC. A slot is a block's place in the minimum coded unit.
struct Layout {
    int table_at[4], slot_tables[6], slots, begin, restarts, blocks_a_restart;
    long long blocks;
};

struct Table {
    int end_of[17], symbols_at[17];  // by code length; `end_of` is aligned to 16 bits
    unsigned short quick[1 << QUICK_BITS];
};

struct Walk {
    int state;  // bits past the stretch's end, slot and coefficient, a byte each
    int blocks;
    bool clean;
};

__device__ int two_bytes(const byte* at) { return at[0] << 8 | at[1]; }

__device__ bool read_layout(const byte* data, int size, Layout& layout) {
    int frame = 0, found = 0, interval = 0;
    for (int at = 2; at + 4 <= size;) {
        const int marker = data[at + 1], start = at + 4;
        at += 2 + two_bytes(data + at + 2);
        if (at < start || at > size) return false;
        if (marker == 0xC0 && at - start >= 9 && at - start == 6 + 3 * data[start + 5]) frame = start;
        if (marker == 0xDD && at - start == 2) interval = two_bytes(data + start);
        for (int table = start; marker == 0xC4 && table < at;) {
            if (table + 17 > at) return false;
            const int name = data[table];
            if (!(name & 0xEE)) {
                layout.table_at[(name >> 3) + (name & 1)] = table + 1;
                found |= 1 << ((name >> 3) + (name & 1));
            }
            int symbols = 0;
            for (int length = 1, code = 0; length <= 16; length++, code <<= 1) {
                symbols += data[table + length];
                code += data[table + length];
                if (code >= 1 << length) return false;
            }
            table += 17 + symbols;
            if (symbols > 256 || table > at) return false;
            for (int symbol = table - symbols; name < 16 && symbol < table; symbol++)
                if (data[symbol] > 15) return false;
        }
        if (marker != 0xDA) continue;
        if (!frame || at - start != 4 + 2 * data[frame + 5]) return false;
        const int across = data[frame + 7] >> 4, down = data[frame + 7] & 15;
        layout.slots = across * down + data[frame + 5] - 1;
        if (!across || !down || layout.slots > 6) return false;
        for (int slot = 0; slot < layout.slots; slot++) {
            const int tables = data[start + 2 + 2 * max(0, slot - across * down + 1)];
            if (tables & 0xEE || !(found >> (tables >> 4) & 1) || !(found >> (2 + (tables & 1)) & 1)) return false;
            layout.slot_tables[slot] = tables;
        }
        for (int table = 0; table < 4; table++)
            if (!(found >> table & 1)) layout.table_at[table] = 0;
        const long long rows = (two_bytes(data + frame + 1) + 8 * down - 1) / (8 * down);
        layout.blocks = rows * ((two_bytes(data + frame + 3) + 8 * across - 1) / (8 * across)) * layout.slots;
        layout.restarts = interval ? (layout.blocks / layout.slots - 1) / interval : 0;
        layout.blocks_a_restart = interval * layout.slots;
        layout.begin = at;
        return true;
    }
    return false;
}

__device__ void read_table(const byte* data, int at, Table& table) {
    int code = 0, symbols = at + 16;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        const int count = at ? data[at + length - 1] : 0;
        table.symbols_at[length] = symbols - code;
        code += count;
        symbols += count;
        table.end_of[length] = code << (16 - length);
    }
}

// The length and symbol, a byte each, of the code at the top of 16 bits. 0 if there is none.
template <int SHORTEST, int LONGEST>
__device__ int look_up(const byte* data, const Table& table, int bits) {
    int length = SHORTEST;
#pragma unroll
    for (int shorter = SHORTEST; shorter <= LONGEST; shorter++) length += bits >= table.end_of[shorter];
    return length > LONGEST ? 0 : length << 8 | data[table.symbols_at[length] + (bits >> (16 - length))];
}

// Decodes the symbols that begin in [at, end). A marker is always found at or before the end of the scan.
// Given the number of blocks `before` the stretch, it also checks that each restart marker is the one that is due.
__device__ Walk walk(const byte* data, int at, int end, int state, int before, const Layout& layout, const Table* tables) {
    int skip = state >> 16, slot = state >> 8 & 255, coefficient = state & 255;
    unsigned long long bits = 0;
    int held = 0, beyond = 0, blocks = 0;  // `beyond` of the bits held come from past `end`
    bool clean = true;
    while (true) {
        bool at_marker = false;
        while (held < 32) {
            const int value = data[at];
            if ((at_marker = value == 0xFF && data[at + 1])) break;
            bits |= (unsigned long long)value << (56 - held);
            held += 8;
            if (at >= end) beyond += 8;
            at += 1 + (value == 0xFF);
        }
        if (skip) {
            skip = min(skip, held);
            bits <<= skip, held -= skip, skip = 0;
            continue;
        }
        if (at >= end && held <= beyond) break;

        const int names = layout.slot_tables[slot];
        const Table& table = tables[coefficient ? 2 + (names & 1) : names >> 4];
        int found = table.quick[bits >> (64 - QUICK_BITS)];
        if (!found) found = look_up<QUICK_BITS + 1, 16>(data, table, bits >> 48);
        const int symbol = found & 255, length = (found ? found >> 8 : 16) + (symbol & 15);
        const bool only_padding = held < 8 && (!held || !(~bits >> (64 - held)));
        if (at_marker && (only_padding || length > held)) {
            clean &= only_padding && !slot && !coefficient;
            bits = held = slot = coefficient = 0;
            if (at >= end) continue;
            if (before >= 0)
                clean &= (before + blocks) % layout.blocks_a_restart == 0 &&
                         (before + blocks) / layout.blocks_a_restart % 8 == (data[at + 1] + 1) % 8;
            at += 2;
            continue;
        }
        bits <<= length, held -= length;
        clean &= found && (coefficient || symbol < 12);
        const bool ends_block = coefficient && !(symbol & 15) && symbol != 0xF0;
        coefficient = ends_block ? 64 : coefficient ? coefficient + (symbol >> 4) + 1 : 1;
        if (coefficient >= 64) {
            clean &= coefficient == 64;
            coefficient = 0, blocks++;
            if (++slot == layout.slots) slot = 0;
        }
    }
    return {(beyond - held) << 16 | slot << 8 | coefficient, blocks, clean};
}

extern "C" __global__ void check_scans(const File* files, byte* whole) {
    __shared__ File file;
    __shared__ Layout layout;
    __shared__ Table tables[4];
    __shared__ int ends[THREADS], stop, restarts[8];
    __shared__ unsigned long long blocks;
    __shared__ bool readable;
    const int me = threadIdx.x;
    if (me == 0) {
        file = files[blockIdx.x];
        readable = read_layout((const byte*)file.data, file.size, layout);
        stop = file.size, blocks = 0, whole[blockIdx.x] = 0;
    }
    __syncthreads();
    if (!readable) return;
    const byte* data = (const byte*)file.data;
    if (me < 8) restarts[me] = 0;
    if (me < 4) read_table(data, layout.table_at[me], tables[me]);
    // The scan ends at the first marker that is no expected restart. Phones put further pictures behind it.
    for (int at = layout.begin + me; at + 1 < file.size; at += THREADS)
        if (data[at] == 0xFF && data[at + 1] && !(layout.restarts && (data[at + 1] & 0xF8) == 0xD0)) atomicMin(&stop, at);
    __syncthreads();
    if (stop == file.size || data[stop + 1] != 0xD9) return;
    for (int at = layout.begin + me; layout.restarts && at < stop; at += THREADS)
        if (data[at] == 0xFF && data[at + 1]) atomicAdd(&restarts[data[at + 1] & 7], 1);
    for (int entry = me; entry < 4 << QUICK_BITS; entry += THREADS) {
        const int code = entry & ((1 << QUICK_BITS) - 1);
        Table& table = tables[entry >> QUICK_BITS];
        table.quick[code] = look_up<1, QUICK_BITS>(data, table, code << (16 - QUICK_BITS));
    }
    __syncthreads();

    const int stretch = max(MIN_STRETCH, (stop - layout.begin) / THREADS + 1);
    int begin = min(layout.begin + me * stretch, stop), end = min(begin + stretch, stop);
    // Neither may part 0xFF from the byte that explains it.
    begin += me && data[begin - 1] == 0xFF && begin < stop;
    end += data[end - 1] == 0xFF && end < stop;
    const bool busy = begin < stop;
    Walk mine = {0, 0, true};
    int state = 0;
    bool changed = busy, settled = false;
    for (int round = 0; round < MAX_ROUNDS && !settled; round++) {
        if (changed) mine = walk(data, begin, end, state, -1, layout, tables);
        ends[me] = mine.state;
        __syncthreads();
        changed = busy && me && ends[me - 1] != state;
        if (changed) state = ends[me - 1];
        settled = !__syncthreads_or(changed);
    }
    if (layout.restarts) {
        ends[me] = mine.blocks;
        __syncthreads();
        int before = 0;
        for (int other = 0; other < me; other++) before += ends[other];
        if (busy) mine = walk(data, begin, end, state, before, layout, tables);
    }
    atomicAdd(&blocks, (unsigned long long)mine.blocks);
    // Restart markers count from 0 to 7, over and over.
    const bool miscounted = me < 8 && restarts[me] != (layout.restarts + 7 - me) / 8;
    const bool faulty = __syncthreads_or(miscounted || !mine.clean || (end == stop && mine.state));
    if (me == 0) whole[blockIdx.x] = settled && !faulty && blocks == layout.blocks;
}
