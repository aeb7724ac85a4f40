/* The Python face of the kernels. __init__.py passes contiguous arrays of the right types;
 * their lengths, and every index into another array, are checked here. */
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "native.h"

#define MAPPED_FILE "feedline.mapped_file"
#define COUNT(array) (sizeof(array) / sizeof *(array))

static size_t words(const Py_buffer *buffer) { return (size_t)buffer->len / 8; }

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static PyObject *released(PyObject *result, Py_buffer *buffers, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (buffers[i].obj) PyBuffer_Release(&buffers[i]);
    return result;
}

static PyObject *py_permute(PyObject *self, PyObject *args) {
    enum { VALUES, SIZES, KEYS };
    Py_buffer b[3];
    if (!PyArg_ParseTuple(args, "w*y*y*", &b[VALUES], &b[SIZES], &b[KEYS])) return NULL;
    size_t count = words(&b[VALUES]), sizes = words(&b[SIZES]), keys = words(&b[KEYS]);
    if ((sizes != 1 && sizes != count) || (keys != 1 && keys != count))
        return released(refuse("give one size and key, or one for each value"), b, COUNT(b));
    int failed;
    Py_BEGIN_ALLOW_THREADS
    failed = permute(b[VALUES].buf, count, b[SIZES].buf, sizes != 1, b[KEYS].buf, keys != 1);
    Py_END_ALLOW_THREADS
    return released(failed ? refuse("a value lies outside its range") : Py_NewRef(Py_None), b, COUNT(b));
}

static PyObject *py_locate(PyObject *self, PyObject *args) {
    enum { STARTS, POSITIONS, STRETCHES };
    Py_buffer b[3];
    if (!PyArg_ParseTuple(args, "y*w*w*", &b[STARTS], &b[POSITIONS], &b[STRETCHES])) return NULL;
    size_t count = words(&b[POSITIONS]);
    if (words(&b[STRETCHES]) != count || !words(&b[STARTS]))
        return released(refuse("give a start at least, and room for each result"), b, COUNT(b));
    /* It keeps the GIL: a read's positions take microseconds, and getting it back can take milliseconds. */
    locate(b[STARTS].buf, words(&b[STARTS]), b[POSITIONS].buf, b[STRETCHES].buf, count);
    return released(Py_NewRef(Py_None), b, COUNT(b));
}

static PyObject *py_interleave(PyObject *self, PyObject *args) {
    enum { POSITIONS, SOURCES, STARTS };
    Py_buffer b[3];
    long long lanes;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "w*w*y*LK", &b[POSITIONS], &b[SOURCES], &b[STARTS], &lanes, &key)) return NULL;
    size_t count = words(&b[POSITIONS]), bounds = words(&b[STARTS]);
    if (words(&b[SOURCES]) != count || bounds < 2 || lanes < 1)
        return released(refuse("give a source and a lane at least, and room for each result"), b, COUNT(b));
    int failed;
    Py_BEGIN_ALLOW_THREADS
    failed = interleave(b[POSITIONS].buf, b[SOURCES].buf, count, b[STARTS].buf, bounds - 1, (uint64_t)lanes, key);
    Py_END_ALLOW_THREADS
    return released(failed ? refuse("a value lies outside its range") : Py_NewRef(Py_None), b, COUNT(b));
}

