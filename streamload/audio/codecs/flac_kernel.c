// A fast decoder for the common FLAC streams (RFC 9639): 16 bits, one or two channels, and frames
// of one length. It declines all others, and any that is damaged. decode.py then uses the library.
//
// A frame has a subframe for each channel. A subframe stores its first samples, and for each later
// one only the residual: the error of a prediction from the samples before it. Since each sample
// waits for the last, eight subframes are restored side by side, one in each lane of a vector:
//
//     a0 a1 a2 ...                samples[0] = a0 b0 c0 ...
//     b0 b1 b2 ...     read       samples[1] = a1 b1 c1 ...    restore,     write
//     c0 c1 c2 ...   -------->    samples[2] = a2 b2 c2 ...    row by row   ------>   a, b, c, ...
//
// The data cannot be trusted. It is parsed only through `peek`, which stays within it, and all
// arithmetic that could overflow is unsigned. tools/fuzz_flac.py tests that.

#ifndef WITHOUT_PYTHON
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#endif
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { LANES = 8, MAX_ORDER = 32, DEPTH = 16, PEEKED_BITS = 57 };
enum { MONO = 0, LEFT_RIGHT = 1, LEFT_SIDE = 8, SIDE_RIGHT = 9, MID_SIDE = 10 };  // layouts

typedef uint32_t Row[LANES];
typedef uint32_t Vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Signed __attribute__((vector_size(4 * LANES)));

typedef struct {
    const uint8_t *data;
    size_t size;
    uint64_t at;  // in bits; it may pass the end, which `has_ended` then tells
    bool uses_avx2;
} Reader;

typedef struct {
    uint64_t number;
    uint32_t length, layout, rate_code;
} Frame;

// Up to eight subframes. Until they are restored, `samples` has folded values: see `fold`.
typedef struct {
    Vector weights[MAX_ORDER], order, shift, length, depth, wasted_bits;
    Row *samples;  // with MAX_ORDER rows of zeros before the first
} Subframes;

// Reading bits

// The next PEEKED_BITS or more, from the highest bit down. Past the end they are zeros.
INLINE uint64_t peek(const Reader *in) {
    uint64_t byte = in->at / 8, word = 0;
    if (__builtin_expect(byte + 8 <= in->size, true)) {
        memcpy(&word, in->data + byte, 8);
        if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
    } else {
        for (int shift = 56; byte < in->size; shift -= 8)
            word |= (uint64_t)in->data[byte++] << shift;
    }
    return word << in->at % 8;
}

INLINE bool has_ended(const Reader *in) { return in->at > 8 * (uint64_t)in->size; }

INLINE uint32_t leading_zeros(uint64_t word) { return word ? __builtin_clzll(word) : 64; }

INLINE uint32_t read_bits(Reader *in, uint32_t count) {  // 0 to 32 of them
    uint32_t value = peek(in) >> 32 >> (32 - count);
    in->at += count;
    return value;
}

INLINE uint32_t read_signed(Reader *in, uint32_t count) {
    uint32_t sign = count ? 1u << (count - 1) : 0;
    return (read_bits(in, count) ^ sign) - sign;
}

// The number of zeros before the next one.
INLINE uint64_t read_unary(Reader *in) {
    uint64_t start = in->at;
    while (!peek(in) && !has_ended(in)) in->at += PEEKED_BITS;
    in->at += leading_zeros(peek(in)) + 1;
    return in->at - start - 1;
}

// 0, -1, 1, -2, ... become 0, 1, 2, 3, ..., as they are in Rice codes.
INLINE uint32_t fold(uint32_t value) { return value << 1 ^ -(value >> 31); }

// The two loops that take the time. Each is compiled for any processor, and for x86 with AVX2.

