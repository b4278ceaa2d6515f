// Finds each image's best classes and their scores, as heads/top_k.py would. ranking.py defines the names in capitals.

enum Activation { none, softmax, sigmoid };

// The index of the first class is -1 if the image's outputs are not all finite.
struct Ranked {
    long long indices[RANKS];
    double scores[RANKS];
};

// The best classes can only be held by the RANKS threads whose own best are highest, which leaves few to sort.
constexpr int CANDIDATES = RANKS * ((CLASSES + THREADS - 1) / THREADS);

template <int SIZE>
struct Classes {
    double scores[SIZE];
    int indices[SIZE];

    // A tie goes to the lower index.
    __device__ bool beats(int at, double score, int index) const {
        return scores[at] > score || (scores[at] == score && indices[at] < index);
    }

    __device__ int place_of(int at, int count) const {
        int place = 0;
        for (int other = 0; other < count; other++) place += beats(other, scores[at], indices[at]);
        return place;
    }
};

__device__ double over_all_threads(double value, bool adds) {
    __shared__ double values[THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    for (int half = THREADS / 2; __syncthreads(), half; half /= 2)
        if (threadIdx.x < half) {
            const double other = values[threadIdx.x + half];
            values[threadIdx.x] = value = adds ? value + other : fmax(value, other);
        }
    return values[0];
}

extern "C" __global__ void __launch_bounds__(THREADS) rank(const float* rows, Ranked* all) {
    __shared__ Classes<THREADS> bests;
    __shared__ Classes<CANDIDATES> candidates;
    __shared__ int count, last;
    const float* row = rows + (size_t)blockIdx.x * CLASSES;
    Ranked& ranked = all[blockIdx.x];
    const int me = threadIdx.x;
    double top = -1e300, sum = 0;
    bool is_finite = true;
    for (int at = me; at < CLASSES; at += THREADS) {
        top = fmax(top, (double)row[at]);
        is_finite &= row[at] - row[at] == 0;
    }
    if (__syncthreads_or(!is_finite)) {
        if (me == 0) ranked.indices[0] = -1;
        return;
    }
    if (ACTIVATION == softmax) {
        top = over_all_threads(top, false);
        for (int at = me; at < CLASSES; at += THREADS) sum += exp(row[at] - top);
        sum = over_all_threads(sum, true);
    }
    const auto score_of = [=](double value) {
        return ACTIVATION == softmax ? exp(value - top) / sum : ACTIVATION == sigmoid ? 1 / (1 + exp(-value)) : value;
    };

    bests.scores[me] = -1e300, bests.indices[me] = me;
    for (int at = me; at < CLASSES; at += THREADS)
        if (const double score = score_of(row[at]); score > bests.scores[me])
            bests.scores[me] = score, bests.indices[me] = at;
    __syncthreads();
    if (bests.place_of(me, THREADS) == RANKS - 1) last = me, count = 0;
    __syncthreads();
    for (int at = me; at < CLASSES; at += THREADS)
        if (const double score = score_of(row[at]); !bests.beats(last, score, at)) {
            const int number = atomicAdd(&count, 1);
            candidates.scores[number] = score, candidates.indices[number] = at;
        }
    __syncthreads();
    for (int at = me; at < count; at += THREADS)
        if (const int place = candidates.place_of(at, count); place < RANKS)
            ranked.indices[place] = candidates.indices[at], ranked.scores[place] = candidates.scores[at];
}
