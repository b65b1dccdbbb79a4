import runpy

import pytest
import sentencepiece
from support.sets import ROOT, ids, imprint

main = runpy.run_path(str(ROOT / "examples" / "tokenise.py"))["main"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("pieces") / "unigram"
    lines = ["word sword wore lord", "words work cord world", "word for word"] * 5
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=prefix, vocab_size=30, hard_vocab_limit=False, minloglevel=2
    )
    return f"{prefix}.model"


def tokens_of(batches):
    return [
        (text, row[:length].tolist())
        for batch in batches
        for text, row, length in zip(batch["text"], batch["tokens"], batch["tokens_lens"])
    ]


def test_batches_carry_tokens_within_the_cap(shards, model, capsys):
    batches = list(main([str(shards), model, "--max-tokens", "60"]))
    pieces = sentencepiece.SentencePieceProcessor(model_file=model)
    assert "utt" in capsys.readouterr().out
    assert len(set(ids(batches))) == 200
    assert all(tokens == pieces.encode(text) for text, tokens in tokens_of(batches))
    assert 30 < max(batch["tokens"].numel() for batch in batches) <= 60


def test_drawn_segmentations_vary_and_resume(shards, model):
    loader = main([str(shards), model, "--max-tokens", "100", "--alternatives", "4"])
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 3:
            state = loader.state_dict()
    pieces = sentencepiece.SentencePieceProcessor(model_file=model)
    assert all(pieces.decode(tokens) == text for text, tokens in tokens_of(batches))
    assert len({tuple(tokens) for text, tokens in tokens_of(batches) if text == "word word"}) > 1
    assert max(batch["tokens"].numel() for batch in batches) <= 100
    loader.load_state_dict(state)
    assert list(map(imprint, loader)) == list(map(imprint, batches[3:]))
