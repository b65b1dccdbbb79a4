"""Fine-tune Whisper with Hugging Face's Seq2SeqTrainer. Needs streamload's transformers extra.

torchrun --nproc-per-node 2 examples/finetune_whisper.py shards/train shards/dev

With --concat, a row holds up to 30 s of a recording's segments with their pauses, and half of the rows are prompted
with the text before them. Such sets come from `streamload index` or `convert --whole-recordings`. Add --group-by
speaker to join single utterances end to end, in sets that were written with that flag too.

Run it again to resume from its last checkpoint. At the end it transcribes the dev set's rows.
"""

import argparse
import functools
from pathlib import Path

import torch
from transformers import Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor
from transformers.trainer_utils import get_last_checkpoint

import streamload
from streamload.integrations.transformers import Seq2SeqTrainer

RATE = 16000
TICK = 0.02  # seconds from one timestamp token to the next
MOST_TOKENS = 448  # in the decoder, of which the previous text may take half


def timed_tokens(tokenizer, segments):
    """Such as <|0.00|> Good morning.<|1.20|><|2.46|> How are you?<|3.30|>"""
    time_zero, tokens, end = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1, [], 0
    for segment in segments:
        if text := segment["text"].strip():
            start = max(round(segment["start"] / TICK), end)  # Whisper's times never go back, even in an overlap
            end = max(round(segment["end"] / TICK), start)
            tokens += [time_zero + start, *tokenizer.encode(" " + text, add_special_tokens=False), time_zero + end]
    return tokens


def tokenise(tokenizer, prompt_share, row, rng):
    """Runs in the workers. The model reads the previous text and the start token, and learns all that follows."""
    segments = row.get("segments") or [{"start": 0, "end": len(row["audio"]) / RATE, "text": row["text"]}]
    target = [*tokenizer.prefix_tokens, *timed_tokens(tokenizer, segments), tokenizer.eos_token_id]
    if len(target) > MOST_TOKENS:
        return None  # the row is left out
    prompt, room = [], min(MOST_TOKENS // 2, MOST_TOKENS - len(target))
    if row["meta"].get("previous_text") and room > 1 and rng.random() < prompt_share:
        start_of_previous, *previous = tokenizer.get_prompt_ids(row["meta"]["previous_text"])
        prompt = [start_of_previous, *previous[-(room - 1) :]]
    labels = [-100] * len(prompt) + target[1:]
    return row | {"inputs": torch.tensor(prompt + target[:-1]), "labels": torch.tensor(labels)}


def make_dataset(shards, processor, batch_size, prompt_share, **options):
    return streamload.ShardDataset(
        shards,
        batch_size=batch_size,
        sample_rate=RATE,
        features=streamload.Mel.whisper(processor.feature_extractor.feature_size),
        pad_to=30,  # the encoder takes exactly 30 s
        max_sample_duration=30,
        transforms=[functools.partial(tokenise, processor.tokenizer, prompt_share)],
        padding={"labels": -100},
        **options,
    )


def collate(batch):
    """Whisper wants its features as (batch, bins, time)."""
    return {"input_features": batch["features"].mT, "decoder_input_ids": batch["inputs"], "labels": batch["labels"]}


def load_model(name, language):
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), WhisperProcessor.from_pretrained(name)
    # Labels and decoding must begin with the same tokens.
    processor.tokenizer.set_prefix_tokens(predict_timestamps=True)
    model.generation_config.return_timestamps = True
    if model.generation_config.is_multilingual:
        processor.tokenizer.set_prefix_tokens(language=language, task="transcribe")
        model.generation_config.language, model.generation_config.task = language, "transcribe"
    return model, processor


def write_transcripts(path, tokenizer, names, rows):
    rows = [row[row != -100] for row in rows]  # the Trainer pads with -100
    texts = [tokenizer.decode(row, skip_special_tokens=True, decode_with_timestamps=True) for row in rows]
    lines = sorted(f"{name} {' '.join(text.split())}\n" for name, text in zip(names, texts))
    path.write_text("".join(lines), encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--concat", action="store_const", const=30, help="join samples into rows of up to 30 s")
    parser.add_argument("--group-by", metavar="LABEL", help="join utterances that share this label, such as speaker")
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
    joining = {"concat": args.concat, "group_by": args.group_by}
    trainer = Seq2SeqTrainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=make_dataset(args.train, processor, args.batch_size, prompt_share=0.5, **joining),
        eval_dataset=make_dataset(args.dev, processor, args.batch_size, prompt_share=0, shuffle=False, **joining),
        processing_class=processor,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out) if args.out.exists() else None)
    trainer.save_model()

    result = trainer.predict(trainer.eval_dataset)
    if trainer.is_world_process_zero():
        write_transcripts(args.out / "dev.txt", processor.tokenizer, result.ids, result.predictions)
        write_transcripts(args.out / "references.txt", processor.tokenizer, result.ids, result.label_ids)
    return trainer


if __name__ == "__main__":
    main().accelerator.end_training()
