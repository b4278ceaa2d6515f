// Compiled at run time by device.py, which defines the names in capitals.

// How to make one picture. The steps turn the stored pixels upright; `fitting.py` fills it in.
struct Task {
    long long source, step_x, step_y, source_width, source_height, width, height, left, top;
};

// Pillow's arithmetic, so that the GPU gives the same bytes: weights in fixed point, and each pass rounded to 8 bits.
constexpr int WEIGHT_BITS = 22;
constexpr int HALF = 1 << (WEIGHT_BITS - 1);

__device__ double sinc(double x) {
    x *= 3.14159265358979323846;
    return x == 0.0 ? 1.0 : sin(x) / x;
}

// Bilinear, bicubic and Lanczos are told apart by their reach.
__device__ double filter(double x) {
    x = fabs(x);
    if (x >= REACH) return 0.0;
    if (REACH == 1) return 1.0 - x;
    if (REACH == 3) return sinc(x) * sinc(x / 3);
    return x < 1.0 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

struct Span {
    int first, count;
};

// The source pixels behind resized pixel `at`, and their weights. Padding has none.
__device__ Span weigh(int at, int source_size, int size, int* weights) {
    if (at < 0 || at >= size) return {0, 0};
    const double scale = (double)source_size / size;
    const double spread = fmax(scale, 1.0), centre = (at + 0.5) * scale, shrink = 1.0 / spread;
    const int first = max((int)(centre - REACH * spread + 0.5), 0);
    const int count = min(min((int)(centre + REACH * spread + 0.5), source_size) - first, MAX_TAPS);
    double total = 0.0;
    for (int i = 0; i < count; i++) total += filter((i + first - centre + 0.5) * shrink);
    for (int i = 0; i < count; i++) {
        const double weight = filter((i + first - centre + 0.5) * shrink) / total * (1 << WEIGHT_BITS);
        weights[i] = (int)(weight < 0 ? weight - 0.5 : weight + 0.5);
    }
    return {first, count};
}

__device__ int to_byte(int sum) { return min(max(sum >> WEIGHT_BITS, 0), 255); }

// A block makes STRIP rows of one picture; a thread makes a column, filtering each source row once.
extern "C" __global__ void fit(const Task* tasks, unsigned char* pictures) {
    __shared__ Task task;
    __shared__ int row_weights[STRIP][MAX_TAPS];
    __shared__ Span rows[STRIP];
    const int strip_top = blockIdx.x * STRIP;
    if (threadIdx.x == 0) task = tasks[blockIdx.y];
    __syncthreads();
    if (threadIdx.x < STRIP) {
        const int y = strip_top + threadIdx.x;
        rows[threadIdx.x] = weigh(y < HEIGHT ? y + task.top : -1, task.source_height, task.height, row_weights[threadIdx.x]);
    }
    __syncthreads();

    int first_row = task.source_height, end_row = 0;
    for (int r = 0; r < STRIP; r++) {
        if (rows[r].count == 0) continue;
        first_row = min(first_row, rows[r].first);
        end_row = max(end_row, rows[r].first + rows[r].count);
    }
    const int pad[3] = {PAD_RED, PAD_GREEN, PAD_BLUE};
    const long long step_x = task.step_x, step_y = task.step_y;
    for (int x = threadIdx.x; x < WIDTH; x += blockDim.x) {
        int weights[MAX_TAPS];
        const Span columns = weigh(x + task.left, task.source_width, task.width, weights);
        int sums[STRIP][3] = {};
        for (int row = first_row; row < end_row; row++) {
            const unsigned char* pixel = (const unsigned char*)task.source + row * step_y + columns.first * step_x;
            int across[3] = {HALF, HALF, HALF};
            for (int i = 0; i < columns.count; i++, pixel += step_x)
                for (int c = 0; c < 3; c++) across[c] += pixel[c] * weights[i];
#pragma unroll
            for (int r = 0; r < STRIP; r++) {
                const unsigned tap = row - rows[r].first;
                if (tap < (unsigned)rows[r].count)
                    for (int c = 0; c < 3; c++) sums[r][c] += to_byte(across[c]) * row_weights[r][tap];
            }
        }
#pragma unroll
        for (int r = 0; r < STRIP; r++) {
            if (strip_top + r >= HEIGHT) break;
            unsigned char* out = pictures + (((size_t)blockIdx.y * HEIGHT + strip_top + r) * WIDTH + x) * 3;
            for (int c = 0; c < 3; c++) out[c] = columns.count && rows[r].count ? to_byte(sums[r][c] + HALF) : pad[c];
        }
    }
}

// Gathers pictures, wherever they lie, into the model's input. The CPU's own preprocessing made `table`, which
// holds the input value for each byte and channel, so the two cannot differ. ELEMENT only has the value's size.
extern "C" __global__ void normalise(const unsigned char* const* pictures, const ELEMENT* table, ELEMENT* tensor) {
    __shared__ const unsigned char* picture;
    if (threadIdx.x == 0) picture = pictures[blockIdx.y];
    __syncthreads();
    const int area = HEIGHT * WIDTH;
    ELEMENT* out = tensor + (size_t)blockIdx.y * area * 3;
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < area; at += gridDim.x * blockDim.x)
        for (int c = 0; c < 3; c++)
            out[CHANNELS_LAST ? at * 3 + c : c * area + at] = table[picture[at * 3 + (BGR ? 2 - c : c)] * 3 + c];
}