static PyObject *py_pack_group(PyObject *self, PyObject *args) {
    enum { LENGTHS, SEGMENTS, BOUNDS };
    Py_buffer b[3];
    struct pack_job job;
    if (!PyArg_ParseTuple(args, "y*(LLppKK)w*w*", &b[LENGTHS], &job.length, &job.longest, &job.truncates,
                          &job.concatenates, &job.document_key, &job.pack_key, &b[SEGMENTS], &b[BOUNDS]))
        return NULL;
    job.lengths = b[LENGTHS].buf, job.count = words(&b[LENGTHS]), job.bounds = b[BOUNDS].buf;
    job.segments = b[SEGMENTS].buf, job.most_segments = (size_t)b[SEGMENTS].len / sizeof *job.segments;
    int64_t packs = BAD_SIZE;
    Py_BEGIN_ALLOW_THREADS
    if ((size_t)b[BOUNDS].len / sizeof *job.bounds > job.most_segments) packs = pack_group(&job);
    Py_END_ALLOW_THREADS
    if (packs == NO_MEMORY) return released(PyErr_NoMemory(), b, COUNT(b));
    return released(packs < 0 ? refuse("a size lies outside its range") : PyLong_FromLongLong(packs), b, COUNT(b));
}

static PyObject *py_number_tokens(PyObject *self, PyObject *args) {
    enum { SIZES, NUMBERS, POSITIONS, SEGMENTS };
    Py_buffer b[4];
    if (!PyArg_ParseTuple(args, "y*y*w*w*", &b[SIZES], &b[NUMBERS], &b[POSITIONS], &b[SEGMENTS])) return NULL;
    size_t count = words(&b[SIZES]), tokens = words(&b[POSITIONS]);
    int failed = words(&b[NUMBERS]) != count || words(&b[SEGMENTS]) != tokens;
    Py_BEGIN_ALLOW_THREADS
    failed = failed || number_tokens(b[SIZES].buf, b[NUMBERS].buf, count, b[POSITIONS].buf, b[SEGMENTS].buf, tokens);
    Py_END_ALLOW_THREADS
    return released(failed ? refuse("the runs do not fill the rows") : Py_NewRef(Py_None), b, COUNT(b));
}

static PyObject *py_widen(PyObject *self, PyObject *args) {
    enum { VALUES, OUT };
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", &b[VALUES], &b[OUT])) return NULL;
    size_t count = words(&b[OUT]), size = (size_t)b[VALUES].len;
    if (size != 2 * count && size != 4 * count) return released(refuse("the arrays differ in length"), b, COUNT(b));
    Py_BEGIN_ALLOW_THREADS
    widen(b[VALUES].buf, size == 2 * count ? 2 : 4, count, b[OUT].buf);
    Py_END_ALLOW_THREADS
    return released(Py_NewRef(Py_None), b, COUNT(b));
}

static void close_mapped_file(PyObject *capsule) {
    struct region *region = PyCapsule_GetPointer(capsule, MAPPED_FILE);
    unmap_file(region);
    PyMem_Free(region);
}

static PyObject *py_map_file(PyObject *self, PyObject *args) {
    int fd, error;
    long long size;
    if (!PyArg_ParseTuple(args, "iL", &fd, &size)) return NULL;
    if (size < 0) return refuse("the size is negative");
    struct region *region = PyMem_Malloc(sizeof *region);
    if (!region) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    error = map_file(fd, size, region) ? errno : 0;
    Py_END_ALLOW_THREADS
    PyObject *capsule = error ? NULL : PyCapsule_New(region, MAPPED_FILE, close_mapped_file);
    if (capsule) return capsule;
    if (!error) unmap_file(region);
    PyMem_Free(region);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : NULL;
}

static int region_of(PyObject *object, struct region *region, Py_buffer *view) {
    if (PyCapsule_CheckExact(object)) {
        const struct region *mapped = PyCapsule_GetPointer(object, MAPPED_FILE);
        if (mapped) *region = *mapped;
        return mapped ? 0 : -1;
    }
    if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE) < 0) return -1;
    *region = (struct region){.data = view->buf, .size = view->len, .witness_at = -1};
    return 0;
}

