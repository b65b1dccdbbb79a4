"""A small character CTC model, and the set-up that the training examples share."""

import os
import string

import torch
import torch.distributed as dist
from torch import nn

ALPHABET = "_ '" + string.ascii_lowercase  # the blank comes first


def start_rank():
    """Join the process group that torchrun describes, with NCCL if each rank has a GPU. Returns the device."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    store, rank, world_size = next(dist.rendezvous("env://"))
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        # torchrun keeps its store over a restart, with the dead ranks' addresses in it.
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size)
    return device


class Recogniser(nn.Module):
    def __init__(self, bins=80, width=128):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(bins, width, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv1d(width, width, 5, padding=2),
            nn.GELU(),
            nn.Conv1d(width, len(ALPHABET), 1),
        )

    def scores(self, features, lengths):
        real = torch.arange(features.shape[1], device=features.device) < lengths.to(features.device)[:, None]
        inputs = (features + 4) / 4 * real[..., None]
        return self.layers(inputs.transpose(1, 2)).log_softmax(1), (lengths + 1) // 2

    def forward(self, features, lengths, texts):
        """The CTC loss, summed over the batch."""
        scores, lengths = self.scores(features, lengths)
        targets = [torch.tensor([ALPHABET.index(c) for c in clean(text)], dtype=torch.long) for text in texts]
        sizes = torch.tensor([len(target) for target in targets])
        flat = torch.cat(targets).to(features.device)
        return nn.functional.ctc_loss(
            scores.permute(2, 0, 1), flat, lengths, sizes, reduction="sum", zero_infinity=True
        )

    def transcribe(self, features, lengths):
        scores, lengths = self.scores(features, lengths)
        paths = (best[:length].unique_consecutive().tolist() for best, length in zip(scores.argmax(1), lengths))
        return ["".join(ALPHABET[at] for at in path if at) for path in paths]


def clean(text):
    return "".join(c for c in text.lower() if c in ALPHABET[1:])


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for at, a in enumerate(first, 1):
        above, row = row, [at]
        for column, b in enumerate(second):
            row.append(min(above[column] + (a != b), above[column + 1] + 1, row[column] + 1))
    return row[-1]
