"""Fine-tune wav2vec 2.0 with Accelerate. Needs the accelerate and transformers packages.

accelerate launch examples/finetune_accelerate.py shards/train

Run it again to resume from its last checkpoint.
"""

import argparse
import functools
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import send_to_device
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor, get_linear_schedule_with_warmup

import streamload


def prepare_sample(processor, sample, rng):
    """Runs in the workers. The model wants each clip normalised by itself, so this comes before padding."""
    audio = processor.feature_extractor(sample["audio"], sampling_rate=sample["sample_rate"]).input_values[0]
    labels = processor.tokenizer(sample["text"].upper()).input_ids
    return sample | {"audio": audio, "labels": torch.tensor(labels, dtype=torch.int64)}


def make_loader(shards, processor, max_duration):
    dataset = streamload.ShardDataset(
        shards,
        max_duration=max_duration,
        sample_rate=processor.feature_extractor.sampling_rate,
        min_sample_duration=0.3,  # the model's time masks are 0.2 s long
        transforms=[functools.partial(prepare_sample, processor)],
    )
    return streamload.Loader(dataset, num_workers=2)


def model_inputs(batch, processor):
    def real(name):
        return torch.arange(batch[name].shape[1]) < batch[f"{name}_lens"][:, None]

    inputs = {"input_values": batch["audio"], "labels": batch["labels"].masked_fill(~real("labels"), -100)}
    if processor.feature_extractor.return_attention_mask:  # the base models were trained on zero padding, unmasked
        inputs["attention_mask"] = real("audio").long()
    return inputs


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--out", type=Path, default="exp/wav2vec2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-duration", type=float, default=60)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    args = parser.parse_args(arguments)

    accelerator = Accelerator(
        step_scheduler_with_optimizer=False,  # by default, scheduler.step() takes one step for each rank
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],  # for LayerDrop
    )
    processor = Wav2Vec2Processor.from_pretrained(args.model)
    model = Wav2Vec2ForCTC.from_pretrained(args.model, ctc_loss_reduction="sum", ctc_zero_infinity=True)
    model.freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    loader = streamload.lockstep(make_loader(args.shards, processor, args.max_duration))
    steps = sum(loader.num_batches(epoch) for epoch in range(args.epochs))  # epochs differ by a step or two
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(loader)
    checkpoint = args.out / "checkpoint"
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    model.train()
    for epoch in range(loader.epoch, args.epochs):
        summed, clips, tokens = torch.zeros((), device=accelerator.device), 0, 0
        for step, batch in enumerate(loader, 1):
            loss = model(**send_to_device(model_inputs(batch, processor), accelerator.device)).loss
            loss = loss * (not batch["filler"])
            # DDP averages over ranks, so this is the mean over all ranks' real tokens.
            accelerator.backward(loss * accelerator.num_processes / max(batch["totals"]["labels_lens"], 1))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            summed += loss.detach()
            clips, tokens = clips + batch["totals"]["items"], tokens + batch["totals"]["labels_lens"]
            if step % args.save_every == 0:
                accelerator.save_state(checkpoint)
        accelerator.save_state(checkpoint)
        mean = accelerator.reduce(summed, "sum") / max(tokens, 1)
        accelerator.print(f"epoch {epoch}: {clips} clips, loss {mean:.4f} per token")

    model = accelerator.unwrap_model(model)
    if accelerator.is_main_process:
        model.save_pretrained(args.out)
        processor.save_pretrained(args.out)
    return model


if __name__ == "__main__":
    main()
    Accelerator().end_training()