/* Runs a kernel over a tuple of mapped files and buffers. Returns (fault, item). */
static PyObject *read_regions(PyObject *objects, const Py_buffer *which,
                              enum fault (*kernel)(struct reading *, const void *), const void *job) {
    size_t count = (size_t)PyTuple_Size(objects);
    struct reading reading = {.region_count = count, .which = which->buf, .count = words(which)};
    for (size_t i = 0; i < reading.count; i++)
        if ((uint64_t)reading.which[i] >= count) return refuse("an item names no region");

    PyObject *result = NULL;
    struct region *regions = PyMem_Calloc(count + 1, sizeof *regions);
    Py_buffer *views = PyMem_Calloc(count + 1, sizeof *views);
    if (!regions || !views) PyErr_NoMemory();
    else {
        size_t ready = 0;
        while (ready < count && !region_of(PyTuple_GetItem(objects, ready), &regions[ready], &views[ready]))
            ready++;
        if (ready == count) {
            struct outcome outcome;
            reading.regions = regions;
            install_sigbus_handler();
            Py_BEGIN_ALLOW_THREADS
            outcome = read_guarded(&reading, kernel, job);
            Py_END_ALLOW_THREADS
            result = Py_BuildValue("in", (int)outcome.fault, (Py_ssize_t)outcome.at);
        }
        released(NULL, views, ready);
    }
    PyMem_Free(regions);
    PyMem_Free(views);
    return result;
}

static PyObject *py_gather(PyObject *self, PyObject *args) {
    enum { WHICH, STARTS, LENGTHS, TARGETS, OUT };
    PyObject *regions;
    Py_buffer b[5];
    if (!PyArg_ParseTuple(args, "O!y*y*y*z*w*", &PyTuple_Type, &regions, &b[WHICH], &b[STARTS], &b[LENGTHS],
                          &b[TARGETS], &b[OUT]))
        return NULL;
    size_t count = words(&b[WHICH]);
    if (words(&b[STARTS]) != count || words(&b[LENGTHS]) != count ||
        (b[TARGETS].buf && words(&b[TARGETS]) != count))
        return released(refuse("the arrays differ in length"), b, COUNT(b));
    struct gather_job job = {b[STARTS].buf, b[LENGTHS].buf, b[TARGETS].buf, b[OUT].buf, b[OUT].len, NULL};
    return released(read_regions(regions, &b[WHICH], gather, &job), b, COUNT(b));
}

/* Returns a list of bytes objects that are yet to be filled, and sets `outs` to the memory of each. A negative length
 * counts as 0. The caller frees `outs`, even after an error. */
static PyObject *blank_bytes(const int64_t *lengths, size_t count, uint8_t ***outs) {
    *outs = PyMem_Calloc(count + 1, sizeof **outs);
    PyObject *list = *outs ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t i = 0; list && i < count; i++) {
        PyObject *blank = PyBytes_FromStringAndSize(NULL, lengths[i] > 0 ? (Py_ssize_t)lengths[i] : 0);
        if (!blank || PyList_SetItem(list, (Py_ssize_t)i, blank) < 0) Py_CLEAR(list);
        else (*outs)[i] = (uint8_t *)PyBytes_AsString(blank);
    }
    return list;
}

static PyObject *py_gather_bytes(PyObject *self, PyObject *args) {
    enum { WHICH, STARTS, LENGTHS };
    PyObject *regions;
    Py_buffer b[3];
    if (!PyArg_ParseTuple(args, "O!y*y*y*", &PyTuple_Type, &regions, &b[WHICH], &b[STARTS], &b[LENGTHS])) return NULL;
    size_t count = words(&b[WHICH]);
    if (words(&b[STARTS]) != count || words(&b[LENGTHS]) != count)
        return released(refuse("the arrays differ in length"), b, COUNT(b));
    uint8_t **outs;
    PyObject *spans = blank_bytes(b[LENGTHS].buf, count, &outs);
    struct gather_job job = {b[STARTS].buf, b[LENGTHS].buf, NULL, NULL, 0, outs};
    for (size_t i = 0; spans && i < count; i++) job.out_size += job.lengths[i] > 0 ? job.lengths[i] : 0;
    PyObject *outcome = spans ? read_regions(regions, &b[WHICH], gather, &job) : NULL;
    PyObject *result = outcome ? PyTuple_Pack(2, outcome, spans) : NULL;
    Py_XDECREF(outcome);
    Py_XDECREF(spans);
    PyMem_Free(outs);
    return released(result, b, COUNT(b));
}

