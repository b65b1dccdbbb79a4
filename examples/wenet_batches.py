"""A loop in the shape of WeNet's, on WeNet's batches. It does not need WeNet.

python examples/wenet_batches.py shards/train
torchrun --nproc-per-node 2 examples/wenet_batches.py shards/train
"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist

import streamload
from streamload.integrations.wenet import WenetBatch


class ByteTokenizer:
    """In a recipe, this is WeNet's own tokenizer."""

    def tokenize(self, line):
        tokens = list(line.encode())
        return tokens, [token + 1 for token in tokens]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.LayerNorm(80), torch.nn.Linear(80, 257))

    def forward(self, batch):
        scores = self.layers(batch["feats"]).log_softmax(-1).transpose(0, 1)
        lengths = batch["feats_lengths"], batch["target_lengths"]
        summed = torch.nn.functional.ctc_loss(scores, batch["target"], *lengths, reduction="sum", zero_infinity=True)
        return {"loss": summed / len(batch["keys"])}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--max-duration", type=float, default=120)
    parser.add_argument("--accum-grad", type=int, default=2)
    args = parser.parse_args(arguments)

    dataset = streamload.ShardDataset(
        args.shards,
        max_duration=args.max_duration,
        features=streamload.Fbank.kaldi(),
        transforms=[streamload.SpeedPerturb()],
        batch_transforms=[
            streamload.SpecAugment(freq_width=10, time_masks=2, time_width=50),
            WenetBatch(ByteTokenizer()),
        ],
    )
    loader = streamload.lockstep(streamload.Loader(dataset, num_workers=2))

    model = Model()
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        summed, utterances = torch.zeros(()), 0
        for batch_idx, batch in enumerate(loader):
            update = (batch_idx + 1) % args.accum_grad == 0
            with model.no_sync() if dist.is_initialized() and not update else contextlib.nullcontext():
                loss = model(batch)["loss"] * (not batch["filler"])
                (loss / args.accum_grad).backward()
            if update:
                optimizer.step()
                optimizer.zero_grad()
            summed += loss.detach() * len(batch["keys"])
            utterances += batch["totals"]["items"]
        if dist.is_initialized():
            dist.all_reduce(summed)
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"epoch {epoch}: {utterances} utterances, loss {summed / utterances:.4f} per utterance")
    return model


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
