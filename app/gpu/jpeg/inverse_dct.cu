// Takes the inverse DCT of a block, into the planes of Y, Cb and Cr.
//
// The arithmetic is that of libjpeg's accurate integer method and its reduced forms. Each of their two passes is a
// product with an integer matrix, rounded once, so that matrix is all that is needed to get the same bytes.

// No block of real pixels has a norm much over 1,024. Beyond this one, libjpeg-turbo's 16-bit sums may overflow.
constexpr float MAX_NORM = 2000;

// A plane is the decoded part of one component.
struct Plane {
    byte* samples;
    int size;  // A block's side has this many samples.
    int across, down;  // A unit has this many blocks.
    int left, top, columns, rows;  // These count blocks.

    __device__ Plane(const Image& image, int component) {
        const Layout& layout = *image.layout;
        // At reduced scale, libjpeg enlarges 4:2:0 colour by a larger inverse DCT.
        const bool doubled = component && layout.across == 2 && layout.down == 2 && image.scale < 8;
        size = image.scale << doubled;
        across = component ? 1 : layout.across, down = component ? 1 : layout.down;
        const int cell_across = component ? 3 - layout.across : 2, cell_down = component ? 3 - layout.down : 2;
        left = image.cell_left * cell_across, columns = image.cell_columns * cell_across;
        top = image.cell_top * cell_down, rows = image.cell_rows * cell_down;
        const int luma_bytes = image.cell_columns * image.cell_rows * 4 * image.scale * image.scale;
        samples = image.planes + (component ? luma_bytes + (component - 1) * columns * rows * size * size : 0);
    }

    __device__ int pitch() const { return columns * size; }
};

// Returns the weight of frequency `k` in sample `n` of the first half, which the second half mirrors. 1 << 13 stands
// for one, and twice and four times that in the smaller sizes.
template <int SIZE>
__device__ constexpr int weight(int n, int k) {
    constexpr int of_8[4][8] = {
        {8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
        {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
        {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
        {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363},
    };
    constexpr int of_4[2][8] = {
        {16384, 20995, 15137, 7373, 0, -4926, -6270, -4176},
        {16384, 8697, -15137, -17799, 0, 11893, 6270, -1730},
    };
    constexpr int of_2[8] = {32768, 29692, 0, -10426, 0, 6967, 0, -5906};
    return SIZE == 8 ? of_8[n][k] : SIZE == 4 ? of_4[n][k] : of_2[k];
}

template <int SIZE>
__device__ __forceinline__ void inverse_dct(const int (&in)[8], int (&out)[SIZE], int shift, int offset) {
    shift += SIZE == 8 ? 0 : SIZE == 4 ? 1 : 2;
#pragma unroll
    for (int n = 0; n < SIZE / 2; n++) {
        int even = (2 * offset + 1) << (shift - 1), odd = 0;
#pragma unroll
        for (int k = 0; k < 8; k++) (k % 2 ? odd : even) += weight<SIZE>(n, k) * in[k];
        out[n] = (even + odd) >> shift, out[SIZE - 1 - n] = (even - odd) >> shift;
    }
}

// Returns a coefficient's place in the file's order.
__device__ constexpr int zigzag(int row, int column) {
    const bool late = row + column > 7;
    const int r = late ? 7 - row : row, c = late ? 7 - column : column;
    const int place = (r + c) * (r + c + 1) / 2 + ((r + c) % 2 ? r : c);
    return late ? 63 - place : place;
}

__device__ unsigned clamp_to_byte(int value) { return min(max(value, 0), 255); }

// Coefficients lie in pairs. Each thread has a column, and so a bank, of its own.
typedef short Coefficients[32][TILE_BLOCKS][2];

template <int SIZE>
__device__ void write_samples(const Coefficients& coefficients, byte* out, int pitch) {
    int columns[8][SIZE];
#pragma unroll
    for (int column = 0; column < 8; column++) {
        int in[8];
#pragma unroll
        for (int row = 0; row < 8; row++)
            in[row] = coefficients[zigzag(row, column) / 2][threadIdx.x][zigzag(row, column) % 2];
        inverse_dct(in, columns[column], 11, 0);
    }
#pragma unroll
    for (int row = 0; row < SIZE; row++, out += pitch) {
        int in[8], samples[SIZE];
#pragma unroll
        for (int column = 0; column < 8; column++) in[column] = columns[column][row];
        inverse_dct(in, samples, 18, 128);
        unsigned long long packed = 0;
#pragma unroll
        for (int column = 0; column < SIZE; column++)
            packed |= (unsigned long long)clamp_to_byte(samples[column]) << 8 * column;
        if (SIZE == 8) *(unsigned long long*)out = packed;
        else if (SIZE == 4) *(unsigned*)out = packed;
        else *(unsigned short*)out = packed;
    }
}

// Writes the thread's block to its place. At the smallest size, `mean` stands for all its coefficients.
__device__ void write_block(
    const Image& image, const Plane& plane, int row, int column, const Coefficients& coefficients, int mean, float energy
) {
    if (energy > MAX_NORM * MAX_NORM) return doubt(image);
    byte* out = plane.samples + (row * plane.pitch() + column) * plane.size;
    if (plane.size == 8) write_samples<8>(coefficients, out, plane.pitch());
    else if (plane.size == 4) write_samples<4>(coefficients, out, plane.pitch());
    else if (plane.size == 2) write_samples<2>(coefficients, out, plane.pitch());
    else *out = clamp_to_byte(((mean + 4) >> 3) + 128);
}
