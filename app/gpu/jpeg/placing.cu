// Gives each file of a batch its part of the scratch memory, which would cost the host more than all else that it does.

// What is wanted of a file is the same for all photos of one kind and size. window.py works it out.
struct Wanted {
    int shape[SHAPE_FIELDS];  // This is the end of an `Image`, from `width` on.
    int tiles, patches;
    long long marks_bytes, blocks_bytes, planes_bytes, pixels_bytes;
    long long task[TASK_FIELDS];  // Its source counts from the image's `pixels`.
};

// The host writes a batch's order into its own memory, in batch.py.
struct Order {
    const byte* files;
    byte* scratch;
    byte doubted[MAX_IMAGES];
    int sizes[MAX_IMAGES];  // A place with no file has the size 0.
    Wanted windows[MAX_IMAGES];
};

static_assert(sizeof(Order) == ORDER_BYTES, "");

extern "C" __global__ void place_images(Order* order, Image* images, long long* tasks) {
    const int me = threadIdx.x, size = order->sizes[me], segments = divide_up(size, STREAM_BYTES);
    const Wanted window = size ? order->windows[me] : Wanted{};
    const unsigned stream = LAYOUT_BYTES + segments * SEGMENT_BYTES;
    const unsigned marks = stream + segments * STREAM_BYTES + SLACK_BYTES, blocks = marks + window.marks_bytes;
    const unsigned planes = blocks + window.blocks_bytes, pixels = planes + window.planes_bytes;
    unsigned total;
    const unsigned file = sum_before(divide_up(size, FILE_ALIGNMENT) * FILE_ALIGNMENT, total);
    const unsigned scratch = sum_before(size ? pixels + window.pixels_bytes : 0, total);
    const int first_segment = sum_before(segments, total), first_tile = sum_before(window.tiles, total);
    const int first_patch = sum_before(window.patches, total);
    Image& image = images[me];
    if (!size) {
        // The CUDA blocks beyond the batch's work then go to its last file, and find nothing to do there.
        image.size = 0, image.first_segment = image.first_tile = image.first_patch = 0x7FFFFFFF;
        return;
    }
    byte* start = order->scratch + scratch;
    image.file = order->files + file, image.doubted = order->doubted + me;
    image.layout = (Layout*)start, image.segments = (Segment*)(start + LAYOUT_BYTES);
    image.stream = (unsigned*)(start + stream), image.marks = (int*)(start + marks);
    image.blocks = (Block*)(start + blocks), image.planes = start + planes, image.pixels = (unsigned*)(start + pixels);
    image.size = size, image.first_segment = first_segment, image.first_tile = first_tile;
    image.first_patch = first_patch;
    memcpy(&image.width, window.shape, sizeof window.shape);
    for (int field = 0; field < TASK_FIELDS; field++) tasks[me * TASK_FIELDS + field] = window.task[field];
    tasks[me * TASK_FIELDS] += (long long)image.pixels;
}