// A Rice code is a value's high part in unary, then its `low_bits`: with two, 9 is 001 01.
// This reads `count` codes from one word, without a branch, and returns whether they fitted in it.
INLINE bool read_short_codes(Reader *in, uint32_t low_bits, int count, Row *rows, int lane) {
    uint64_t word = peek(in) | 1;  // a one beyond the peeked bits ends any run of zeros
    uint32_t used = count * (low_bits + 1);
    UNROLL for (int i = 0; i < count; i++) {
        uint32_t zeros = __builtin_clzll(word);
        rows[i][lane] = (word << zeros >> (63 - low_bits)) + ((zeros - 1) << low_bits);
        word = (word << (low_bits + 1) | 1) << zeros;
        used += zeros;
    }
    if (__builtin_expect(used > PEEKED_BITS, false)) return false;
    in->at += used;
    return true;
}

INLINE bool read_rice_codes(Reader *reader, uint32_t low_bits, Row *row, Row *end, int lane) {
    Reader copy = *reader, *in = &copy;  // which stays in registers
    while (row < end) {
        if (low_bits <= 10) {
            while (end - row >= 4 && read_short_codes(in, low_bits, 4, row, lane)) row += 4;
        } else {
            while (end - row >= 3 && read_short_codes(in, low_bits, 3, row, lane)) row += 3;
        }
        if (row == end) break;
        uint64_t high = read_unary(in);
        if (has_ended(in) || high > UINT32_MAX >> low_bits) return false;
        (*row++)[lane] = high << low_bits | read_bits(in, low_bits);
    }
    *reader = copy;
    return true;
}

// Returns whether all samples fit their depth. A sum that wrapped around would leave its sample off
// by 2^17 or more, as shifts are at most 15. So those that fit are exact.
INLINE bool restore_with_taps(const Subframes *sub, uint32_t rows, int taps) {
    const Vector half = ((Vector){0} + 1) << sub->depth >> 1;
    const Signed order = (Signed)sub->order, length = (Signed)sub->length;
    Vector *first = (Vector *)sub->samples, previous = {0}, seen = {0};
    Signed position = {0};
    for (Vector *row = first; row < first + rows; row++, position += 1) {
        Vector sum = {0};
        UNROLL for (int j = taps - 1; j > 0; j--) sum += sub->weights[j] * row[-1 - j];
        sum += sub->weights[0] * previous;
        // Masks of all ones or zeros. Without AVX2, comparisons would go lane by lane.
        Signed is_stored = (position - order) >> 31, is_inside = (position - length) >> 31;
        Signed prediction = ((Signed)sum >> (Signed)sub->shift) & ~is_stored;
        Vector unfolded = *row >> 1 ^ -(*row & 1);
        *row = previous = unfolded + (Vector)prediction;
        seen |= (previous + half) & (Vector)is_inside;
    }
    for (int lane = 0; lane < LANES; lane++)
        if (seen[lane] >> sub->depth[lane]) return false;
    return true;
}

INLINE bool restore(const Subframes *sub) {
    uint32_t order = 0, rows = 0;
    for (int lane = 0; lane < LANES; lane++)
        order = MAX(order, sub->order[lane]), rows = MAX(rows, sub->length[lane]);
    if (order <= 8) return restore_with_taps(sub, rows, 8);  // constants, so that its loop unrolls
    if (order <= 12) return restore_with_taps(sub, rows, 12);
    return restore_with_taps(sub, rows, MAX_ORDER);
}

#ifdef __x86_64__
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
#define FOR_AVX2 static __attribute__((target("avx2,bmi,bmi2,lzcnt")))
#else
#define HAS_AVX2 0
#define FOR_AVX2 static
#endif

FOR_AVX2 bool read_rice_avx2(Reader *in, uint32_t low_bits, Row *row, Row *end, int lane) {
    return read_rice_codes(in, low_bits, row, end, lane);
}

FOR_AVX2 bool restore_avx2(const Subframes *sub) { return restore(sub); }

// Checksums

// Bytes that end with their CRC are a multiple of its polynomial, and so is a run of such frames.
static bool is_multiple(const uint8_t *bytes, size_t size, uint32_t polynomial) {
    uint32_t rest = 0;
    for (size_t bit = 0; bit < 8 * size; bit++) {
        rest = rest << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
        rest = MIN(rest, rest ^ polynomial);
    }
    return rest == 0;
}

