/* Finds the fields of MDS rows, checking every offset and size on the way. */
#include "native.h"

#define LOOKAHEAD 16
#define DTYPE_IN_ROW 1

static inline int64_t u32_at(const uint8_t *bytes) {
    return (uint32_t)bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

static void start_loading_offsets(const struct region *shard, int64_t row) {
    start_loading(shard, 0, 4);
    if (row >= 0 && row <= UINT32_MAX) start_loading(shard, 4 + 4 * row, 8);
}

static enum fault find_rows(struct reading *reading, const struct mds_job *job) {
    struct disk_watch watch = watch_disk(reading);
    for (size_t i = 0, count = reading->count; i < count; i++) {
        reading->at = i;
        if (i == watch.next_look && has_faulted(&watch))
            for (size_t j = i; j < count; j++)
                start_loading_offsets(&reading->regions[reading->which[j]], job->rows[j]);
        const struct region *shard = &reading->regions[reading->which[i]];
        if (shard->size < 4) return FAULT_OUTSIDE;
        int64_t rows = u32_at(shard->data), row = job->rows[i], table_end = 8 + 4 * rows;
        if (row < 0 || row >= rows || table_end > shard->size) return FAULT_OUTSIDE;
        int64_t start = u32_at(shard->data + 4 + 4 * row), stop = u32_at(shard->data + 8 + 4 * row);
        if (start > shard->size || stop > shard->size) return FAULT_OUTSIDE;
        if (start < table_end || stop < start) return FAULT_BACKWARDS;
        job->row_starts[i] = start, job->row_lengths[i] = stop - start;
    }
    return FAULT_NONE;
}

/* If a field is a well-formed one-dimensional array, returns the length of its header, else 0. */
static inline int64_t vector_header(const uint8_t *field, int64_t length, int64_t array, uint8_t *dtype) {
    int64_t at = array == DTYPE_IN_ROW;
    if (length <= at) return 0;
    *dtype = at ? field[0] : (uint8_t)array;
    int64_t item_size = *dtype >> 3, shape = field[at++], width = 1 << (shape & 3);
    if (shape >> 2 != 1 || width == 8 || length < at + width || !item_size) return 0;
    int64_t items = width == 4 ? u32_at(field + at) : width == 2 ? field[at] | field[at + 1] << 8 : field[at];
    return items * item_size == length - at - width ? at + width : 0;
}

static inline enum fault split_row(const struct region *shard, const struct mds_job *job, size_t i,
                                   size_t count, int64_t head_size) {
    int64_t start = job->row_starts[i], stop = start + job->row_lengths[i];
    const uint8_t *head = shard->data + start;
    start += head_size;
    if (start > stop) return FAULT_SIZES;
    for (size_t column = 0; column < job->column_count; column++) {
        int64_t length = job->sizes[column];
        if (length < 0) length = u32_at(head), head += 4;
        if (length > stop - start) return FAULT_SIZES;
        if (job->slots[column] >= 0) {
            uint8_t dtype = 0;
            int64_t array = job->arrays[column];
            int64_t header = array ? vector_header(shard->data + start, length, array, &dtype) : 0;
            size_t cell = (size_t)job->slots[column] * count + i;
            job->starts[cell] = start + header, job->lengths[cell] = length - header;
            job->dtypes[cell] = header ? dtype : 0;
        }
        start += length;
    }
    return start == stop ? FAULT_NONE : FAULT_SIZES;
}

enum fault find_mds_fields(struct reading *reading, const void *raw_job) {
    const struct mds_job job = *(const struct mds_job *)raw_job;
    const struct region *regions = reading->regions;
    const int64_t *which = reading->which;
    size_t count = reading->count;
    int64_t head_size = 0;
    for (size_t column = 0; column < job.column_count; column++) head_size += job.sizes[column] < 0 ? 4 : 0;

    enum fault fault = find_rows(reading, &job);
    struct disk_watch watch = watch_disk(reading);
    for (size_t i = 0; i < count && !fault; i++) {
        reading->at = i;
        if (i == watch.next_look && has_faulted(&watch))
            for (size_t j = i; j < count; j++) start_loading(&regions[which[j]], job.row_starts[j], job.row_lengths[j]);
        if (i + LOOKAHEAD < count)
            __builtin_prefetch(regions[which[i + LOOKAHEAD]].data + job.row_starts[i + LOOKAHEAD]);
        fault = split_row(&regions[which[i]], &job, i, count, head_size);
    }
    return fault;
}
