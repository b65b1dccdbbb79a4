"""Training that survives restarts, on any number of ranks.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/train_resumable.py TRAIN RUN_FOLDER
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from ctc_model import Recogniser, start_rank
from torch.nn.parallel import DistributedDataParallel

import streamload


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("run", type=Path, help="a folder that all nodes share, for the checkpoint and the logs of ids")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--max-duration", type=float, default=40)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    device = start_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(Recogniser().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    dataset = streamload.ShardDataset(args.train, max_duration=args.max_duration, features=streamload.Fbank())
    loader = streamload.lockstep(streamload.Loader(dataset, args.workers, pin_memory=device.type == "cuda"))

    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    checkpoint, step = args.run / "checkpoint.pt", 0
    args.run.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    def save():
        if dist.get_rank() == 0:  # thanks to lockstep, rank 0 runs every step
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)

    with open(args.run / f"ids-from-{step}-rank-{dist.get_rank()}.jsonl", "w", buffering=1) as log:
        while (epoch := loader.epoch) < args.epochs:
            for batch in loader:
                step += 1
                seen = [] if batch["filler"] else batch["id"]
                print(json.dumps({"epoch": epoch, "step": step, "ids": seen, "pid": os.getpid()}), file=log)

                # DDP averages over ranks. This weight makes that the mean over the step's real samples.
                weight = 0.0 if batch["filler"] else dist.get_world_size() / max(batch["totals"]["items"], 1)
                loss = model(batch["features"].to(device), batch["features_lens"], batch["text"]) * weight
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimizer.step()
                if step % args.save_every == 0:
                    save()
            save()
            if dist.get_rank() == 0:
                print(f"epoch {epoch} ended at step {step}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
