// The arithmetic of filterbank.py, compiled. That file is the reference, and makes the tables.
//
// Each lane of a vector holds one frame, so all steps read like scalar code, and a frame's values
// do not depend on its neighbours. With four lanes and the frames a, b, c and d:
//
//     a0 a1 a2 ...                x[0] = a0 b0 c0 d0
//     b0 b1 b2 ...   transpose    x[1] = a1 b1 c1 d1    window, FFT,     transpose
//     c0 c1 c2 ...   -------->    x[2] = a2 b2 c2 d2    filters, log     -------->   four rows
//     d0 d1 d2 ...                ...
//
// The first half of this file is the Python module. It includes the second half, the arithmetic,
// once with four lanes (SSE2 or NEON) and on x86 once more with eight (AVX2).

#ifndef LANES

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Raise this here and in filterbank.py whenever older builds must no longer be used.
#define VERSION 1

typedef Py_ssize_t Size;

typedef struct {
    float cos, sin;
} Angle;

typedef struct {
    Size first, count;  // the FFT bins under one triangle
} Band;

typedef struct {
    Size width, hop, bins;
    Size points;  // of the complex FFT: half the samples of a padded frame
    float floor, preemphasis, epsilon;
    int is_magnitude;
    int radices[64];  // of the FFT's passes, then 0
    float *window;
    Angle *angles;  // [k] is exp(-pi i k / points)
    Size *places;   // [k] is where the FFT leaves bin k; [points] is [0] again
    Band *bands;
    float *weights;  // of all bands, end to end
} Plan;

// The signal is the left edge, the samples and the right edge, so that padding copies no samples.
enum { LEFT, SAMPLES, RIGHT, PIECES };

// `count` samples from `start`: where they lie if possible, or else in `spare`, padded with zeros.
static const char *stretch(const Py_buffer *signal, Size start, Size count, char *spare) {
    Size at = start * sizeof(float), size = count * sizeof(float);
    if (at >= signal[LEFT].len && at + size <= signal[LEFT].len + signal[SAMPLES].len)
        return (const char *)signal[SAMPLES].buf + (at - signal[LEFT].len);
    memset(spare, 0, size);
    for (const Py_buffer *piece = signal; piece < signal + PIECES; at -= piece++->len) {
        Size from = Py_MAX(at, 0), to = Py_MIN(at + size, piece->len);
        if (from < to) memcpy(spare + (from - at), (const char *)piece->buf + from, to - from);
    }
    return spare;
}

// Each inclusion gets names of its own: `Vector` is `Vector_4` in one and `Vector_8` in the other.
#define JOIN(name, lanes) name##_##lanes
#define NAME(name, lanes) JOIN(name, lanes)
#define Vector NAME(Vector, LANES)
#define Bits NAME(Bits, LANES)
#define Complex NAME(Complex, LANES)
#define transpose NAME(transpose, LANES)
#define load_frames NAME(load_frames, LANES)
#define apply_window NAME(apply_window, LANES)
#define rotated NAME(rotated, LANES)
#define butterfly NAME(butterfly, LANES)
#define fft_pass NAME(fft_pass, LANES)
#define take_spectrum NAME(take_spectrum, LANES)
#define floored_log NAME(floored_log, LANES)
#define store_mels NAME(store_mels, LANES)
#define compute_rows NAME(compute_rows, LANES)
#define STEP static inline __attribute__((always_inline)) TARGET
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Bits){__VA_ARGS__})
#endif

#define LANES 4
#define TARGET
#include "mel_kernel.c"
#undef LANES
#undef TARGET

#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#include "mel_kernel.c"
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define compute_rows_8 compute_rows_4
#define HAS_AVX2 0
#endif

