"""FLAC streams from three encoders: libFLAC, ffmpeg, and one here that uses what the others never write."""

import io
import subprocess

import numpy as np
import soundfile

FIXED_WEIGHTS = ([], [1], [2, -1], [3, -3, 1], [4, -6, 4, -1])


def signal(rng, frames, channels):
    """16-bit samples in stretches of many kinds, the most extreme among them."""
    time, top = np.arange(frames)[:, None], 32767
    noise = rng.normal(size=(frames, channels))
    signs = np.array([1, -1])[:channels]  # which makes the side channel as large as it can be
    tones = sum(np.sin(time * rng.uniform(0.01, 3) + rng.uniform(0, 6, channels)) for _ in range(rng.integers(1, 12)))
    kinds = [
        tones * rng.uniform(10, 9000) + noise * rng.choice([0, 1, 100]),
        tones[:, :1] * 3000 + noise * 5,
        tones * top,
        noise * 10 ** rng.uniform(0, 5),
        (tones * 20).round() * 2 ** rng.integers(1, 15),
        np.where(time // rng.integers(1, 50) % 2, 1e6, -1e6) * signs,
        np.where(rng.random(noise.shape) < 0.002, top, 0),
        np.full(noise.shape, rng.choice([0, top, -top - 1])),
    ]
    chosen = rng.integers(len(kinds), size=4)
    stretches = np.searchsorted(np.sort(rng.integers(frames, size=3)), time[:, 0])
    return np.clip(np.stack(kinds)[chosen[stretches], time[:, 0]], -top - 1, top).astype(np.int16)


def by_soundfile(rng, samples):
    file, rate = io.BytesIO(), int(rng.choice([8000, 11025, 16000, 44100, 50000, 88210]))
    soundfile.write(file, samples, rate, format="FLAC", compression_level=rng.integers(9) / 8)
    return file.getvalue()


def by_flac(rng, samples):
    block = rng.choice([16, 192, 255, 576, 1000, 1152, 4096, 4608, 16384, 65535])
    raw = f"--force-raw-format --endian=little --sign=signed --bps=16 --sample-rate=16000 --channels={samples.shape[1]}"
    options = f"-{rng.integers(9)} -b {block} -l {rng.integers(min(33, block))} -q {rng.integers(5, 16)}"
    return _piped(f"flac --totally-silent --lax {raw} {options} -r {rng.integers(16)} -c -", samples)


def by_ffmpeg(rng, samples):
    options = (
        f"-compression_level {rng.integers(13)} -ch_mode {rng.choice(['auto', 'left_side', 'right_side', 'mid_side'])}"
    )
    options += f" -frame_size {rng.choice([0, 64, 4096, 7001])} -lpc_coeff_precision {rng.integers(2, 16)}"
    return _piped(f"ffmpeg -v error -f s16le -ar 16000 -ac {samples.shape[1]} -i - {options} -f flac -", samples)


def _piped(command, samples):
    """Written to a pipe, a stream does not state its length. libsndfile needs that, so it is filled in."""
    data = subprocess.run(command.split(), input=samples.tobytes(), capture_output=True, check=True).stdout
    return data[:22] + len(samples).to_bytes(4, "big") + data[26:]


def by_hand(rng, samples, block=None, error=0):
    """Random choices wherever the format has one. `error` is added to each residual."""
    block, channels = block or int(rng.choice([32, 192, 256, 300])), samples.shape[1]
    info = _bits(block, 16) * 2 + _bits(16000, 68) + _bits(channels - 1, 3) + _bits(15, 5) + _bits(len(samples), 36)
    data = b"fLaC\x80\0\0\x22" + _bytes(info) + bytes(16)
    for number, at in enumerate(range(0, len(samples), block)):
        part = samples[at : at + block].astype(np.int64)
        left, right = part[:, 0], part[:, -1]
        side = (left - right, 17)
        layouts = {1: [(left, 16), (right, 16)], 8: [(left, 16), side], 9: [side, (right, 16)]}
        layouts = layouts | {10: [(left + right >> 1, 16), side]} if channels == 2 else {0: [(left, 16)]}
        layout = int(rng.choice(list(layouts)))
        header = b"\xff\xf8\x70" + bytes([layout << 4]) + chr(number).encode() + (len(part) - 1).to_bytes(2, "big")
        subframes = "".join(_subframe(rng, values, depth, error) for values, depth in layouts[layout])
        frame = header + crc(header, 0x107, 8) + _bytes(subframes)
        data += frame + crc(frame, 0x18005, 16)
    return data


def _subframe(rng, values, depth, error):
    wasted = max(bits for bits in range(depth) if not (values % (1 << bits)).any())
    values, depth, waste = values >> wasted, depth - wasted, _bits(1, 1) + _bits(1, wasted) if wasted else "0"
    if len(values) <= 32 or rng.random() < 0.1:
        return _bits(1, 7) + waste + "".join(_bits(value, depth) for value in values)
    if rng.integers(2):
        order = int(rng.integers(5))
        kind, weights, shift, described = 8 + order, FIXED_WEIGHTS[order], 0, ""
    else:
        order, precision = int(rng.integers(1, 33)), int(rng.integers(1, 16))
        shift = int(rng.integers(max(precision - 4, 0), 16))
        kind, weights = 31 + order, rng.integers(-1 << precision - 1, 1 << precision - 1, order)
        described = _bits(precision - 1, 4) + _bits(shift, 5) + "".join(_bits(w, precision) for w in weights)
    sums = np.convolve(values, [0, *weights])[: len(values)]
    residuals = values - (sums >> shift) + error
    split = max(n for n in range(rng.integers(1, 5)) if not len(values) % (1 << n) and len(values) >> n >= order)
    partitions = np.split(residuals, 1 << split)
    coded = "".join(_partition(rng, part) for part in [partitions[0][order:], *partitions[1:]])
    warm_up = "".join(_bits(value, depth) for value in values[:order])
    return _bits(kind, 7) + waste + warm_up + described + "01" + _bits(split, 4) + coded


def _partition(rng, residuals):
    folded = (residuals << 1 ^ residuals >> 63).tolist()
    width = max(folded, default=0).bit_length()
    if rng.random() < 0.3:  # the escape to plain values
        return "11111" + _bits(width, 5) + "".join(_bits(value, width) for value in residuals)
    low = int(np.clip(width + rng.choice([-8, -4, -3, -2, 0, 9]), 0, 30))
    return _bits(low, 5) + "".join("0" * (value >> low) + "1" + _bits(value, low) for value in folded)


def _bits(value, count):
    return f"{int(value) % (1 << count):0{count}b}" if count else ""


def _bytes(bits):
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8, "big")


def crc(data, polynomial, width):
    rest = 0
    for byte in data:
        rest ^= byte << width - 8
        for _ in range(8):
            rest = rest << 1 ^ polynomial if rest >> width - 1 else rest << 1
    return rest.to_bytes(width // 8, "big")
