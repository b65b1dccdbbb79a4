import contextlib
import io
import itertools
import json
import os
import re
import runpy
import string

import numpy as np
import pytest
import torch
from support.processes import free_port, run_ranks
from support.sets import RATE, ROOT, ids, imprint, lengths, loader, make_shards, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook

import streamload

DURATIONS = lengths(14, 0.3, 0.45) + lengths(3, 0.9, 1.0)
NAMES = [f"utt{number:04d}" for number in range(len(DURATIONS))]


def save_tiny_model(folder):
    import transformers

    folder.mkdir()
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=(8, 8),
        conv_stride=(10, 10),
        conv_kernel=(10, 10),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)


def after_prepare(corpus, folder):
    from accelerate import Accelerator

    accelerator = Accelerator()
    steps = accelerator.prepare(streamload.lockstep(loader(corpus, 2, max_items=1)))  # an odd number of batches
    accelerator.register_for_checkpointing(steps)
    batches = []
    for batch in steps:
        batches.append(batch)
        if len(batches) == 2:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    return {"batches": batches, "resumed": list(steps), "next": list(steps)}


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


def prepared_data_loaders(corpus):
    """What iterating gives, by dispatch mode, workers and whether the dataset is split by rank."""
    from accelerate.data_loader import prepare_data_loader

    outcomes = {}
    for dispatch, workers, split in itertools.product([True, False], [0, 1], [True, False]):
        dataset = loader(corpus, max_items=1, **{} if split else {"rank": 0, "world_size": 1}).dataset
        stock = torch.utils.data.DataLoader(dataset, collate_fn=sample_numbers, num_workers=workers)
        prepared = prepare_data_loader(stock, torch.device("cpu"), put_on_device=True, dispatch_batches=dispatch)
        if split and dispatch and workers and torch.distributed.get_rank():
            continue  # only rank 0 reads, and the other would wait until that had exited
        try:
            outcomes[dispatch, workers, split] = [NAMES[number] for batch in prepared for number in batch]
        except RuntimeError as error:
            outcomes[dispatch, workers, split] = str(error)

    stock = torch.utils.data.DataLoader(loader(corpus).dataset, num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(RuntimeError, match="would split it again"):
        next(iter(prepare_data_loader(stock, put_on_device=True, dispatch_batches=True)))
    wrapped = torch.utils.data.DataLoader(Wrapper(loader(corpus)), collate_fn=sample_numbers)
    with pytest.raises(RuntimeError, match="would split it again"):
        next(iter(prepare_data_loader(wrapped, dispatch_batches=False)))
    unprepared = torch.utils.data.DataLoader(loader(corpus).dataset, batch_size=None)
    return outcomes | {"unprepared": ids(unprepared)}


def sample_numbers(batches):
    return torch.tensor([NAMES.index(name) for name in ids(batches)])


def on_two_ranks(rank, _, corpus, folder, port):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "ACCELERATE_USE_CPU": "true"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    results = after_prepare(corpus, folder / "state")
    results["data loaders"] = prepared_data_loaders(corpus)

    example, tiny = runpy.run_path(str(ROOT / "examples" / "finetune_accelerate.py")), folder / "tiny"
    if rank == 0:
        save_tiny_model(tiny)
    torch.distributed.barrier()
    arguments = [corpus, "--model", tiny, "--out", folder / "out", "--max-duration", 1, "--lr", 0.01, "--epochs"]
    rates = results["rates"] = []
    register_optimizer_step_pre_hook(lambda optimizer, *_: rates[-1].append(optimizer.param_groups[0]["lr"]))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for epochs in "13":
            rates.append([])
            model = example["main"]([*map(str, arguments), epochs])
    results["printed"] = printed.getvalue()
    results["weights"] = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    processor = example["Wav2Vec2Processor"].from_pretrained(tiny)
    results["inputs"] = []
    for batch in example["make_loader"](corpus, processor, 3):
        clips = [signal(name, DURATIONS[NAMES.index(name)]) for name in batch["id"]]
        audio = [processor(clip, sampling_rate=RATE).input_values[0] for clip in clips]
        labels = [processor.tokenizer(text.upper()).input_ids for text in batch["text"]]
        results["inputs"].append((example["model_inputs"](batch, processor), audio, labels))
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    return run_ranks(on_two_ranks, 2, make_shards(folder, DURATIONS), folder, free_port(), init=False, timeout=200)


def test_each_sample_comes_once_after_prepare(ranks):
    for epoch in "batches", "next":
        first, second = (rank[epoch] for rank in ranks)
        assert len(first) == len(second)
        assert sorted(ids(first + second)) == NAMES
    assert any(batch["filler"] for rank in ranks for batch in rank["batches"] + rank["next"])
    assert ids(ranks[0]["batches"]) != ids(ranks[0]["next"])


def test_accelerates_checkpoint_resumes_batch_for_batch(ranks):
    for rank in ranks:
        assert list(map(imprint, rank["resumed"])) == list(map(imprint, rank["batches"][2:])) != []


def test_the_example_learns_and_resumes(ranks):
    lines = re.findall(r"epoch (\d+): (\d+) clips, loss ([\d.]+)", ranks[0]["printed"])
    assert [(int(epoch), int(clips)) for epoch, clips, _ in lines] == [(epoch, len(NAMES)) for epoch in range(3)]
    assert 0 < float(lines[-1][2]) < float(lines[0][2])
    assert ranks[0]["weights"] == ranks[1]["weights"]


def test_the_examples_schedule_reaches_zero_only_after_its_last_step(ranks):
    first, resumed = ranks[0]["rates"]
    assert len(first) > 3 and first == pytest.approx(np.linspace(0.01, 0, len(first) + 1)[:-1])
    assert resumed[-3:] == pytest.approx([3 * resumed[-1], 2 * resumed[-1], resumed[-1]]) and resumed[-1] > 0


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dispatch", [True, False])
def test_accelerate_may_split_only_a_dataset_that_is_whole(ranks, dispatch, workers):
    first, second = (rank["data loaders"] for rank in ranks)
    assert "already split for 2 ranks" in first[dispatch, workers, True]
    assert sorted({*first[dispatch, workers, False], *second[dispatch, workers, False]}) == NAMES
    assert sorted(first["unprepared"] + second["unprepared"]) == NAMES


def test_one_process_may_prepare_a_data_loader_over_its_part(tmp_path):
    from accelerate import Accelerator

    part = loader(make_shards(tmp_path, DURATIONS), max_items=1, rank=1, world_size=2)
    prepared = Accelerator().prepare(torch.utils.data.DataLoader(part.dataset, collate_fn=sample_numbers))
    assert [NAMES[number] for batch in prepared for number in batch] == ids(part) != []


def test_the_example_normalises_each_clip_before_padding(ranks):
    checked = 0
    for inputs, audio, labels in ranks[0]["inputs"] + ranks[1]["inputs"]:
        assert inputs.keys() == {"input_values", "labels"}
        for row, clip, padded, wanted in zip(inputs["input_values"], audio, inputs["labels"].tolist(), labels):
            assert np.array_equal(row[: len(clip)], clip) and not row[len(clip) :].any()
            assert padded == wanted + [-100] * (len(padded) - len(wanted))
            checked += 1
    assert checked == len(NAMES)


def test_the_pseudo_labelling_example(tmp_path):
    main = runpy.run_path(str(ROOT / "examples" / "pseudo_label.py"))["main"]
    save_tiny_model(tmp_path / "tiny")
    arguments = [str(make_shards(tmp_path, DURATIONS)), str(tmp_path / "out"), "--model", str(tmp_path / "tiny")]
    main([*arguments, "--min-confidence", "0"])
    confidence = {sample["id"]: sample["meta"]["confidence"] for sample in streamload.ShardSet(tmp_path / "out/all")}
    limit = float(np.median(list(confidence.values())))
    main([*arguments, "--min-confidence", repr(limit)])
    kept = sorted(ids(loader(tmp_path / "out/confident")))
    assert sorted(confidence) == NAMES and kept == [name for name in NAMES if confidence[name] >= limit] != NAMES
