/* Copies spans of regions into one array, checking each first, and widens integers. */
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "native.h"

#define CACHE_LINE 64
#define NEAR 2 /* so many items ahead, a span is prefetched */
#define FAR 16 /* and so many ahead its first line, which has the processor find its page */
#define PREFETCHED_BYTES 2048
#define LARGE_READ (4 << 20)
#define LARGE_SPAN 1024

/* Not a pointer, since the span has not been checked yet. Prefetching any address is harmless. */
static inline uintptr_t address_of(const struct reading *reading, const struct gather_job *job, size_t item) {
    return (uintptr_t)reading->regions[reading->which[item]].data + (uintptr_t)job->starts[item];
}

static inline void prefetch(uintptr_t address, int64_t length) {
    for (int64_t at = 0; at < length && at < PREFETCHED_BYTES; at += CACHE_LINE)
        __builtin_prefetch((const void *)(address + (uintptr_t)at));
}

#ifdef __SSE2__
/* A plain store first loads the line that it overwrites. These bypass the cache, which a large read overflows anyway.
 * The span at `later` is prefetched at the same pace, so that loads and stores overlap. */
static inline void stream(uint8_t *to, const uint8_t *from, size_t length, uintptr_t later) {
    size_t at = -(uintptr_t)to % CACHE_LINE;
    memcpy(to, from, at);
    for (; at + CACHE_LINE <= length; at += CACHE_LINE) {
        __builtin_prefetch((const void *)(later + at));
        for (size_t part = at; part < at + CACHE_LINE; part += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + part), _mm_loadu_si128((const __m128i *)(from + part)));
    }
    memcpy(to + at, from + at, length - at);
}

static inline void finish_streaming(void) { _mm_sfence(); }
#else
static inline void stream(uint8_t *to, const uint8_t *from, size_t length, uintptr_t later) {
    prefetch(later, (int64_t)length);
    memcpy(to, from, length);
}

static inline void finish_streaming(void) {}
#endif

enum fault gather(struct reading *reading, const void *raw_job) {
    const struct gather_job job = *(const struct gather_job *)raw_job;
    const struct region *regions = reading->regions;
    const int64_t *which = reading->which;
    struct disk_watch watch = watch_disk(reading);
    int64_t target = 0;
    for (size_t i = 0, count = reading->count; i < count; i++) {
        reading->at = i;
        if (i == watch.next_look && has_faulted(&watch))
            for (size_t j = i; j < count; j++) start_loading(&regions[which[j]], job.starts[j], job.lengths[j]);

        const struct region *region = &regions[which[i]];
        int64_t start = job.starts[i], length = job.lengths[i];
        if (job.targets) target = job.targets[i];
        if (!fits(start, length, region->size) || !fits(target, length, job.out_size)) return FAULT_OUTSIDE;

        if (i + FAR < count) prefetch(address_of(reading, &job, i + FAR), 1);
        size_t near = i + NEAR < count ? i + NEAR : i;
        uint8_t *to = job.outs ? job.outs[i] : job.out + target;
        if (job.out_size >= LARGE_READ && length >= LARGE_SPAN)
            stream(to, region->data + start, (size_t)length, address_of(reading, &job, near));
        else if (length) {
            prefetch(address_of(reading, &job, near), job.lengths[near]);
            memcpy(to, region->data + start, (size_t)length);
        }
        target += length;
    }
    finish_streaming();
    return FAULT_NONE;
}

static inline int64_t unsigned_at(const void *values, size_t width, size_t i) {
    return width == 2 ? ((const uint16_t *)values)[i] : ((const uint32_t *)values)[i];
}

void widen(const void *values, size_t width, size_t count, int64_t *out) {
    size_t i = 0;
#ifdef __SSE2__
    if (count * sizeof *out >= LARGE_READ) {
        const __m128i zero = _mm_setzero_si128();
        for (; (uintptr_t)(out + i) % CACHE_LINE; i++) out[i] = unsigned_at(values, width, i);
        for (; i + 4 <= count; i += 4) {
            const __m128i *from = (const __m128i *)((const uint8_t *)values + i * width);
            __m128i four = width == 2 ? _mm_unpacklo_epi16(_mm_loadl_epi64(from), zero) : _mm_loadu_si128(from);
            _mm_stream_si128((__m128i *)(out + i), _mm_unpacklo_epi32(four, zero));
            _mm_stream_si128((__m128i *)(out + i + 2), _mm_unpackhi_epi32(four, zero));
        }
        finish_streaming();
    }
#endif
    for (; i < count; i++) out[i] = unsigned_at(values, width, i);
}
