import runpy

import numpy as np
import pytest
import torch
import transformers as hf
from support.recordings import write_recording
from support.sets import RATE, ROOT, lengths, make_corpus, signal, write_manifest
from tokenizers.pre_tokenizers import ByteLevel

import streamload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SEGMENTS = {  # the third is too far away for the first row, and the last is too long for any
    "a": (1.0, 2.5, "Good morning."),
    "b": (4.007, 6.0, "How are you?"),
    "c": (32.0, 33.0, "Well."),
    "d": (34.0, 64.5, "And so on."),
}
SPECIAL = [f"<|{name}|>" for name in ("startoftranscript", "en", "transcribe", "startofprev", "notimestamps")]
TIMES = [f"<|{tick * 0.02:.2f}|>" for tick in range(1501)]
START = "<|startoftranscript|><|en|><|transcribe|>"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "finetune_whisper.py"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    path = str(write_recording(folder / "talk.wav", 65))
    rows = [
        {"id": name, "audio_filepath": path, "offset": start, "duration": end - start, "text": text}
        for name, (start, end, text) in SEGMENTS.items()
    ]
    streamload.convert(write_manifest(folder / "talk.jsonl", rows), folder / "shards", whole_recordings=True, jobs=1)
    return folder / "shards"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random multilingual Whisper, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    vocabulary = {token: n for n, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>", *SPECIAL])}
    end, start, english, transcribe, previous, no_timestamps = range(256, len(vocabulary))
    tokenizer = hf.WhisperTokenizer(vocab=vocabulary, merges=[], additional_special_tokens=SPECIAL)
    tokenizer.add_tokens(TIMES)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)

    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    hf.set_seed(0)
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=len(tokenizer), d_model=8, **sizes | tokens))
    model.generation_config = hf.GenerationConfig(
        **tokens,
        max_length=8,
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        prev_sot_token_id=previous,
        max_initial_timestamp_index=50,
    )
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def processor(example, tiny):
    return example["load_model"](tiny, "en")[1]


def spelled(processor, tokens):
    return "".join(processor.tokenizer.convert_ids_to_tokens(tokens[tokens >= 0].tolist())).replace("Ġ", " ")


def test_rows_have_the_recordings_audio_with_timestamps_and_previous_text(example, corpus, processor):
    (batch,) = example["make_dataset"](corpus, processor, 2, prompt_share=1, concat=30, shuffle=False)
    inputs, first, second = example["collate"](batch), batch["id"].index("a"), batch["id"].index("c")
    audio = signal("talk", 65)[1 * RATE : 6 * RATE]
    expected = processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="np").input_features
    assert np.allclose(inputs["input_features"][first], expected[0], atol=1e-3)

    prompts = {first: "", second: "<|startofprev|> How are you?"}  # that of the last 30 s
    texts = {first: "<|0.00|> Good morning.<|1.50|><|3.00|> How are you?<|5.00|>", second: "<|0.00|> Well.<|1.00|>"}
    for row in first, second:
        read, labels = (inputs[name][row, : batch["inputs_lens"][row]] for name in ("decoder_input_ids", "labels"))
        assert spelled(processor, read) == prompts[row] + START + texts[row]
        assert spelled(processor, inputs["labels"][row]) == f"<|en|><|transcribe|>{texts[row]}<|endoftext|>"
        assert ((labels[:-1] == read[1:]) | (labels[:-1] == -100)).all()  # each label is the next input


@pytest.mark.parametrize(("letters", "prompt_tokens"), [(10, 224), (400, 41), (440, 0), (442, None)])
def test_the_end_of_the_previous_text_takes_the_room_that_is_left(example, processor, letters, prompt_tokens):
    row = {"segments": [{"start": 0, "end": 30, "text": "a" * letters}], "meta": {"previous_text": "b" * 500 + "!"}}
    result = example["tokenise"](processor.tokenizer, 1, row, np.random.default_rng(0))
    if prompt_tokens is None:
        assert result is None
    else:
        prompt = f"<|startofprev|>{'b' * (prompt_tokens - 2)}!" if prompt_tokens else ""
        assert spelled(processor, result["inputs"]) == f"{prompt}{START}<|0.00|> {'a' * letters}<|30.00|>"


def test_times_do_not_go_back_in_an_overlap(example, processor):
    times = {"one": (0, 2), "": (1, 5), "two": (1.5, 3)}
    segments = [{"start": start, "end": end, "text": text} for text, (start, end) in times.items()]
    tokens = torch.tensor(example["timed_tokens"](processor.tokenizer, segments))
    assert spelled(processor, tokens) == "<|0.00|> one<|2.00|><|2.00|> two<|3.00|>"


def test_without_concat_a_row_is_one_sample(example, corpus, processor):
    (batch,) = example["make_dataset"](corpus, processor, 3, prompt_share=1)
    assert sorted(batch["id"]) == ["a", "b", "c"]
    labels = batch["labels"][batch["id"].index("a")]
    assert spelled(processor, labels) == "<|en|><|transcribe|><|0.00|> Good morning.<|1.50|><|endoftext|>"


def test_utterances_of_a_speaker_are_joined(example, processor, tmp_path):
    streamload.convert(make_corpus(tmp_path, lengths(10)), tmp_path / "shards", group_by="speaker", jobs=1)
    (batch,) = example["make_dataset"](tmp_path / "shards", processor, 5, prompt_share=1, concat=30, group_by="speaker")
    for labels, (first, second) in zip(batch["labels"], batch["segments"], strict=True):
        between, end = (TIMES[round(segment["end"] / 0.02)] for segment in (first, second))
        timed = f"<|0.00|> {first['text']}{between}{between} {second['text']}{end}"
        assert spelled(processor, labels) == f"<|en|><|transcribe|>{timed}<|endoftext|>"


def test_it_learns_resumes_and_transcribes(example, corpus, tiny, tmp_path):
    arguments = [corpus, corpus, "--concat", "--model", tiny, "--out", tmp_path]
    arguments += ["--batch-size", 1, "--lr", 0.03, "--epochs"]
    first, second = (example["main"]([*map(str, arguments), epochs]).state for epochs in "12")
    assert (first.epoch, second.epoch) == (1, 2)
    losses = [[entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry] for state in (first, second)]
    assert len(losses[1]) == 1 and 0 < losses[1][0] < losses[0][0]  # the second run trained only the second epoch
    assert [line.split()[0] for line in (tmp_path / "dev.txt").read_text().splitlines()] == ["a", "c"]
    assert (tmp_path / "references.txt").read_text().splitlines()[1] == "c <|0.00|> Well.<|1.00|>"
