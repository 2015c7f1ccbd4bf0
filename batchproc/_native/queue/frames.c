#include "queue/frames.h"
#include "proto/wire.h"

#include <time.h>

#ifdef _MSC_VER
#include <intrin.h>
#define KEEP_ORDER() _ReadWriteBarrier()
#else
/* Every store that a killed process made reaches the file, so only the compiler could reorder them. */
#define KEEP_ORDER() __atomic_signal_fence(__ATOMIC_SEQ_CST)
#endif

enum { AT_KIND = 0, AT_STATE = 1, AT_CHECK = 2, AT_LENGTH = 4, AT_CRC = 8, AT_LINK = 12 };
enum { SETTLED = 0xD5, PRIORITY_BITS = 7 };

static void put32(uint8_t *at, uint32_t value)
{
    put_little_endian(at, value, 4);
}

static uint32_t get32(const uint8_t *at)
{
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

/* Lets a reader that is searching for the next frame pass over most bytes without a checksum. */
static uint32_t head_check(size_t offset, size_t size)
{
    return (uint32_t)((uint32_t)(offset + size + 1) * 0x9E3779B1u) >> 16;
}

/* Covers the frame's place and its parent's checksum too, so that a frame left from an earlier
 * use of the file cannot pass as another resource's or tenant's. */
static uint32_t frame_crc(const uint8_t *file, size_t offset, int kind, uint32_t link, uint32_t body_crc)
{
    uint8_t tail[16];
    size_t parent = link & ~(uint32_t)PRIORITY_BITS;
    put32(tail, (uint32_t)kind);
    put32(tail + 4, link);
    put32(tail + 8, (uint32_t)offset);
    put32(tail + 12, parent ? get32(file + parent + AT_CRC) : 0);
    return crc32c(body_crc, tail, sizeof tail);
}

/* A frame exists once its first word does, and that takes one aligned store. */
static void publish(uint8_t *frame, const uint8_t head[8])
{
    uint64_t word;
    memcpy(&word, head, 8);
    KEEP_ORDER();
    *(volatile uint64_t *)frame = word;
    KEEP_ORDER();
}

void frame_write(uint8_t *file, size_t offset, int kind, size_t parent, int priority, const uint8_t *body,
                 size_t size, uint32_t crc)
{
    uint8_t *frame = file + offset, head[8];
    uint32_t link = (uint32_t)parent | (uint32_t)priority;
    memcpy(frame + FRAME_HEAD, body, size);
    put32(frame + AT_CRC, frame_crc(file, offset, kind, link, crc));
    put32(frame + AT_LINK, link);
    put32(head, (uint32_t)kind | head_check(offset, size) << 16);
    put32(head + AT_LENGTH, (uint32_t)size);
    publish(frame, head);
}

void frame_write_bytes(uint8_t *file, size_t offset, int kind, size_t parent, PyObject *bytes)
{
    const uint8_t *body = (const uint8_t *)PyBytes_AS_STRING(bytes);
    size_t size = (size_t)PyBytes_GET_SIZE(bytes);
    frame_write(file, offset, kind, parent, 0, body, size, crc32c(0, body, size));
}

void word_write(uint8_t *at, uint64_t value)
{
    uint8_t word[8];
    put_little_endian(word, value, sizeof word);
    publish(at, word);
}

uint64_t wall_clock_nanos(void)
{
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

size_t frame_begun(uint8_t *file, size_t offset)
{
    uint8_t body[8];
    put_little_endian(body, wall_clock_nanos(), sizeof body);
    frame_write(file, offset, FRAME_BEGUN, 0, 0, body, sizeof body, crc32c(0, body, sizeof body));
    return FRAME_BEGUN_SIZE;
}

void frame_settle(uint8_t *body)
{
    body[AT_STATE - FRAME_HEAD] = SETTLED;
}

static const uint8_t WIPING[8] = {0xFF, 'w', 'i', 'p', 'i', 'n', 'g', 0}, NOTHING[8] = {0};

void frames_wipe(uint8_t *first, size_t size)
{
    if (size == 0)
        return;
    publish(first, WIPING);
    memset(first + 8, 0, size - 8);
    publish(first, NOTHING);
}

static bool is_frame(const uint8_t *file, size_t size, size_t offset)
{
    const uint8_t *frame = file + offset;
    if (size - offset < FRAME_HEAD)
        return false;
    uint32_t length = get32(frame + AT_LENGTH), link = get32(frame + AT_LINK);
    size_t parent = link & ~(uint32_t)PRIORITY_BITS;
    if (frame[AT_KIND] < FRAME_HEADER || frame[AT_KIND] > FRAME_BEGUN || (link & PRIORITY_BITS) >= PRIORITIES ||
        length > size - offset - FRAME_HEAD || get32(frame) >> 16 != head_check(offset, length) ||
        (parent && parent + FRAME_HEAD > offset))
        return false;
    uint32_t body_crc = crc32c(0, frame + FRAME_HEAD, length);
    return get32(frame + AT_CRC) == frame_crc(file, offset, frame[AT_KIND], link, body_crc);
}

bool frame_is_intact(const uint8_t *file, const uint8_t *body, size_t size)
{
    size_t start = (size_t)(body - file);
    return get32(body - FRAME_HEAD + AT_LENGTH) == size && is_frame(file, start + size, start - FRAME_HEAD);
}

static PyObject *read_frames(PyObject *Py_UNUSED(module), PyObject *data)
{
    char *start;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(data, &start, &length) < 0)
        return NULL;
    const uint8_t *file = (const uint8_t *)start;
    size_t size = (size_t)length, offset = 0, end = 0, damaged = 0;
    PyObject *frames = PyList_New(0);
    while (frames && offset + 8 <= size) {
        const uint8_t *frame = file + offset;
        if (offset == end && memcmp(frame, WIPING, 8) == 0) {
            end = size;
            break;
        }
        if (!is_frame(file, size, offset)) {
            offset += 8;
            continue;
        }
        uint32_t body = get32(frame + AT_LENGTH), link = get32(frame + AT_LINK);
        uint32_t parent = link & ~(uint32_t)PRIORITY_BITS;
        if (frame[AT_STATE] != SETTLED &&
            list_append_new(frames, Py_BuildValue("niIIy#", (Py_ssize_t)offset, frame[AT_KIND], parent,
                                                  link & PRIORITY_BITS, frame + FRAME_HEAD, (Py_ssize_t)body)) < 0)
            Py_CLEAR(frames);
        damaged += offset - end;
        end = offset += frame_size(body);
    }
    /* After the last frame, a first word of zero is unused room or a write that never finished. */
    if (end < size && memcmp(file + end, NOTHING, Py_MIN(size - end, 8)) != 0) {
        while (file[size - 1] == 0)
            size--;
        damaged += size - end;
    }
    return frames ? Py_BuildValue("Nn", frames, (Py_ssize_t)damaged) : NULL;
}

static PyObject *write_frames(PyObject *Py_UNUSED(module), PyObject *frames)
{
    if (!PyTuple_Check(frames))
        return PyErr_Format(PyExc_TypeError, "frames must be a tuple");
    PyObject *file = NULL;
    /* The first pass measures and checks; the second writes. */
    for (int pass = 0; pass < 2; pass++) {
        size_t offset = 0, previous = 0;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(frames); i++) {
            PyObject *frame = PyTuple_GET_ITEM(frames, i), *body;
            unsigned long kind, priority;
            if (!PyTuple_Check(frame) || !PyArg_ParseTuple(frame, "kkS", &kind, &priority, &body)) {
                Py_XDECREF(file);
                return PyErr_Format(PyExc_TypeError, "a frame is a kind, a priority and bytes");
            }
            const uint8_t *bytes = (const uint8_t *)PyBytes_AS_STRING(body);
            size_t size = (size_t)PyBytes_GET_SIZE(body);
            int code = (int)(kind & 0xFF);
            if (file) {
                uint8_t *out = (uint8_t *)PyBytes_AS_STRING(file);
                memset(out + offset + frame_size(size) - 8, 0, 8);
                frame_write(out, offset, code, previous, (int)(priority & PRIORITY_BITS), bytes, size,
                            crc32c(0, bytes, size));
            }
            previous = code == FRAME_TENANT ? offset : 0;
            offset += frame_size(size);
            if (offset > INT32_MAX)
                return PyErr_Format(PyExc_OverflowError, "a spool file cannot pass 2 GiB");
        }
        if (!file && !(file = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)offset)))
            return NULL;
    }
    return file;
}

PyMethodDef frames_functions[] = {
    {"read_frames", read_frames, METH_O, NULL},
    {"write_frames", write_frames, METH_O, NULL},
    {0},
};