// For the frames from byte `start` to the reader. Their polynomial is x^16 + x^15 + x^2 + 1. Its
// 64th power has the same four terms, whole words apart, so dividing by that first takes few steps.
static bool has_right_crc(const Reader *in, size_t start) {
    if (has_ended(in)) return false;
    uint64_t rest[16] = {0};
    for (size_t at = start, end = in->at / 8; at < end; at += sizeof rest) {
        uint64_t words[16] = {0};
        memcpy(words, in->data + at, MIN(sizeof words, end - at));
        UNROLL for (int i = 0; i < 16; i++) {
            rest[i] ^= words[i];
            rest[(i + 1) % 16] ^= rest[i];
            rest[(i + 14) % 16] ^= rest[i];
        }
    }
    return is_multiple((const uint8_t *)rest, sizeof rest, 0x18005);
}

// Reading a stream

// Returns the length of a whole frame, or 0 to decline.
static uint32_t read_metadata(Reader *in, uint32_t channels) {
    if (read_bits(in, 32) != 0x664c6143) return 0;  // "fLaC"
    Reader info = *in;
    if ((read_bits(&info, 32) & INT32_MAX) != 34) return 0;  // STREAMINFO comes first
    uint32_t shortest = read_bits(&info, 16), longest = read_bits(&info, 16);
    info.at += 24 + 24 + 20;  // the sizes of frames, and the rate
    if (read_bits(&info, 3) + 1 != channels || read_bits(&info, 5) + 1 != DEPTH) return 0;
    for (bool is_last = false; !is_last && !has_ended(in);) {
        uint32_t header = read_bits(in, 32);
        is_last = header >> 31;
        in->at += 8 * (header & 0xffffff);
    }
    return shortest == longest ? longest : 0;
}

static bool read_frame_header(Reader *in, uint32_t channels, Frame *frame) {
    uint64_t start = in->at / 8;
    if (read_bits(in, 16) != 0xfff8) return false;
    uint32_t length_code = read_bits(in, 4), rate_code = read_bits(in, 4);
    uint32_t layout = read_bits(in, 4), depth_code = read_bits(in, 4);
    bool is_stereo = layout == LEFT_RIGHT || (layout >= LEFT_SIDE && layout <= MID_SIDE);
    bool has_channels = channels == 1 ? layout == MONO : is_stereo;
    bool has_depth = depth_code == 0 || depth_code == 8;  // as in STREAMINFO, or 16 bits
    if (!has_channels || !has_depth || length_code == 0 || rate_code == 15) return false;

    uint32_t number_bytes = leading_zeros(~peek(in));  // coded as UTF-8 codes a character
    if (number_bytes == 1 || number_bytes > 6) return false;
    uint64_t number = read_bits(in, 8) & 0x7f >> number_bytes;
    for (uint32_t i = 1; i < number_bytes; i++) number = number << 6 | (read_bits(in, 8) & 0x3f);

    uint32_t length = length_code == 1   ? 192
                      : length_code < 6  ? 144u << length_code
                      : length_code == 6 ? read_bits(in, 8) + 1
                      : length_code == 7 ? read_bits(in, 16) + 1
                                         : 1u << length_code;
    in->at += rate_code < 12 ? 0 : rate_code == 12 ? 8 : 16;
    in->at += 8;  // the header's CRC
    *frame = (Frame){.number = number, .length = length, .layout = layout, .rate_code = rate_code};
    return !has_ended(in) && is_multiple(in->data + start, in->at / 8 - start, 0x107);
}

// Compressed bytes may look like the header, but then the frames' CRC is wrong.
static bool find_frame(Reader *in, uint32_t channels, uint64_t number) {
    const uint8_t *next = in->data + in->at / 8, *end = in->data + in->size;
    for (Frame frame; (next = memchr(next, 0xff, end - next)); next++) {
        in->at = 8 * (uint64_t)(next - in->data);
        Reader header = *in;
        if (read_frame_header(&header, channels, &frame) && frame.number == number) return true;
    }
    return false;
}

