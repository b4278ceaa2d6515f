// Reads a progressive file's scans: checks their order, builds their tables, and copies their data to `stream`.
//
// Only a complete and orderly file is taken. libjpeg warns of any other, or smooths its picture.

typedef unsigned long long Mask;  // It has a bit for each of a block's coefficients, in the file's order.

constexpr int SOF2 = 0xC2, MAX_BANDS = 5;

struct Scan {
    Table table;  // The tables for DC are in the layout, one for each component.
    Mask band;
    int components;  // Each has a bit here.
    int refines, shift;  // Its values are shifted left by `shift`. A scan that refines adds one bit to them.
    int number;  // So many scans of this component's AC came before.
    int begin, end;  // These are bits of `stream`.
};

struct Scans {
    Scan all[MAX_SCANS];
    int count;
};

// A file's blocks lie row by row, one component after the other.
struct alignas(16) BandedBlock {
    Mask nonzero;
    int dc;
    int starts[MAX_BANDS];  // Each is twice a bit of `stream`, plus 1 if an earlier block's run has ended this one.
};

static_assert(sizeof(Scans) <= SCANS_BYTES && sizeof(BandedBlock) == BANDED_BLOCK_BYTES, "");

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

__device__ Scans& scans_of(const Image& image) { return *(Scans*)image.marks; }

// Keeps track of what the scans have sent so far.
struct Progress {
    static constexpr int UNSENT = 16;
    byte shifts[3][64];
    int bands[3], tables[3];  // `tables` says where the present scan has each component's.

    __device__ bool add(const Image& image, const Parts& parts, Scan& scan) {
        const byte *frame = image.file + parts.frame, *header = image.file + parts.scan;
        const int count = header[0], first = header[2 * count + 1], last = header[2 * count + 2];
        const int earlier = header[2 * count + 3] >> 4, shift = header[2 * count + 3] & 15;
        if (last > 63 || (first ? first > last || count > 1 : last) || shift > 13) return false;
        if (earlier && shift != earlier - 1) return false;
        scan.band = ((Mask)2 << last) - ((Mask)1 << first), scan.refines = earlier > 0, scan.shift = shift;
        scan.components = scan.number = 0;
        int found = 0;
        for (int component = 0; component < frame[5]; component++) {
            tables[component] = 0;
            if (found == count || header[1 + 2 * found] != frame[6 + 3 * component]) continue;
            const int names = header[2 + 2 * found++];
            if (names & 0xCC || (first && shifts[component][0] == UNSENT)) return false;
            for (int place = first; place <= last; place++) {
                if (shifts[component][place] != (earlier ? earlier : UNSENT)) return false;
                shifts[component][place] = shift;
            }
            scan.components |= 1 << component;
            if (first) scan.number = bands[component]++;
            if (first || !earlier) {
                tables[component] = first ? parts.huffman[1][names & 3] : parts.huffman[0][names >> 4];
                if (!tables[component]) return false;
            }
        }
        return found == count && scan.number < MAX_BANDS;
    }
};

// Copies the scan that begins at `begin` in the file, and adds its length to `bytes`. Returns where it ends there.
__device__ int unstuff_scan(const Image& image, int begin, int& bytes) {
    __shared__ int end;
    if (threadIdx.x == 0) end = image.size;
    __syncthreads();
    for (int chunk = begin - begin % PIECE_BYTES;; chunk += blockDim.x * PIECE_BYTES) {
        const int start = chunk + threadIdx.x * PIECE_BYTES;
        const Piece piece = read_piece(image, start, begin, image.size);
        if (const unsigned markers = piece.endings | piece.restarts) atomicMin(&end, start + __ffs(markers) - 1);
        __syncthreads();
        const int known_end = end;
        const unsigned kept = piece.kept & bits_below(known_end - start);
        unsigned total;
        int at = bytes + sum_before(__popc(kept), total);
#pragma unroll
        for (int place = 0; place < PIECE_BYTES; place++)
            if (kept >> place & 1) ((byte*)image.stream)[at++ ^ 3] = piece.at(place);
        bytes += total;
        if (known_end <= chunk + (int)blockDim.x * PIECE_BYTES) return known_end;
    }
}

// Each CUDA block reads one image.
extern "C" __global__ void read_scans(const Image* images, long long) {
    __shared__ Parts parts;
    __shared__ Progress progress;
    __shared__ Codes codes[3];
    const Image& image = images[blockIdx.x];
    if (!image.size) return;
    Layout& layout = *image.layout;
    Scans& scans = scans_of(image);
    const int me = threadIdx.x;
    if (me < 3 * 64) progress.shifts[me / 64][me % 64] = Progress::UNSENT;
    if (me < 3) progress.bands[me] = 0;
    if (me == 0) {
        layout.doubted = 0, parts = {};
        const bool has_frame = find_parts(image.file, image.size, 2, SOF2, parts) && read_frame(image, parts, layout);
        if (!has_frame || restart_interval(image, parts)) doubt(image);
    }
    if (is_doubted(image)) return;
    copy_quantisers(image, parts);
    for (int at = me; at < layout.blocks; at += blockDim.x) ((BandedBlock*)image.blocks)[at] = {};

    for (int count = 0, bytes = 0;;) {
        Scan& scan = scans.all[count++];
        if (me == 0 && !progress.add(image, parts, scan)) doubt(image);
        if (is_doubted(image)) return;
        if (me < layout.components) codes[me].read(image.file, progress.tables[me]);
        __syncthreads();
        // A larger value might not fit libjpeg's 16 bits, and would count as zero there.
        const int largest_size = scan.refines ? 1 : min(11, 14 - scan.shift);
        for (int component = 0; component < layout.components; component++) {
            if (!progress.tables[component]) continue;
            if (scan.band == 1) codes[component].fill(layout.tables[component], image.file, DC);
            else codes[component].fill(scan.table, image.file, AC_WITH_RUNS, largest_size);
        }
        const int before = bytes, end = unstuff_scan(image, parts.scan + 4 + 2 * image.file[parts.scan], bytes);
        if (me == 0) scan.begin = 8 * before, scan.end = 8 * bytes, scans.count = count;
        if (end + 1 < image.size && image.file[end + 1] == EOI) break;
        if (me == 0 && (count == MAX_SCANS || !find_parts(image.file, image.size, end, SOF2, parts))) doubt(image);
        if (is_doubted(image)) return;
    }
    if (me < 64 * layout.components && progress.shifts[me / 64][me % 64]) doubt(image);
}
