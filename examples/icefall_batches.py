"""A loop in the shape of an icefall recipe's, on icefall's batches. It needs neither k2 nor Lhotse.

python examples/icefall_batches.py shards/train
torchrun --nproc-per-node 2 examples/icefall_batches.py shards/train
"""

import argparse
import os

import torch
import torch.distributed as dist

import streamload
from streamload.integrations.icefall import icefall_batch


def summed_loss(model, batch):
    supervisions = batch["supervisions"]
    tokens = [[byte + 1 for byte in text.encode()] for text in supervisions["text"]]
    targets = torch.tensor([token for row in tokens for token in row], dtype=torch.int64)
    lengths = supervisions["num_frames"], torch.tensor([len(row) for row in tokens])
    scores = model(batch["inputs"]).log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(scores, targets, *lengths, reduction="sum", zero_infinity=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--max-duration", type=float, default=100)
    args = parser.parse_args(arguments)

    dataset = streamload.ShardDataset(
        args.shards,
        max_duration=args.max_duration,
        features=streamload.Fbank(),
        batch_transforms=[streamload.SpecAugment(p=0.9), icefall_batch],
    )
    train_dl = streamload.lockstep(streamload.Loader(dataset, num_workers=2))

    model = torch.nn.Sequential(torch.nn.LayerNorm(80), torch.nn.Linear(80, 257))
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for batch in train_dl.worst_batches().values():  # run out of memory now, if at all
        summed_loss(model, batch).backward()
        optimizer.zero_grad()

    for epoch in range(1, args.epochs + 1):
        train_dl.set_epoch(epoch - 1)
        summed, cuts, frames = torch.zeros(()), 0, 0
        for batch in train_dl:
            loss = summed_loss(model, batch) * (not batch["filler"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            summed += loss.detach()
            cuts, frames = cuts + batch["totals"]["items"], frames + batch["totals"]["features_lens"]
        if dist.is_initialized():
            dist.all_reduce(summed)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"epoch {epoch}: {cuts} cuts, loss {summed / frames:.4f} per frame")
    return model


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