static void read_plain_values(Reader *in, uint32_t bits, Row *row, Row *end, int lane) {
    for (; row < end; row++) (*row)[lane] = fold(read_signed(in, bits));
}

// The rows lie in partitions of one length, each with its own code. The first starts at `order`.
static bool read_residuals(Reader *in, uint32_t order, uint32_t length, Row *rows, int lane) {
    uint32_t parameter_bits = 4 + read_bits(in, 2), partitions = 1u << read_bits(in, 4);
    uint32_t step = length / partitions, escape = (1u << parameter_bits) - 1;
    if (parameter_bits > 5 || length % partitions || step < order) return false;
    for (uint32_t start = order, end = step; end <= length; start = end, end += step) {
        uint32_t low_bits = read_bits(in, parameter_bits);
        Row *first = rows + start, *stop = rows + end;
        bool is_read = true;
        if (low_bits == escape) read_plain_values(in, read_bits(in, 5), first, stop, lane);
        else if (in->uses_avx2) is_read = read_rice_avx2(in, low_bits, first, stop, lane);
        else is_read = read_rice_codes(in, low_bits, first, stop, lane);
        if (!is_read) return false;
    }
    return true;
}

static bool read_subframe(Reader *in, uint32_t length, uint32_t depth, Subframes *sub, int lane) {
    static const int8_t fixed_weights[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    uint32_t kind = read_bits(in, 7);
    bool is_constant = kind == 0, is_verbatim = kind == 1;
    bool is_fixed = kind >= 8 && kind <= 12, has_own_weights = kind >= 32 && kind < 64;
    uint32_t order = is_fixed ? kind - 8 : has_own_weights ? kind - 31 : 0;
    uint64_t wasted_bits = read_bits(in, 1) ? read_unary(in) + 1 : 0;  // low bits that are all 0
    if (wasted_bits >= depth || order > length) return false;
    depth -= wasted_bits;
    sub->order[lane] = order, sub->length[lane] = length;
    sub->depth[lane] = depth, sub->wasted_bits[lane] = wasted_bits;

    Row *rows = sub->samples;
    if (is_constant) {
        uint32_t value = fold(read_signed(in, depth));
        for (uint32_t i = 0; i < length; i++) rows[i][lane] = value;
        return true;
    }
    read_plain_values(in, depth, rows, rows + (is_verbatim ? length : order), lane);
    if (is_fixed) {
        for (uint32_t j = 0; j < order; j++) sub->weights[j][lane] = fixed_weights[order][j];
    } else if (has_own_weights) {
        uint32_t precision = read_bits(in, 4) + 1, shift = read_bits(in, 5);
        if (precision > 15 || shift > 15) return false;
        sub->shift[lane] = shift;
        for (uint32_t j = 0; j < order; j++) sub->weights[j][lane] = read_signed(in, precision);
    } else {
        return is_verbatim;
    }
    return read_residuals(in, order, length, rows, lane);
}

// Decoding frames

// Writes the rows from `row` to `end` of the frame that starts in `lane`, and returns whether they
// fit 16 bits. The side channel is left - right, and the mid channel is their mean, rounded down.
static bool write_frame(const Subframes *sub, int lane, uint32_t layout, Row *row, Row *end,
                        float *out) {
    const int32_t full_scale = 1 << (DEPTH - 1), unit = 1 << sub->wasted_bits[lane];
    const float scale = 1.f / full_scale;
    if (layout == MONO) {
        for (; row < end; row++) *out++ = (int32_t)(*row)[lane] * (unit * scale);
        return true;
    }
    const int32_t second_unit = 1 << sub->wasted_bits[lane + 1];
    uint32_t seen = 0;
    for (; row < end; row++) {
        int32_t a = (int32_t)(*row)[lane] * unit, b = (int32_t)(*row)[lane + 1] * second_unit;
        int32_t left = layout == SIDE_RIGHT ? a + b : layout == MID_SIDE ? a + ((b + 1) >> 1) : a;
        int32_t right = layout == LEFT_SIDE || layout == MID_SIDE ? left - b : b;
        *out++ = left * scale, *out++ = right * scale;
        seen |= (left + full_scale) | (right + full_scale);
    }
    return seen >> DEPTH == 0;
}

static bool read_frame(Reader *in, uint32_t channels, Frame frame, Subframes *sub, int lane) {
    int side = frame.layout < LEFT_SIDE ? -1 : frame.layout == SIDE_RIGHT ? 0 : 1;
    for (int channel = 0; channel < (int)channels; channel++) {
        uint32_t depth = channel == side ? DEPTH + 1 : DEPTH;
        if (!read_subframe(in, frame.length, depth, sub, lane + channel)) return false;
    }
    uint32_t padding = read_bits(in, -in->at % 8);
    in->at += 16;  // the frame's CRC
    return padding == 0;
}

// The reader is at the frame `next`, whose first `skip` samples are not wanted.
static bool decode_frames(Reader *in, uint32_t channels, Frame next, uint32_t skip, float *out,
                          size_t count, Row *samples) {
    for (size_t unread = skip + count; count;) {
        Subframes sub = {.samples = samples};
        Frame frames[LANES];
        int lanes = 0;
        for (Frame frame; lanes < LANES && unread; lanes += channels, next.number++) {
            if (!read_frame_header(in, channels, &frame)) return false;
            if (frame.number != next.number || frame.rate_code != next.rate_code) return false;
            bool can_be_last = frame.length < next.length && frame.length >= unread;
            if (frame.length != next.length && !can_be_last) return false;
            if (!read_frame(in, channels, frame, &sub, lanes)) return false;
            frames[lanes] = frame, unread -= MIN(unread, frame.length);
        }
        if (!(in->uses_avx2 ? restore_avx2(&sub) : restore(&sub))) return false;
        for (int lane = 0; lane < lanes; lane += channels, skip = 0) {
            uint32_t taken = MIN(count, frames[lane].length - skip), layout = frames[lane].layout;
            if (!write_frame(&sub, lane, layout, samples + skip, samples + skip + taken, out))
                return false;
            out += taken * channels, count -= taken;
        }
    }
    return true;
}

// Fills `out` with `count` samples of each channel, from `start` samples after the first frame.
static bool decode(Reader in, uint32_t channels, uint64_t start, float *out, size_t count) {
    uint32_t length = channels == 1 || channels == 2 ? read_metadata(&in, channels) : 0;
    Reader header = in;
    Frame frame;
    if (!length || !read_frame_header(&header, channels, &frame)) return false;
    frame.number += start / length, frame.length = length;
    if (!find_frame(&in, channels, frame.number)) return false;

    size_t first_byte = in.at / 8, memory = (MAX_ORDER + length) * sizeof(Vector);
    Row *rows = aligned_alloc(sizeof(Vector), memory);
    if (!rows) return false;
    memset(rows, 0, memory);
    uint32_t skip = start % length;
    bool is_done = decode_frames(&in, channels, frame, skip, out, count, rows + MAX_ORDER);
    free(rows);
    return is_done && has_right_crc(&in, first_byte);
}

#ifndef WITHOUT_PYTHON

static PyObject *decode_into(PyObject *module, PyObject *args) {
    Py_buffer data, out;
    Py_ssize_t start;
    int channels, wants_avx2;
    bool is_done = false;
    if (!PyArg_ParseTuple(args, "y*nw*ip", &data, &start, &out, &channels, &wants_avx2))
        return NULL;
    if (start >= 0 && channels > 0 && (uintptr_t)out.buf % sizeof(float) == 0) {
        Reader in = {.data = data.buf, .size = data.len, .uses_avx2 = wants_avx2 && HAS_AVX2};
        size_t count = out.len / sizeof(float) / channels;
        Py_BEGIN_ALLOW_THREADS
        is_done = decode(in, channels, start, out.buf, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data), PyBuffer_Release(&out);
    return PyBool_FromLong(is_done);
}

PyMODINIT_FUNC PyInit_flac_kernel(void) {
    static PyMethodDef functions[] = {{"decode_into", decode_into, METH_VARARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "flac_kernel", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, HAS_AVX2)) Py_CLEAR(module);
    return module;
}

#endif