static PyObject *py_read_files(PyObject *self, PyObject *args) {
    enum { PATHS, SIZES, VERSIONS };
    Py_buffer b[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", &b[PATHS], &b[SIZES], &b[VERSIONS])) return NULL;
    size_t count = words(&b[SIZES]), ends = 0;
    const char *path = b[PATHS].buf;
    for (Py_ssize_t i = 0; i < b[PATHS].len; i++) ends += !path[i];
    if (ends != count || words(&b[VERSIONS]) != 3 * count)
        return released(refuse("the arrays differ in length"), b, COUNT(b));
    const int64_t *sizes = b[SIZES].buf;
    uint8_t **outs;
    PyObject *contents = blank_bytes(sizes, count, &outs);
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; contents && i < count; i++, path += strlen(path) + 1)
        read_file(path, outs[i], sizes[i] > 0 ? sizes[i] : 0, (int64_t *)b[VERSIONS].buf + 3 * i);
    Py_END_ALLOW_THREADS
    PyMem_Free(outs);
    return released(contents, b, COUNT(b));
}

static PyObject *py_find_mds_fields(PyObject *self, PyObject *args) {
    enum { WHICH, ROWS, PLAN, STARTS, LENGTHS, DTYPES };
    PyObject *shards;
    Py_buffer b[6];
    if (!PyArg_ParseTuple(args, "O!y*y*y*w*w*w*", &PyTuple_Type, &shards, &b[WHICH], &b[ROWS], &b[PLAN],
                          &b[STARTS], &b[LENGTHS], &b[DTYPES]))
        return NULL;
    size_t count = words(&b[WHICH]), columns = words(&b[PLAN]) / 3, cells = words(&b[STARTS]);
    const int64_t *plan = b[PLAN].buf, *slots = plan + columns;
    int agree = words(&b[ROWS]) == count && words(&b[LENGTHS]) == cells && (size_t)b[DTYPES].len == cells;
    for (size_t column = 0; column < columns && count; column++)
        agree &= slots[column] < (int64_t)(cells / count);
    if (!agree) return released(refuse("the arrays differ in length"), b, COUNT(b));

    int64_t *spans = PyMem_Malloc(2 * count * sizeof *spans + 1);
    if (!spans) return released(PyErr_NoMemory(), b, COUNT(b));
    struct mds_job job = {
        .rows = b[ROWS].buf, .sizes = plan, .slots = slots, .arrays = slots + columns,
        .column_count = columns, .starts = b[STARTS].buf, .lengths = b[LENGTHS].buf,
        .dtypes = b[DTYPES].buf, .row_starts = spans, .row_lengths = spans + count,
    };
    PyObject *result = read_regions(shards, &b[WHICH], find_mds_fields, &job);
    PyMem_Free(spans);
    return released(result, b, COUNT(b));
}

static PyMethodDef methods[] = {
    {"permute", py_permute, METH_VARARGS, NULL},
    {"locate", py_locate, METH_VARARGS, NULL},
    {"interleave", py_interleave, METH_VARARGS, NULL},
    {"pack_group", py_pack_group, METH_VARARGS, NULL},
    {"number_tokens", py_number_tokens, METH_VARARGS, NULL},
    {"widen", py_widen, METH_VARARGS, NULL},
    {"map_file", py_map_file, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"gather_bytes", py_gather_bytes, METH_VARARGS, NULL},
    {"read_files", py_read_files, METH_VARARGS, NULL},
    {"find_mds_fields", py_find_mds_fields, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&module); }
