"""Train a small CTC model with a stock Lightning Trainer.

python examples/train_lightning.py shards/train shards/dev --devices 2

Run it again to resume from its last checkpoint, in the middle of an epoch or at its end.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import streamload
from streamload.integrations.lightning import DataModule


def tokenise(sample, rng):
    """UTF-8 bytes, counted from 1 to leave room for the blank. They arrive as `tokens` and `tokens_lens`."""
    return sample | {"tokens": torch.tensor(list(sample["text"].encode()), dtype=torch.int64) + 1}


class Recogniser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.LayerNorm(80), torch.nn.Linear(80, 128), torch.nn.ReLU(), torch.nn.Linear(128, 257)
        )

    def loss(self, batch):
        """Averaged over ranks, as gradients and `sync_dist` are, this is the mean over the step's real items."""
        scores = self.layers(batch["features"]).log_softmax(-1).transpose(0, 1)
        lengths = batch["features_lens"], batch["tokens_lens"]
        summed = torch.nn.functional.ctc_loss(scores, batch["tokens"], *lengths, reduction="sum", zero_infinity=True)
        return summed * (0 if batch["filler"] else self.trainer.world_size / batch["totals"]["items"])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss, sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=batch["totals"]["items"], sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--out", type=Path, default="exp/lightning")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--max-duration", type=float, default=100)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    args = parser.parse_args(arguments)

    options = {"max_duration": args.max_duration, "features": streamload.Fbank(), "transforms": [tokenise]}
    train = streamload.ShardDataset(args.train, batch_transforms=[streamload.SpecAugment()], **options)
    val = streamload.ShardDataset(args.val, shuffle=False, **options)
    data = DataModule(streamload.Loader(train, num_workers=2), streamload.Loader(val))

    saver = ModelCheckpoint(args.out, "latest", every_n_train_steps=args.save_every, enable_version_counter=False)
    trainer = lightning.Trainer(devices=args.devices, max_epochs=args.epochs, callbacks=[saver], logger=False)
    latest = args.out / "latest.ckpt"
    trainer.fit(Recogniser(), datamodule=data, ckpt_path=latest if latest.exists() else None)
    trainer.save_checkpoint(latest)
    return trainer


if __name__ == "__main__":
    main()
