/* The kernels of the compiled module. None touches Python, so they can run without the GIL.
 * twin.py specifies each of them. */
#ifndef FEEDLINE_NATIVE_H
#define FEEDLINE_NATIVE_H

#include <stddef.h>
#include <stdint.h>

/* The same numbers as in faults.py. */
enum fault { FAULT_NONE, FAULT_OUTSIDE, FAULT_SHRANK, FAULT_BACKWARDS, FAULT_SIZES };

struct outcome {
    enum fault fault;
    size_t at; /* the item being read when the fault was found */
};

/* Bytes to read from: a mapped file, or memory. */
struct region {
    const uint8_t *data;
    int64_t size;
    /* Mapped files only (else -1): a byte near the end and its value when the file was mapped. */
    int64_t witness_at;
    uint8_t witness;
};

/* Item i of a read lies in regions[which[i]]. */
struct reading {
    const struct region *regions;
    size_t region_count;
    const int64_t *which;
    size_t count;
    volatile size_t at; /* read after a jump out of the signal handler */
};

/* Whether a span lies within `size` bytes. It cannot overflow. */
static inline int fits(int64_t start, int64_t length, int64_t size) {
    return start >= 0 && length >= 0 && start <= size && length <= size - start;
}

/* order.c. A stride of 0 applies one size, or one key, to all values. */
int permute(int64_t *values, size_t count, const int64_t *sizes, size_t size_stride,
            const uint64_t *keys, size_t key_stride);
void locate(const int64_t *starts, size_t start_count, int64_t *positions, int64_t *stretches, size_t count);
int interleave(int64_t *positions, int64_t *sources, size_t count, const int64_t *starts, size_t source_count,
               uint64_t lanes, uint64_t key);

/* packing.c */
#define LONGEST_PACK (1 << 24)
struct segment {
    uint32_t document, start, size, document_length;
};
struct pack_job {
    const int64_t *lengths;
    size_t count, most_segments;
    long long length, longest;
    int truncates, concatenates;
    unsigned long long document_key, pack_key;
    struct segment *segments;
    uint32_t *bounds; /* with room for one more than the segments */
};
enum { BAD_SIZE = -1, NO_MEMORY = -2 };
int64_t pack_group(const struct pack_job *job); /* the number of packs, or else one of those */
int number_tokens(const int64_t *sizes, const int64_t *numbers, size_t count, int64_t *positions, int64_t *segments,
                  size_t tokens);

/* regions.c */
int map_file(int fd, int64_t size, struct region *region);
void unmap_file(struct region *region);
void read_file(const char *path, uint8_t *out, int64_t size, int64_t version[3]);
void install_sigbus_handler(void);
struct outcome read_guarded(struct reading *reading, enum fault (*kernel)(struct reading *, const void *),
                            const void *job);

/* Page faults would read a cold disk one item at a time, each with hundreds of kilobytes around it. So a kernel looks
 * for them when it reaches item `next_look`. If there has been one, it starts loading all the later items at once. */
struct disk_watch {
    size_t next_look;
    long faults;
};
struct disk_watch watch_disk(const struct reading *reading);
int has_faulted(struct disk_watch *watch);
void start_loading(const struct region *region, int64_t start, int64_t length);

/* gather.c */
struct gather_job {
    const int64_t *starts, *lengths, *targets; /* without targets, spans are laid end to end */
    uint8_t *out;
    int64_t out_size;
    uint8_t *const *outs; /* if given, each span goes to memory of its own, and `out` is not used */
};
enum fault gather(struct reading *reading, const void *job);
void widen(const void *values, size_t width, size_t count, int64_t *out); /* from unsigned ones of 2 or 4 bytes */

/* mds.c */
struct mds_job {
    const int64_t *rows;
    const int64_t *sizes, *slots, *arrays; /* one for each stored column */
    size_t column_count;
    int64_t *starts, *lengths; /* [slot][item] */
    uint8_t *dtypes;           /* [slot][item] */
    int64_t *row_starts, *row_lengths;
};
enum fault find_mds_fields(struct reading *reading, const void *job);

#endif
