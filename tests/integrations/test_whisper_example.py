import runpy

import numpy as np
import pytest
import transformers as hf
from support.sets import RATE, ROOT, lengths, make_shards, signal
from tokenizers.pre_tokenizers import ByteLevel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DURATIONS = lengths(5, 0.3, 1.0)
NAMES = [f"utt{number:04d}" for number in range(len(DURATIONS))]
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "finetune_whisper.py"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("whisper"), [*DURATIONS, 30.5])  # the last is too long


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random multilingual Whisper, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *PROMPT])}
    end, start, english, transcribe, no_timestamps = range(256, len(vocabulary))
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=PROMPT)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)

    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    hf.set_seed(0)
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=len(vocabulary), d_model=8, **sizes | tokens)
    )
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=8,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
    )
    model.save_pretrained(folder)
    return folder


def test_the_model_gets_what_its_own_processor_would_give_it(example, corpus, tiny):
    _, processor = example["load_model"](tiny, "en")
    (batch,) = example["make_dataset"](corpus, processor, len(NAMES))
    inputs = example["collate"](batch)
    assert sorted(batch["id"]) == NAMES
    clips = [signal(name, DURATIONS[NAMES.index(name)]) for name in batch["id"]]
    expected = processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="np").input_features
    assert np.allclose(inputs["input_features"], expected, atol=1e-3)
    for labels, text in zip(inputs["labels"], batch["text"]):
        assert processor.tokenizer.decode(labels[labels != -100]) == "".join([*PROMPT[1:], text, "<|endoftext|>"])


def test_it_learns_resumes_and_transcribes(example, corpus, tiny, tmp_path):
    arguments = [corpus, corpus, "--model", tiny, "--out", tmp_path, "--batch-size", 3, "--lr", 0.03, "--epochs"]
    first, second = (example["main"]([*map(str, arguments), epochs]).state for epochs in "12")
    assert (first.epoch, second.epoch) == (1, 2)
    losses = [[entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry] for state in (first, second)]
    assert len(losses[1]) == 1 and 0 < losses[1][0] < losses[0][0]  # the second run trained only the second epoch
    assert [line.split()[0] for line in (tmp_path / "dev.txt").read_text().splitlines()] == NAMES
