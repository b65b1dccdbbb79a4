"""Fine-tune Whisper with Hugging Face's Seq2SeqTrainer. Needs streamload's transformers extra.

torchrun --nproc-per-node 2 examples/finetune_whisper.py shards/train shards/dev

Run it again to resume from its last checkpoint. At the end it transcribes the dev set.
"""

import argparse
import functools
from pathlib import Path

import torch
from transformers import Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor
from transformers.trainer_utils import get_last_checkpoint

import streamload
from streamload.integrations.transformers import Seq2SeqTrainer


def tokenise(tokenizer, sample, rng):
    """Runs in the workers. The model puts the start token before the labels itself."""
    labels = tokenizer(sample["text"]).input_ids[1:]
    return sample | {"labels": torch.tensor(labels, dtype=torch.int64)}


def make_dataset(shards, processor, batch_size, **options):
    return streamload.ShardDataset(
        shards,
        batch_size=batch_size,
        sample_rate=16000,
        features=streamload.Mel.whisper(processor.feature_extractor.feature_size),
        pad_to=30,  # the encoder takes exactly 30 s
        max_sample_duration=30,
        transforms=[functools.partial(tokenise, processor.tokenizer)],
        **options,
    )


def collate(batch):
    """Whisper wants its features as (batch, bins, time), and labels padded with -100."""
    is_padding = torch.arange(batch["labels"].shape[1]) >= batch["labels_lens"][:, None]
    return {"input_features": batch["features"].mT, "labels": batch["labels"].masked_fill(is_padding, -100)}


def load_model(name, language):
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
    if model.generation_config.is_multilingual:  # labels and decoding must begin with the same prompt
        processor.tokenizer.set_prefix_tokens(language=language, task="transcribe")
        model.generation_config.language, model.generation_config.task = language, "transcribe"
    return model, processor


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--out", type=Path, default="exp/whisper")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--batch-size", type=int, default=16, help="on each rank")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    args = parser.parse_args(arguments)

    settings = Seq2SeqTrainingArguments(
        str(args.out),
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_steps=args.save_every,
        save_total_limit=2,
        predict_with_generate=True,
        dataloader_num_workers=2,
        use_cpu=not torch.accelerator.is_available(),  # without it, CPU ranks would not find each other
    )
    model, processor = load_model(args.model, args.language)
    trainer = Seq2SeqTrainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=make_dataset(args.train, processor, args.batch_size),
        eval_dataset=make_dataset(args.dev, processor, args.batch_size, shuffle=False),
        processing_class=processor,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out) if args.out.exists() else None)
    trainer.save_model()

    result = trainer.predict(trainer.eval_dataset)
    if trainer.is_world_process_zero():
        rows = [row[row != -100] for row in result.predictions]  # the Trainer pads with -100
        texts = processor.batch_decode(rows, skip_special_tokens=True)
        lines = sorted(f"{name} {' '.join(text.split())}\n" for name, text in zip(result.ids, texts))
        (args.out / "dev.txt").write_text("".join(lines), encoding="utf-8")
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
