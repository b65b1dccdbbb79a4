"""Train a CTC model with DDP: torchrun --standalone --nproc-per-node 2 examples/train_ctc.py TRAIN VALID."""

import argparse

import torch
import torch.distributed as dist
from ctc_model import Recogniser, clean, edit_distance, start_rank
from torch.nn.parallel import DistributedDataParallel

import streamload


@torch.no_grad()
def error_rate(model, loader, device):
    """Ranks may have different numbers of batches, so the only collective comes after the loop."""
    counts = torch.zeros(2, device=device)
    for batch in loader:
        for guess, text in zip(model.transcribe(batch["features"].to(device), batch["features_lens"]), batch["text"]):
            counts += torch.tensor([edit_distance(guess, clean(text)), len(clean(text))], device=device)
    dist.all_reduce(counts)
    return float(counts[0] / counts[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--max-duration", type=float, default=40)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    device = start_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(Recogniser().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)

    options = {"max_duration": args.max_duration, "features": streamload.Fbank()}
    pin = device.type == "cuda"
    train = streamload.Loader(streamload.ShardDataset(args.train, **options), args.workers, pin_memory=pin)
    valid = streamload.Loader(streamload.ShardDataset(args.valid, shuffle=False, **options), args.workers)

    def report(when):
        rate = error_rate(model.module, valid, device)
        if dist.get_rank() == 0:
            print(f"{when}: character error rate {rate:.1%}", flush=True)

    report("before training")
    for epoch in range(args.epochs):
        train.set_epoch(epoch)
        with streamload.join(model, optimizer, scheduler):
            for batch in train:
                features = batch["features"].to(device, non_blocking=True)
                loss = model(features, batch["features_lens"], batch["text"]) / len(batch["id"])
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimizer.step()
                scheduler.step()
        report(f"epoch {epoch}, {train.stats()['batches']} steps")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
