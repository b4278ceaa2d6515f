// Every step but the convolutions. A thread takes eight channels of one position, and works in fp32.
// kernels.py puts `to_float` and `to_half` in front of this, and a kernel for each formula behind it.

struct alignas(16) Lanes {
    unsigned short bits[8];
};

struct alignas(16) Floats {
    float values[8];
};

#define KERNEL extern "C" __global__ void
#define EACH_ITEM for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < 8; lane++)

__device__ inline float add(float a, float b) { return a + b; }
__device__ inline float subtract(float a, float b) { return a - b; }
__device__ inline float multiply(float a, float b) { return a * b; }
__device__ inline float divide(float a, float b) { return a / b; }
__device__ inline float maximum(float a, float b) { return fmaxf(a, b); }
__device__ inline float clip(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
__device__ inline float leaky(float x, float slope) { return x < 0 ? x * slope : x; }
__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ inline float hard_sigmoid(float x, float slope, float middle) { return clip(x * slope + middle, 0, 1); }
__device__ inline float hard_swish(float x) { return x * hard_sigmoid(x, 1.f / 6, .5f); }

struct Place {
    int image, y, x, group;
};

__device__ inline Place place_of(unsigned at, unsigned height, unsigned width, unsigned groups) {
    const unsigned position = at / groups, row = position / width;
    return {int(row / height), int(row % height), int(position % width), int(at % groups)};
}

// `in` has three channels and no padding. Here a thread writes four.
KERNEL read_image(unsigned count, unsigned long long* out, const unsigned short* in, int height, int width, int groups,
                  int in_height, int in_width, int top, int left) {
    EACH_ITEM {
        const Place to = place_of(at, height, width, groups);
        const int y = to.y - top, x = to.x - left;
        unsigned long long result = 0;
        if (to.group == 0 && y >= 0 && y < in_height && x >= 0 && x < in_width) {
            const unsigned short* pixel = in + (((size_t)to.image * in_height + y) * in_width + x) * 3;
            for (int channel = 2; channel >= 0; channel--) result = result << 16 | pixel[channel];
        }
        out[at] = result;
    }
}

__device__ inline int overlap(int start, int length, int low, int high) {
    return min(start + length, high) - max(start, low);
}

KERNEL pool(unsigned count, Lanes* out, const Lanes* in, int height, int width, int groups, int in_height,
            int in_width, int rows, int columns, int stride_y, int stride_x, int top, int left, int average,
            int counted_top, int counted_left, int counted_bottom, int counted_right) {
    EACH_ITEM {
        const Place to = place_of(at, height, width, groups);
        const int first_y = to.y * stride_y - top, first_x = to.x * stride_x - left;
        const int end_y = min(first_y + rows, in_height), end_x = min(first_x + columns, in_width);
        float totals[8];
        EACH_LANE totals[lane] = average ? 0 : -65504.f;
        for (int y = max(first_y, 0); y < end_y; y++)
            for (int x = max(first_x, 0); x < end_x; x++) {
                const Lanes seen = in[(((size_t)to.image * in_height + y) * in_width + x) * groups + to.group];
                EACH_LANE {
                    const float value = to_float(seen.bits[lane]);
                    totals[lane] = average ? totals[lane] + value : fmaxf(totals[lane], value);
                }
            }
        const int area = overlap(first_y, rows, -counted_top, in_height + counted_bottom) *
                         overlap(first_x, columns, -counted_left, in_width + counted_right);
        const float share = average ? 1.f / area : 1.f;
        Lanes result;
        EACH_LANE result.bits[lane] = to_half(totals[lane] * share);
        out[at] = result;
    }
}

KERNEL copy_channels(unsigned count, Lanes* out, const Lanes* in, unsigned groups, unsigned out_groups,
                     unsigned out_start, unsigned in_groups, unsigned in_start) {
    EACH_ITEM {
        const size_t position = at / groups, group = at % groups;
        out[position * out_groups + out_start + group] = in[position * in_groups + in_start + group];
    }
}

// Here a thread takes one value.
KERNEL write_result(unsigned count, float* out, const unsigned short* in, unsigned positions, unsigned channels,
                    unsigned stored_channels) {
    EACH_ITEM {
        const size_t position = at % positions, channel = at / positions % channels, image = at / positions / channels;
        out[at] = to_float(in[(image * positions + position) * stored_channels + channel]);
    }
}
