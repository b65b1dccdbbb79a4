"""Transcribe a shard set with wav2vec 2.0, and keep the samples that it is sure of. Needs the transformers package.

    python examples/pseudo_label.py shards/unlabelled shards/pseudo

The first step writes OUT/all, and goes on where it was if it is killed. The second writes OUT/confident. Neither
copies audio. For several GPUs, run one process with `--part I N` on each, and then one with `--finish`.
"""

import argparse
import functools
from pathlib import Path

import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import streamload

RATE = 16000


@torch.inference_mode()
def transcribe(model, processor, batch):
    """The model was trained without an attention mask, so padding would change its output. Each clip goes in alone."""
    labels = []
    for audio, length, text in zip(batch["audio"], batch["audio_lens"], batch["text"]):
        inputs = processor(audio[:length].numpy(), sampling_rate=RATE, return_tensors="pt").input_values
        probabilities, tokens = model(inputs.to(model.device)).logits[0].softmax(-1).max(-1)
        spoken = probabilities[tokens != model.config.pad_token_id]  # CTC's blanks would flatter any clip
        confidence = spoken.mean().item() if len(spoken) else 0.0
        labels.append({"text": processor.decode(tokens), "confidence": confidence, "earlier_text": text or None})
    return labels


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--min-confidence", type=float, default=0.95)
    parser.add_argument("--part", type=int, nargs=2, metavar=("I", "N"))
    parser.add_argument("--finish", action="store_true")
    args = parser.parse_args(arguments)

    model = Wav2Vec2ForCTC.from_pretrained(args.model).eval().to("cuda" if torch.cuda.is_available() else "cpu")
    compute = functools.partial(transcribe, model, Wav2Vec2Processor.from_pretrained(args.model))
    options = {"load": "audio", "sample_rate": RATE, "channel": "mix", "part": args.part, "finish": args.finish}
    if not (args.out / "all/manifest.json").exists():
        streamload.add_fields(args.shards, args.out / "all", compute, **options, progress=True)
    if args.part:
        return

    def if_confident(sample):
        return sample if sample["meta"]["confidence"] >= args.min_confidence else None

    kept = streamload.relabel(args.out / "all", args.out / "confident", if_confident, overwrite=True)
    print(f"kept {kept.samples} of {len(streamload.ShardSet(args.out / 'all'))} samples")


if __name__ == "__main__":
    main()