// Whether the FFT's points are a product of 2, 3 and 5. The last pass rotates nothing, so it gets
// the largest radix: 200 points are 2 * 4 * 5 * 5.
static int choose_radices(Plan *plan) {
    Size rest = plan->points;
    int passes = 0;
    for (int radix = 5; radix > 1; radix--)
        for (; rest % radix == 0; rest /= radix) {
            memmove(plan->radices + 1, plan->radices, passes++ * sizeof(int));
            plan->radices[0] = radix;
        }
    return rest == 1;
}

static int fill_tables(Plan *plan, const float *window, const float *triangles) {
    Size points = plan->points;
    plan->window = calloc(plan->width, sizeof(float));
    plan->angles = calloc(2 * points, sizeof(Angle));
    plan->places = calloc(points + 1, sizeof(Size));
    plan->bands = calloc(plan->bins, sizeof(Band));
    plan->weights = calloc(plan->bins * (points + 1), sizeof(float));
    if (!(plan->window && plan->angles && plan->places && plan->bands && plan->weights)) return 0;

    // `take_spectrum` leaves out a division by two, which is exact and so can be done here.
    for (Size t = 0; t < plan->width; t++) plan->window[t] = window[t] / 2;
    for (Size k = 0; k < 2 * points; k++)
        plan->angles[k] = (Angle){cos(M_PI * k / points), -sin(M_PI * k / points)};
    for (Size k = 0; k < points; k++) {  // the digits of k, in reverse
        Size rest = k;
        for (const int *radix = plan->radices; *radix; rest /= *radix++)
            plan->places[k] = plan->places[k] * *radix + rest % *radix;
    }
    float *weight = plan->weights;
    for (Size bin = 0; bin < plan->bins; bin++, triangles += points + 1) {
        Size first = 0, end = points + 1;
        while (first < end && !triangles[first]) first++;
        while (first < end && !triangles[end - 1]) end--;
        plan->bands[bin] = (Band){first, end - first};
        while (first < end) *weight++ = triangles[first++];
    }
    return 1;
}

static void free_plan(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, "Plan");
    free(plan->window), free(plan->angles), free(plan->places), free(plan->bands);
    free(plan->weights), free(plan);
}

static PyObject *make_plan(PyObject *module, PyObject *args) {
    Plan plan = {0};
    const float *window, *triangles;
    Size window_bytes, triangle_bytes, fft_size;
    if (!PyArg_ParseTuple(args, "y#nny#ffpf", &window, &window_bytes, &plan.hop, &fft_size,
                          &triangles, &triangle_bytes, &plan.floor, &plan.preemphasis,
                          &plan.is_magnitude, &plan.epsilon))
        return NULL;
    plan.points = fft_size / 2;
    if (fft_size < 2 || fft_size > INT32_MAX || fft_size % 2 || !choose_radices(&plan))
        Py_RETURN_NONE;
    if (!isnormal(plan.floor)) Py_RETURN_NONE;  // `floored_log` reads a float's exponent
    plan.width = window_bytes / sizeof(float);
    plan.bins = triangle_bytes / sizeof(float) / (plan.points + 1);
    if (Py_MIN(plan.width, plan.hop) < 1 || Py_MAX(plan.width, plan.hop) > fft_size || !plan.bins)
        return PyErr_Format(PyExc_ValueError, "the window, hop or filters do not fit the FFT");

    Plan *kept = malloc(sizeof plan);
    if (!kept) return PyErr_NoMemory();
    *kept = plan;
    PyObject *capsule = PyCapsule_New(kept, "Plan", free_plan);
    if (!capsule) {
        free(kept);
    } else if (!fill_tables(kept, window, triangles)) {
        Py_CLEAR(capsule);
        PyErr_NoMemory();
    }
    return capsule;
}

