/* Mapped files, and reads from them that survive a file shrinking underneath. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "native.h"

#define TAIL 4096

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static int64_t nanoseconds(struct timespec time) { return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec); }

/* Reads a whole file, and then gives its mtime, ctime and inode. They are 0 unless it has `size` bytes. */
void read_file(const char *path, uint8_t *out, int64_t size, int64_t version[3]) {
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* opening a named pipe would otherwise hang */
    int64_t done = 0;
    struct stat status;
    for (ssize_t got; fd >= 0 && done < size && (got = pread(fd, out + done, (size_t)(size - done), done)) > 0;)
        done += got;
    int is_whole = fd >= 0 && done == size && !fstat(fd, &status) && status.st_size == size;
    version[0] = is_whole ? nanoseconds(status.st_mtim) : 0;
    version[1] = is_whole ? nanoseconds(status.st_ctim) : 0;
    version[2] = is_whole ? (int64_t)status.st_ino : 0;
    if (!is_whole) memset(out, 0, (size_t)size);
    if (fd >= 0) close(fd);
}

/* A file cut within its last page raises no signal: the lost bytes read as zeros. So we note the
 * last non-zero byte of the tail. While that byte stands, every byte read was the right one. */
int map_file(int fd, int64_t size, struct region *region) {
    *region = (struct region){.data = NULL, .size = size, .witness_at = -1};
    if (size == 0) return 0;
    uint8_t tail[TAIL] = {0};
    int64_t length = size < TAIL ? size : TAIL, last = length - 1;
    ssize_t got = pread(fd, tail, (size_t)length, size - length);
    if (got < 0) return -1;
    while (last >= 0 && !tail[last]) last--;
    if (last < 0 || got < length) last = length - 1;
    region->witness_at = size - length + last;
    region->witness = got < length ? 1 : tail[last]; /* already cut short: no read will find a 1 there */
    /* Nothing is written, so a private map shares the page cache too. FUSE with direct_io refuses a shared one. */
    void *data = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, fd, 0);
    region->data = data;
    return data == MAP_FAILED ? -1 : 0;
}

static inline int is_mapped(const struct region *region) { return region->witness_at >= 0; }

void unmap_file(struct region *region) {
    if (region->size) munmap((void *)region->data, (size_t)region->size);
}

static _Thread_local sigjmp_buf *volatile landing;
static struct sigaction displaced;

static void on_sigbus(int signal_number, siginfo_t *info, void *context) {
    (void)info, (void)context;
    if (landing) siglongjmp(*landing, 1);
    /* Not ours. The displaced handler gets one turn, as it may well hand the signal back to us. */
    struct sigaction next = displaced;
    displaced = (struct sigaction){.sa_handler = SIG_DFL};
    sigaction(signal_number, &next, NULL);
    raise(signal_number);
}

/* Called before every read, with the GIL: faulthandler and torch's workers replace the handler. */
void install_sigbus_handler(void) {
    struct sigaction current, ours = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGBUS, NULL, &current);
    if (current.sa_sigaction != on_sigbus) sigaction(SIGBUS, &ours, &displaced);
}

static size_t first_item_in(const struct reading *reading, size_t region) {
    for (size_t i = 0; i < reading->count; i++)
        if ((size_t)reading->which[i] == region) return i;
    return reading->count;
}

struct outcome read_guarded(struct reading *reading, enum fault (*kernel)(struct reading *, const void *),
                            const void *job) {
    sigjmp_buf here;
    volatile size_t checking = SIZE_MAX;
    struct outcome outcome = {FAULT_SHRANK, 0};
    if (sigsetjmp(here, 0) == 0) {
        landing = &here;
        enum fault fault = kernel(reading, job);
        for (checking = 0; checking < reading->region_count; checking++) {
            const struct region *region = &reading->regions[checking];
            if (is_mapped(region) && region->data[region->witness_at] != region->witness) break;
        }
        if (checking == reading->region_count) {
            landing = NULL;
            return (struct outcome){fault, reading->at};
        }
    }
    landing = NULL;
    outcome.at = checking == SIZE_MAX ? reading->at : first_item_in(reading, checking);
    if (outcome.at == reading->count) outcome.at = 0;
    return outcome;
}

static long major_faults(void) {
    struct rusage usage;
#ifdef RUSAGE_THREAD
    getrusage(RUSAGE_THREAD, &usage);
#else
    getrusage(RUSAGE_SELF, &usage);
#endif
    return usage.ru_majflt;
}

void start_loading(const struct region *region, int64_t start, int64_t length) {
    if (!is_mapped(region) || !fits(start, length, region->size)) return;
    int64_t slack = start % sysconf(_SC_PAGESIZE);
    madvise((void *)(region->data + start - slack), (size_t)(length + slack), MADV_WILLNEED);
}

struct disk_watch watch_disk(const struct reading *reading) {
    for (size_t i = 0; i < reading->region_count && reading->count > 1; i++)
        if (is_mapped(&reading->regions[i])) return (struct disk_watch){.next_look = 1, .faults = major_faults()};
    return (struct disk_watch){.next_look = SIZE_MAX};
}

int has_faulted(struct disk_watch *watch) {
    if (major_faults() > watch->faults) return 1;
    watch->next_look *= 4;
    return 0;
}
