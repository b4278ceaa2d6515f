// Makes RGB from a video frame's planes, as images/planes.py does. Each CUDA block converts one row.

// The planes of Y, Cb and Cr follow this header, which frame_uploads.py fills in.
struct Frame {
    int width, height, pitches[3], sizes[3];
    double to_rgb[3][4];
};

// A pixel takes three parts of the nearest sample and one of the next in each direction, with OpenCV's rounding.
__device__ int chroma_at(const unsigned char* plane, int pitch, int width, int height, int x, int y) {
    const int beside = min(max(x / 2 + x % 2 * 2 - 1, 0), width - 1);
    const unsigned char* near = plane + y / 2 * pitch;
    const unsigned char* far = plane + min(max(y / 2 + y % 2 * 2 - 1, 0), height - 1) * pitch;
    return ((3 * (3 * near[x / 2] + near[beside]) >> 2) + (3 * far[x / 2] + far[beside] >> 2) + 2) >> 2;
}

extern "C" __global__ void planes(const Frame* frame, unsigned char* rgb) {
    const int width = frame->width, height = frame->height, y = blockIdx.x;
    const int half_width = (width + 1) / 2, half_height = (height + 1) / 2;
    const unsigned char* luma = (const unsigned char*)(frame + 1);
    const unsigned char *blue = luma + frame->sizes[0], *red = blue + frame->sizes[1];
    float m[3][4];
    for (int at = 0; at < 12; at++) m[at / 4][at % 4] = frame->to_rgb[at / 4][at % 4];
    for (int x = threadIdx.x; x < width; x += blockDim.x) {
        const int level = luma[y * frame->pitches[0] + x];
        const int cb = chroma_at(blue, frame->pitches[1], half_width, half_height, x, y);
        const int cr = chroma_at(red, frame->pitches[2], half_width, half_height, x, y);
        for (int c = 0; c < 3; c++) {
            const int value = m[c][0] * level + m[c][1] * cb + m[c][2] * cr + m[c][3] + 0.5f;
            rgb[3 * (y * width + x) + c] = min(max(value, 0), 255);
        }
    }
}