static PyObject *compute(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer out, signal[PIECES];
    int wants_avx2, is_done = 0;
    if (!PyArg_ParseTuple(args, "Ow*y*y*y*p", &capsule, &out, signal + LEFT, signal + SAMPLES,
                          signal + RIGHT, &wants_avx2))
        return NULL;
    const Plan *plan = PyCapsule_GetPointer(capsule, "Plan");
    if (plan) {
        Size rows = out.len / sizeof(float) / plan->bins;
        Py_BEGIN_ALLOW_THREADS
        is_done = wants_avx2 && HAS_AVX2 ? compute_rows_8(plan, signal, out.buf, rows)
                                         : compute_rows_4(plan, signal, out.buf, rows);
        Py_END_ALLOW_THREADS
        if (!is_done) PyErr_NoMemory();
    }
    PyBuffer_Release(&out);
    for (int piece = 0; piece < PIECES; piece++) PyBuffer_Release(signal + piece);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

PyMODINIT_FUNC PyInit_mel_kernel(void) {
    static PyMethodDef functions[] = {
        {"make_plan", make_plan, METH_VARARGS, NULL},
        {"compute", compute, METH_VARARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mel_kernel", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, VERSION) || PyModule_AddIntMacro(module, HAS_AVX2)))
        Py_CLEAR(module);
    return module;
}

#else  // The arithmetic, on LANES frames at a time.

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef struct {
    Vector re, im;
} Complex;

// Interleaving the upper two rows of a 4 x 4 square with its lower two, twice, transposes it.
STEP void transpose(Vector v[LANES]) {
#if LANES == 4
#define ZIP(a, b, n) SHUFFLE(a, b, n, n + 4, n + 1, n + 5)
#else
#define ZIP(a, b, n) SHUFFLE(a, b, n, n + 8, n + 1, n + 9, n + 4, n + 12, n + 5, n + 13)
    for (int i = 0; i < 4; i++) {  // of the four squares, those off the diagonal change places
        Vector upper = v[i], lower = v[i + 4];
        v[i] = SHUFFLE(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = SHUFFLE(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15);
    }
#endif
    for (Vector *square = v; square < v + LANES; square += 4)
        for (int round = 0; round < 2; round++) {
            Vector a = square[0], b = square[1], c = square[2], d = square[3];
            square[0] = ZIP(a, c, 0), square[1] = ZIP(a, c, 2);
            square[2] = ZIP(b, d, 0), square[3] = ZIP(b, d, 2);
        }
#undef ZIP
}

// This reads and writes up to LANES - 1 samples past a frame's end.
STEP void load_frames(const Plan *plan, const char *samples, Vector *x) {
    Size width = plan->width, hop = plan->hop;
    for (Size t = 0; t < width; t += LANES) {
        Vector v[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            Vector row;
            memcpy(&row, samples + (lane * hop + t) * sizeof(float), sizeof row);
            v[lane] = row;
        }
        transpose(v);
        for (int i = 0; i < LANES; i++) x[t + i] = v[i];
    }
}

STEP void apply_window(const Plan *plan, Vector *x) {
    Size width = plan->width;
    const float *window = plan->window, factor = plan->preemphasis;
    if (factor) {
        Vector mean = {0};
        Size t = 0;
        for (; t + 4 <= width; t += 4) mean += (x[t] + x[t + 1]) + (x[t + 2] + x[t + 3]);
        for (; t < width; t++) mean += x[t];
        mean /= (float)width;
        Vector previous = x[0] - mean;
        for (t = 0; t < width; t++) {
            Vector current = x[t] - mean;
            x[t] = (current - factor * previous) * window[t];
            previous = current;
        }
    } else {
        for (Size t = 0; t < width; t++) x[t] *= window[t];
    }
    memset(x + width, 0, (2 * plan->points - width) * sizeof(Vector));
}

STEP Complex rotated(Complex z, Angle by) {
    return (Complex){z.re * by.cos - z.im * by.sin, z.re * by.sin + z.im * by.cos};
}

#define PLUS(a, b) ((Complex){(a).re + (b).re, (a).im + (b).im})
#define MINUS(a, b) ((Complex){(a).re - (b).re, (a).im - (b).im})
#define TIMES(f, a) ((Complex){(f) * (a).re, (f) * (a).im})
#define TIMES_I(a) ((Complex){-(a).im, (a).re})

// The Fourier transform of 2 to 5 points. Outputs k and radix - k share their sums of cosine terms
// and of sine terms.
STEP void butterfly(Complex *z, int radix) {
    Complex first = z[0], sum = PLUS(z[1], z[radix - 1]), gap = MINUS(z[1], z[radix - 1]);
    Complex cosines, sines;
    if (radix == 2) {
        z[0] = PLUS(first, z[1]), z[1] = MINUS(first, z[1]);
        return;
    } else if (radix == 3) {
        cosines = MINUS(first, TIMES(0.5f, sum)), sines = TIMES(0.866025404f, gap);  // of 120°
        z[0] = PLUS(first, sum);
    } else if (radix == 4) {
        Complex even = PLUS(first, z[2]);
        cosines = MINUS(first, z[2]), sines = gap;
        z[0] = PLUS(even, sum), z[2] = MINUS(even, sum);
    } else {
        const float cos72 = 0.309016994f, cos144 = -0.809016994f;
        const float sin72 = 0.951056516f, sin144 = 0.587785252f;
        Complex inner_sum = PLUS(z[2], z[3]), inner_gap = MINUS(z[2], z[3]);
        cosines = PLUS(PLUS(first, TIMES(cos144, sum)), TIMES(cos72, inner_sum));
        sines = MINUS(TIMES(sin144, gap), TIMES(sin72, inner_gap));
        z[2] = MINUS(cosines, TIMES_I(sines)), z[3] = PLUS(cosines, TIMES_I(sines));
        cosines = PLUS(PLUS(first, TIMES(cos72, sum)), TIMES(cos144, inner_sum));
        sines = PLUS(TIMES(sin72, gap), TIMES(sin144, inner_gap));
        z[0] = PLUS(first, PLUS(sum, inner_sum));
    }
    z[1] = MINUS(cosines, TIMES_I(sines)), z[radix - 1] = PLUS(cosines, TIMES_I(sines));
}

// Decimation in frequency: split each transform of `length` points into `radix` shorter ones.
STEP void fft_pass(const Plan *plan, Vector *x, Size length, int radix) {
    Size points = plan->points, stride = length / radix, turn = 2 * points / length;
    const Angle *angles = plan->angles;
    for (Size start = 0; start < points; start += length)
        for (Size offset = 0; offset < stride; offset++) {
            Vector *first = x + 2 * (start + offset);
            Complex z[5];
            for (int i = 0; i < radix; i++)
                z[i] = (Complex){first[2 * i * stride], first[2 * i * stride + 1]};
            butterfly(z, radix);
            for (int i = 1; offset && i < radix; i++)
                z[i] = rotated(z[i], angles[i * offset * turn]);
            for (int i = 0; i < radix; i++)
                first[2 * i * stride] = z[i].re, first[2 * i * stride + 1] = z[i].im;
        }
}

// A frame's even samples are taken as real parts and its odd ones as imaginary parts, for an FFT of
// half the size. Bins k and points - k of that give the same two bins of the frame's own spectrum.
STEP void take_spectrum(const Plan *plan, Vector *x, Vector *spectrum) {
    Size points = plan->points, length = points;
    for (const int *radix = plan->radices; *radix; length /= *radix++) {
        if (*radix == 2) fft_pass(plan, x, length, 2);  // constants, so that its loops unroll
        if (*radix == 3) fft_pass(plan, x, length, 3);
        if (*radix == 4) fft_pass(plan, x, length, 4);
        if (*radix == 5) fft_pass(plan, x, length, 5);
    }
    for (Size k = 0; k <= points / 2; k++) {
        const Vector *a = x + 2 * plan->places[k], *b = x + 2 * plan->places[points - k];
        Complex even = {a[0] + b[0], a[1] - b[1]};
        Complex odd = rotated((Complex){a[1] + b[1], b[0] - a[0]}, plan->angles[k]);
        Complex low = PLUS(even, odd), high = MINUS(even, odd);
        spectrum[k] = low.re * low.re + low.im * low.im;
        spectrum[points - k] = high.re * high.re + high.im * high.im;
    }
    if (plan->is_magnitude) {
        float *values = (float *)spectrum, epsilon = plan->epsilon;
        for (Size i = 0; i < (points + 1) * LANES; i++) values[i] = sqrtf(values[i] + epsilon);
    }
}

// With x = m 2^e and m from 0.71 to 1.41, log x = e log 2 + 2 atanh((m - 1) / (m + 1)).
STEP Vector floored_log(Vector x, float floor) {
    const int32_t root_of_half = 0x3f3504f3, mantissa = 0x7fffff;
    Vector floors = (Vector){0} + floor;
    Bits is_low = x < floors;
    Bits bits = ((((Bits)x & ~is_low) | ((Bits)floors & is_low)) & INT32_MAX) - root_of_half;
    // GCC 8 cannot convert vectors. Adding e to the bits of 1.5 * 2^23 adds exactly e to its value.
    Vector e = (Vector)((bits >> 23) + 0x4b400000) - 0x1.8p23f;
    Vector m = (Vector)((bits & mantissa) + root_of_half), z = (m - 1) / (m + 1), zz = z * z;
    Vector series = z * (2 + zz * (2.f / 3 + zz * (2.f / 5 + zz * (2.f / 7))));
    return e * (float)M_LN2 + series + x * 0;  // the last term keeps NaN and infinity from hiding
}

STEP void store_mels(const Plan *plan, const Vector *spectrum, Vector *mels, char *out, Size rows) {
    Size bins = plan->bins;
    const float *weights = plan->weights;
    for (Size bin = 0; bin < bins; bin++) {
        Band band = plan->bands[bin];
        Vector sum = {0};
        for (Size k = 0; k < band.count; k++) sum += spectrum[band.first + k] * *weights++;
        mels[bin] = sum;
    }
    for (Size bin = 0; bin < bins; bin += LANES) {
        Vector v[LANES];
        for (int i = 0; i < LANES; i++) v[i] = floored_log(mels[bin + i], plan->floor);
        transpose(v);
        for (int lane = 0; lane < LANES && lane < rows; lane++) {
            char *place = out + (lane * bins + bin) * sizeof(float);
            Vector row = v[lane];
            if (bin + LANES <= bins) memcpy(place, &row, sizeof row);
            else memcpy(place, v + lane, (bins - bin) * sizeof(float));
        }
    }
}

// Returns 0 if memory ran out.
static TARGET int compute_rows(const Plan *plan, const Py_buffer *signal, char *out, Size rows) {
    Size span = (LANES - 1) * plan->hop + plan->width + LANES;  // what `load_frames` may read
    Vector *x = aligned_alloc(sizeof(Vector), (2 * plan->points + LANES) * sizeof(Vector));
    Vector *spectrum = aligned_alloc(sizeof(Vector), (plan->points + 1) * sizeof(Vector));
    Vector *mels = aligned_alloc(sizeof(Vector), (plan->bins + LANES) * sizeof(Vector));
    char *spare = malloc(span * sizeof(float));
    int has_memory = x && spectrum && mels && spare;
    if (has_memory) {
        memset(mels + plan->bins, 0, LANES * sizeof(Vector));
        for (Size row = 0; row < rows; row += LANES) {
            load_frames(plan, stretch(signal, row * plan->hop, span, spare), x);
            apply_window(plan, x);
            take_spectrum(plan, x, spectrum);
            store_mels(plan, spectrum, mels, out + row * plan->bins * sizeof(float), rows - row);
        }
    }
    free(x), free(spectrum), free(mels), free(spare);
    return has_memory;
}

#endif
