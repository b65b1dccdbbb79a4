"""Train a small denoiser on noisy and clean pairs, with DDP.

python examples/train_enhancement.py prepare SPEECH_FOLDER SHARDS
torchrun --standalone --nproc-per-node 2 examples/train_enhancement.py train SHARDS

`prepare` cuts pairs from a folder of 16 kHz speech. The last recording is kept for validation.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.distributed as dist
from ctc_model import start_rank
from torch.nn.parallel import DistributedDataParallel

import streamload
from streamload import Array, Audio

RATE, FFT, HOP = 16000, 512, 160


def pairs(paths, count, seed):
    """Each sample has three fields: the mixture, its clean target, and a label for each frame."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        speech = soundfile.read(paths[number % len(paths)], dtype="float32")[0]
        frames = min(rng.integers(100, 300), len(speech) // HOP)
        clean = speech[rng.integers(len(speech) - frames * HOP + 1) :][: frames * HOP]
        noise = np.convolve(rng.normal(size=len(clean)), rng.normal(size=8), "same")
        snr_db = rng.uniform(-5, 10)
        noisy = clean + noise * clean.std() / noise.std() / 10 ** (snr_db / 20)
        loudness = clean.reshape(frames, HOP).std(axis=1)
        yield {
            "id": f"pair{number}",
            "snr_db": snr_db,
            "audio": Audio(noisy, rate=RATE),
            "clean": Audio(clean, rate=RATE),
            "is_speech": Array(loudness > 0.1 * loudness.max(), rate=RATE / HOP),
        }


def prepare(args):
    paths = sorted(path for path in args.speech.iterdir() if path.suffix in (".wav", ".flac"))
    streamload.convert(pairs(paths[:-1], args.pairs, 0), args.shards / "train", audio="flac")
    streamload.convert(pairs(paths[-1:], args.pairs // 10, 1), args.shards / "valid", audio="flac")


class Denoiser(torch.nn.Module):
    """Predicts a mask over the spectrum, and whether each frame holds speech."""

    def __init__(self, bins=FFT // 2 + 1, width=128):
        super().__init__()
        self.register_buffer("window", torch.hann_window(FFT))
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(bins, width, 3, padding=1),
            torch.nn.ReLU(),
            torch.nn.Conv1d(width, bins + 1, 3, padding=1),
        )

    def forward(self, noisy, lengths):
        spectrum = torch.stft(noisy, FFT, HOP, window=self.window, return_complex=True)
        level = (spectrum.abs() + 1e-4).log()
        real = within(lengths // HOP, level.shape[2])[:, None]
        mean = (level * real).sum(dim=2, keepdim=True) / real.sum(dim=2, keepdim=True)
        outputs = self.layers((level - mean) * real)
        masked = spectrum * outputs[:, 1:].sigmoid()
        return torch.istft(masked, FFT, HOP, window=self.window, length=noisy.shape[1]), outputs[:, 0]


def within(lengths, width):
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def error_db(estimate, clean, lengths):
    """For each sample, the power of what is wrong against that of the clean speech."""
    wrong = (estimate - clean) * within(lengths, clean.shape[1])
    return 10 * (wrong.square().sum(dim=1) / (clean.square().sum(dim=1) + 1e-8) + 1e-8).log10()


def to_device(batch, device):
    return {key: value.to(device) for key, value in batch.items() if torch.is_tensor(value)}


@torch.no_grad()
def validate(model, loader, device):
    """The mean error of the mixtures, and that of the model's estimates."""
    sums = torch.zeros(3, device=device)
    for batch in (to_device(batch, device) for batch in loader):
        noisy, clean, lengths = batch["audio"], batch["clean"], batch["audio_lens"]
        errors = [error_db(audio, clean, lengths).sum() for audio in (noisy, model(noisy, lengths)[0])]
        sums += torch.tensor([*errors, len(noisy)], device=device)
    dist.all_reduce(sums)
    return (sums[:2] / sums[2]).tolist()


def train(args):
    device = start_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(Denoiser().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    # Gain changes the mixture and its target alike. Validation does not read the frame labels.
    training = streamload.ShardDataset(args.shards / "train", max_duration=16, transforms=[streamload.Gain()])
    validation = streamload.ShardDataset(args.shards / "valid", max_duration=16, shuffle=False, load=["audio", "clean"])
    loader, valid = streamload.Loader(training), streamload.Loader(validation)

    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        with streamload.join(model, optimizer):
            for batch in (to_device(batch, device) for batch in loader):
                estimate, speech_logits = model(batch["audio"], batch["audio_lens"])
                labels = batch["is_speech"]
                real = within(batch["is_speech_lens"], labels.shape[1])
                detection = torch.nn.functional.binary_cross_entropy_with_logits(
                    speech_logits[:, : labels.shape[1]][real], labels[real].float()
                )
                optimizer.zero_grad()
                (error_db(estimate, batch["clean"], batch["audio_lens"]).mean() + detection).backward()
                optimizer.step()
        before, after = validate(model.module, valid, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: error {after:.1f} dB, against the mixtures' {before:.1f} dB", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    preparing, training = commands.add_parser("prepare"), commands.add_parser("train")
    preparing.add_argument("speech", type=Path)
    preparing.add_argument("--pairs", type=int, default=600)
    training.add_argument("--epochs", type=int, default=3)
    for command, function in ((preparing, prepare), (training, train)):
        command.add_argument("shards", type=Path)
        command.set_defaults(function=function)
    args = parser.parse_args()
    args.function(args)
