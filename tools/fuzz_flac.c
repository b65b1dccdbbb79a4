// The harness that fuzz_flac.py builds. An input is a request of six bytes, then a FLAC stream.

#define WITHOUT_PYTHON
#include "../streamload/audio/codecs/flac_kernel.c"

enum { REQUEST_BYTES = 6 };

// Nearly every change to a frame's header would otherwise end at its CRC.
static void mend_headers(uint8_t *data, size_t size, uint32_t channels) {
    for (size_t start = 0; start + 1 < size; start++) {
        if (data[start] != 0xff || data[start + 1] != 0xf8) continue;
        Reader in = {.data = data, .size = size, .at = 8 * start};
        Frame frame = {0};
        read_frame_header(&in, channels, &frame);
        if (!frame.length || has_ended(&in)) continue;
        uint32_t crc = 0;
        for (size_t at = start; at < in.at / 8 - 1; at++) {
            crc ^= data[at];
            for (int bit = 0; bit < 8; bit++) crc = crc & 128 ? crc << 1 ^ 0x107 : crc << 1;
        }
        data[in.at / 8 - 1] = crc;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < REQUEST_BYTES) return 0;
    uint32_t channels = input[0] % 4;
    uint64_t start = (uint64_t)(input[1] << 8 | input[2]) << input[3] % 48;
    size_t count = input[4] << 8 | input[5], out_size = count * channels * sizeof(float);

    // Each buffer has exactly its size, so that the sanitizer sees any step beyond it.
    size -= REQUEST_BYTES;
    uint8_t *data = memcpy(malloc(size), input + REQUEST_BYTES, size);
    if (input[0] < 128) mend_headers(data, size, channels);
    float *portable = calloc(out_size, 1), *fast = calloc(out_size, 1);
    Reader in = {.data = data, .size = size};
    bool is_done = decode(in, channels, start, portable, count);
    in.uses_avx2 = HAS_AVX2;
    if (decode(in, channels, start, fast, count) != is_done) abort();
    if (memcmp(portable, fast, out_size)) abort();
    free(data), free(portable), free(fast);
    return 0;
}
