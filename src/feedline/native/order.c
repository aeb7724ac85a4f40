/* The integer functions behind the order. Changing any result changes the order's version. */
#include "native.h"

#define GOLDEN 0x9E3779B97F4A7C15ull
#define ROUNDS 8
#define MIN_BITS 8
#define RANKED_UP_TO 32
#define TILE 128

static inline uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

static int64_t rank_by_hash(int64_t value, int64_t size, uint64_t key) {
    uint64_t own = mix(key + (uint64_t)value * GOLDEN);
    int64_t rank = 0;
    for (int64_t other = 0; other < size; other++) rank += mix(key + (uint64_t)other * GOLDEN) < own;
    return rank;
}

/* Values walk in tiles, a round at a time: one value's rounds depend on each other, while
 * those of different values overlap in the processor. */
struct tile {
    size_t count, index[TILE];
    uint64_t key[TILE], high[TILE], low[TILE], high_mask[TILE], low_mask[TILE], size[TILE];
    int low_bits[TILE];
};

static void encrypt(struct tile *t) {
    for (uint64_t round = 0; round < ROUNDS; round += 2) {
        uint64_t even = round * GOLDEN, odd = even + GOLDEN;
        for (size_t i = 0; i < t->count; i++)
            t->high[i] = (t->high[i] + mix(t->key[i] + even + t->low[i])) & t->high_mask[i];
        for (size_t i = 0; i < t->count; i++)
            t->low[i] = (t->low[i] + mix(t->key[i] + odd + t->high[i])) & t->low_mask[i];
    }
}

/* Stores every value, and keeps in the tile those that are still outside their range. */
static void settle(struct tile *t, int64_t *values) {
    size_t kept = 0;
    for (size_t i = 0; i < t->count; i++) {
        uint64_t value = t->high[i] << t->low_bits[i] | t->low[i], size = t->size[i];
        values[t->index[i]] = (int64_t)value;
        t->index[kept] = t->index[i], t->key[kept] = t->key[i], t->size[kept] = size;
        t->high[kept] = t->high[i], t->high_mask[kept] = t->high_mask[i];
        t->low[kept] = t->low[i], t->low_mask[kept] = t->low_mask[i], t->low_bits[kept] = t->low_bits[i];
        kept += value >= size;
    }
    t->count = kept;
}

int permute(int64_t *values, size_t count, const int64_t *sizes, size_t size_stride,
            const uint64_t *keys, size_t key_stride) {
    struct tile t = {.count = 0};
    for (size_t next = 0; next < count || t.count;) {
        for (; next < count && t.count < TILE; next++) {
            int64_t value = values[next], size = sizes[next * size_stride];
            if (value < 0 || value >= size) return -1; /* it might walk for ever */
            uint64_t key = mix(keys[next * key_stride] ^ mix((uint64_t)size));
            if (size <= RANKED_UP_TO) {
                values[next] = rank_by_hash(value, size, key);
                continue;
            }
            int bits = 64 - __builtin_clzll((uint64_t)size - 1);
            if (bits < MIN_BITS) bits = MIN_BITS;
            size_t i = t.count++;
            t.index[i] = next, t.key[i] = key, t.size[i] = (uint64_t)size, t.low_bits[i] = bits / 2;
            t.low_mask[i] = (1ull << bits / 2) - 1, t.high_mask[i] = (1ull << (bits - bits / 2)) - 1;
            t.low[i] = (uint64_t)value & t.low_mask[i], t.high[i] = (uint64_t)value >> bits / 2;
        }
        encrypt(&t);
        settle(&t, values);
    }
    return 0;
}

/* Binary searches with no branch to mispredict, a tile at a time so that their loads overlap. */
void locate(const int64_t *starts, size_t start_count, int64_t *positions, int64_t *stretches, size_t count) {
    for (size_t first = 0; first < count; first += TILE) {
        size_t stop = count - first < TILE ? count : first + TILE;
        for (size_t i = first; i < stop; i++) stretches[i] = 0;
        for (int64_t left = (int64_t)start_count, half; (half = left / 2); left -= half)
            for (size_t i = first; i < stop; i++) stretches[i] += half * (starts[stretches[i] + half] <= positions[i]);
        for (size_t i = first; i < stop; i++)
            positions[i] = (int64_t)((uint64_t)positions[i] - (uint64_t)starts[stretches[i]]);
    }
}

/* The items of `count` that fall in a lane, when item i is in lane i % lanes. */
static inline uint64_t in_lane(uint64_t count, uint64_t lanes, uint64_t lane) {
    return lanes == 1 ? count : (count + lanes - 1 - lane) / lanes;
}

int interleave(int64_t *positions, int64_t *sources, size_t count, const int64_t *starts, size_t source_count,
               uint64_t lanes, uint64_t key) {
    for (size_t source = 0; source < source_count; source++)
        if (starts[source] < 0 || starts[source + 1] < starts[source]) return -1;
    for (size_t i = 0; i < count; i++) {
        if (positions[i] < 0 || positions[i] >= starts[source_count] - starts[0]) return -1;
        uint64_t turn = (uint64_t)positions[i] / lanes, lane = (uint64_t)positions[i] % lanes;
        size_t low = 0, high = source_count;
        while (high - low > 1) {
            size_t middle = (low + high) / 2;
            uint64_t all_left = (uint64_t)(starts[middle] - starts[low]);
            uint64_t left = in_lane(all_left, lanes, lane);
            uint64_t total = in_lane((uint64_t)(starts[high] - starts[low]), lanes, lane);
            uint64_t fraction = mix(key + middle * GOLDEN) + lane * GOLDEN;
            __uint128_t reached = (__uint128_t)turn * left + (uint64_t)((__uint128_t)fraction * total >> 64);
            uint64_t before = reached >> 64 ? (uint64_t)(reached / total) : (uint64_t)reached / total;
            int goes_left = (uint64_t)reached - before * total + left >= total;
            uint64_t right_lane = lanes == 1 ? 0 : (lane + lanes - all_left % lanes) % lanes;
            turn = goes_left ? before : turn - before;
            lane = goes_left ? lane : right_lane;
            low = goes_left ? low : middle;
            high = goes_left ? middle : high;
        }
        sources[i] = (int64_t)low, positions[i] = (int64_t)(turn * lanes + lane);
    }
    return 0;
}
