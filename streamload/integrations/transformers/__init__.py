"""Hugging Face's `Trainer` and `Seq2SeqTrainer`, for a `ShardDataset`."""

from streamload.integrations.transformers.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
