"""Write a small artificial corpus, with no download: python examples/make_corpus.py OUT [COUNT].

Each letter is a buzz with two formants of its own, spoken by a random voice at a random pace, in noise.
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000
LETTERS = "abcdefghijkl"
FORMANTS = {letter: (350 + 220 * (at % 3), 1300 + 550 * (at // 3)) for at, letter in enumerate(LETTERS)}


def speak(text, rng):
    pitch, pieces = rng.uniform(100, 200), []
    harmonics = pitch * np.arange(1, int(3600 / pitch))
    for letter in text:
        time = np.arange(int(RATE * rng.uniform(0.08, 0.16))) / RATE
        levels = sum(np.exp(-(((harmonics - formant) / 130) ** 2)) for formant in FORMANTS.get(letter, (1e6,)))
        pieces.append(np.hanning(len(time)) * (np.sin(2 * np.pi * np.outer(time, harmonics), dtype="f4") @ levels))
    audio = np.concatenate(pieces) * rng.uniform(0.05, 0.2)
    return audio + rng.normal(0, 0.01, len(audio))


def main(out, count):
    rng = np.random.default_rng(0)
    (out / "audio").mkdir(parents=True, exist_ok=True)
    for split, size in (("train", count), ("valid", max(count // 10, 1))):
        with open(out / f"{split}.jsonl", "w") as manifest:
            for number in range(size):
                words = ["".join(rng.choice(list(LETTERS), rng.integers(2, 6))) for _ in range(rng.integers(1, 9))]
                name, text = f"{split}-{number:05d}", " ".join(words)
                soundfile.write(out / "audio" / f"{name}.flac", speak(text, rng), RATE)
                print(json.dumps({"id": name, "audio_filepath": f"audio/{name}.flac", "text": text}), file=manifest)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1500)
