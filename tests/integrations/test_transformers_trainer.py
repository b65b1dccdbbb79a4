import gc
import json
import math
import multiprocessing
import os
import runpy
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from support.processes import free_port, run_ranks
from support.sets import RATE, lengths, make_shards, signal
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

import streamload
from streamload.integrations.transformers import Seq2SeqTrainer, Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DURATIONS = lengths(20, 0.1, 0.3) + lengths(3, 0.9, 1.0)
NAMES = [f"utt{number:04d}" for number in range(len(DURATIONS))]
EPOCHS, VOCABULARY = 3, 12
SEED = 25  # on two ranks, the second epoch is longer than the first


@pytest.fixture(scope="module", autouse=True)
def quick_runs():
    """Each run of a Trainer collects garbage, and these models are too small for threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("transformers"), DURATIONS)


def dataset(corpus, **options):
    return streamload.ShardDataset(corpus, **{"max_duration": 1.2, "max_items": 3, "seed": SEED} | options)


def joined(names):
    """One batch of these samples, made without the loader."""
    clips = [torch.from_numpy(signal(name, DURATIONS[NAMES.index(name)])) for name in names]
    texts = [" ".join(["word"] * (1 + NAMES.index(name) % 7)) for name in names]
    return {"audio": pad_sequence(clips, batch_first=True), "text": texts}


# Models, each with its collator. A sample's inputs do not depend on the others in its batch.


def labels(batch):
    rows = [3 + torch.arange(len(text.split()) + 1) for text in batch["text"]]
    return pad_sequence(rows, batch_first=True, padding_value=-100)


def for_whisper(batch):
    return {"input_features": 10 * batch["audio"][:, :160].reshape(-1, 8, 20), "labels": labels(batch)}


def for_ctc(batch):
    return {"input_values": batch["audio"][:, :1600], "labels": labels(batch)}


def for_classes(batch):
    return for_ctc(batch) | {"labels": torch.tensor([len(text) % 2 for text in batch["text"]])}


def for_language(batch):
    return {"input_ids": labels(batch).clamp(min=0), "labels": labels(batch)}


def for_packed_language(batch):
    rows = [row[row != -100] for row in labels(batch)]
    tokens, positions = torch.cat(rows)[None], streamload.position_ids(torch.tensor(list(map(len, rows))))[None]
    targets = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens, "position_ids": positions, "labels": targets, "use_cache": False}


def whisper(**options):
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = hf.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        **{"vocab_size": VOCABULARY, "d_model": 8, "num_mel_bins": 8, "max_source_positions": 10} | options,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    torch.manual_seed(0)
    return hf.WhisperForConditionalGeneration(config)


def wav2vec2(kind=hf.Wav2Vec2ForCTC, **options):
    randomness = ["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"]
    config = hf.Wav2Vec2Config(
        **dict.fromkeys([*randomness, "mask_time_prob"], 0.0),
        **dict.fromkeys(["hidden_size", "intermediate_size", "classifier_proj_size"], 8),
        **dict.fromkeys(["conv_dim", "conv_stride", "conv_kernel"], (8, 8)),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_conv_pos_embedding_groups"], 1),
        num_conv_pos_embeddings=4,
        vocab_size=VOCABULARY,
        **options,
    )
    torch.manual_seed(0)
    return kind(config)


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def loss_function(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class Echo(torch.nn.Linear):
    """Its output is (batch, channel, time), so ranks differ on an axis that the Trainer does not pad."""

    def forward(self, audio):
        return {"audio": audio[:, None]}


CASES = {
    "whisper": (whisper, for_whisper, {}),
    "ctc mean": (lambda: wav2vec2(ctc_loss_reduction="mean"), for_ctc, {}),
    "ctc sum": (lambda: wav2vec2(ctc_loss_reduction="sum"), for_ctc, {}),
    "classes": (lambda: wav2vec2(hf.Wav2Vec2ForSequenceClassification), for_classes, {}),
    "causal": (llama, for_language, {}),
    "packed": (llama, for_packed_language, {}),
    "compute_loss_func": (llama, for_language, {"compute_loss_func": loss_function}),
    "compute_loss": (whisper, for_whisper, {"kind": OwnLoss}),
}


def mean_loss(case, names):
    """The loss and gradient of one process that has all these samples in one batch."""
    make, collate, _ = CASES["causal" if case == "packed" else case]
    model = make()
    loss = model(**collate(joined(names))).loss / (len(names) if case == "ctc sum" else 1)
    loss.backward()
    return loss.item(), gradient(model)


def gradient(model):
    return parameters_to_vector(p.grad for p in model.parameters() if p.grad is not None)


class Probe(hf.TrainerCallback):
    """Notes each update's batches and gradient."""

    def __init__(self, collate):
        self._collate, self.batches, self.updates = collate, [], []

    def collate(self, batch):
        self.batches.append((batch["id"], batch["audio"].abs().sum().item()))
        return self._collate(batch)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.updates.append({"batches": self.batches, "gradient": gradient(model)})
        self.batches = []

    def on_step_end(self, args, state, control, **_):
        self.updates[-1]["epoch"] = state.epoch

    def on_evaluate(self, *_, **__):
        self.batches = []


def make_trainer(folder, model, collate, kind=Trainer, **options):
    own = ["train_dataset", "eval_dataset", "compute_metrics", "compute_loss_func", "loss_reduction", "callbacks"]
    given = {name: options.pop(name) for name in own if name in options}
    defaults = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "max_grad_norm": 0}
    trainer = kind(model, hf.Seq2SeqTrainingArguments(folder, **defaults | options), collate, **given)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def train(folder, data, model=None, collate=for_whisper, resume=None, callbacks=(), **options):
    probe, model = Probe(collate), model or whisper(dropout=0.1)
    options = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": 2, "learning_rate": 0.01} | options
    trainer = make_trainer(folder, model, probe.collate, train_dataset=data, callbacks=[probe, *callbacks], **options)
    trainer.train(resume if resume in (None, True) else str(resume))
    return {
        "updates": probe.updates,
        "steps": [update["batches"] for update in probe.updates],
        "weights": parameters_to_vector(model.parameters()).tolist(),
        "log": trainer.state.log_history,
        "max_steps": trainer.state.max_steps,
    }


def names_in(*runs, epoch=None, updates=slice(None)):
    chosen = [u for run in runs for u in run["updates"][updates] if epoch in (None, math.ceil(u["epoch"]) - 1)]
    return [name for update in chosen for names, _ in update["batches"] for name in names if name != "<filler>"]


def epoch_ends(run):
    return [number for number, update in enumerate(run["updates"], 1) if update["epoch"] % 1 == 0]


class Peek(hf.TrainerCallback):
    """Looks at a batch of each dataloader at every turn, on the first rank alone."""

    def __init__(self):
        self.looks, self.evaluation_steps = 0, []

    def look(self, args, state, control, train_dataloader, eval_dataloader, **_):
        for dataloader in filter(None, [train_dataloader, eval_dataloader] if state.is_world_process_zero else []):
            assert next(iter(dataloader))["input_features"].any()
            self.looks += 1

    on_train_begin = on_epoch_begin = on_step_end = on_prediction_step = on_epoch_end = look

    def on_evaluate(self, *arguments, **options):
        self.look(*arguments, **options)
        self.evaluation_steps.append(len(list(options["eval_dataloader"])))


def with_and_without_peeking(corpus, folder):
    def collate(batch):
        assert batch["totals"]["items"] or batch["filler"]
        return for_whisper(batch)

    runs, peek, uneven = [], Peek(), dataset(corpus, max_items=1)
    for callbacks in [], [peek]:
        options = {"train_dataset": dataset(corpus), "eval_dataset": uneven, "eval_strategy": "epoch"}
        trainer = make_trainer(
            folder, whisper(dropout=0.1), collate, num_train_epochs=2, callbacks=callbacks, **options
        )
        trainer.train()
        losses = [entry.get("loss") or entry.get("eval_loss") for entry in trainer.state.log_history]
        runs.append((losses, parameters_to_vector(trainer.model.parameters()).tolist()))
    return *runs, peek.looks, peek.evaluation_steps, streamload.Loader(uneven, 0).num_batches()


def evaluations(corpus, folder):
    data, seen = dataset(corpus, shuffle=False), []

    def metrics(prediction, compute_result=None):
        seen.append((prediction, compute_result))
        return {"rows": len(prediction.predictions)}

    results = {}
    for case, (make, collate, options) in CASES.items():
        results[case] = make_trainer(folder, make(), collate, **options).evaluate(data)["eval_loss"]

    options = {"compute_metrics": metrics, "include_for_metrics": ["loss", "inputs"]}
    sets = {"all": data, "one": dataset(corpus, keep=lambda sample: sample["id"] == NAMES[0])}
    trainer = make_trainer(folder, CASES["ctc mean"][0](), for_ctc, eval_dataset=sets, **options)
    results["metrics"], results["given"] = trainer.evaluate(), seen[0][0]
    results["logits"] = trainer.predict(data)

    seen.clear()
    make_trainer(folder, wav2vec2(), for_ctc, batch_eval_metrics=True, **options).evaluate(data)
    results["by batch"] = [(given.ids, len(given.predictions), len(given.losses), last) for given, last in seen]

    trainer = make_trainer(folder, Echo(1, 1), lambda batch: {"audio": batch["audio"]}, eval_do_concat_batches=False)
    results["echoes"] = trainer.predict(data)

    generating = {"predict_with_generate": True, "generation_max_length": 6}
    trainer = make_trainer(folder, whisper(), for_whisper, Seq2SeqTrainer, **generating, **options)
    results["generated"] = trainer.predict(data)
    trainer.data_collator = lambda batch: {"input_features": for_whisper(batch)["input_features"]}
    results["unlabelled"] = trainer.predict(data)
    return results


def on_two_ranks(rank, _, corpus, folder, port):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    gc.freeze()  # see quick_runs
    data = dataset(corpus, transforms=[streamload.Gain()])  # made before there is a process group
    results = {"evaluations": evaluations(corpus, folder)}

    still = {"learning_rate": 0, "num_train_epochs": 2, "gradient_accumulation_steps": 4}
    for case, (make, collate, options) in CASES.items():
        shape = {"pack": int(1.2 * RATE), "cost": "audio"} if case == "packed" else {}
        results[case] = train(folder, dataset(corpus, **shape), make(), collate, **still, **options)

    evaluated = {"eval_dataset": dataset(corpus), "eval_strategy": "steps", "eval_steps": 4}
    whole = results["whole"] = train(folder / "whole", data, save_strategy="steps", save_steps=1, **evaluated)
    torch.distributed.barrier()
    first_end = epoch_ends(whole)[0]
    results["resumed"] = {
        done: train(folder, data, resume=folder / f"whole/checkpoint-{done}") for done in (1, first_end, first_end + 2)
    }
    results["by steps"] = train(folder, data, max_steps=first_end + 1, dataloader_num_workers=1)

    results["peeking"] = with_and_without_peeking(corpus, folder)

    with pytest.raises(ValueError, match="split for 1 ranks, but the Trainer runs on 2"):
        train(folder, dataset(corpus, rank=0, world_size=1))
    stock = make_trainer(folder, whisper(), for_whisper, hf.Trainer, train_dataset=data, max_steps=2)
    with pytest.raises(RuntimeError) as refusal:
        stock.train()
    return results | {"stock": str(refusal.value), "folder": folder}


@pytest.fixture(scope="module")
def ranks(corpus, tmp_path_factory):
    return run_ranks(on_two_ranks, 2, corpus, tmp_path_factory.mktemp("ranks"), free_port(), init=False, timeout=200)


def test_each_epoch_has_each_sample_once(ranks):
    first, second = (rank["whole"] for rank in ranks)
    for epoch in range(EPOCHS):
        assert sorted(names_in(first, second, epoch=epoch)) == NAMES
    assert names_in(first, epoch=0) != names_in(first, epoch=1)
    assert first["weights"] == second["weights"]


def test_the_schedule_ends_with_the_last_of_unequal_epochs(ranks):
    run = ranks[0]["whole"]
    assert len(set(np.diff([0, *epoch_ends(run)]))) > 1
    assert epoch_ends(run)[-1] == len(run["updates"]) == run["max_steps"]
    rates = [entry["learning_rate"] for entry in run["log"] if "loss" in entry]
    assert rates == pytest.approx(np.linspace(0.01, 0, len(rates) + 1)[:-1])


def test_max_steps_runs_on_into_the_next_epoch(ranks):
    for rank in ranks:
        assert rank["by steps"]["steps"] == rank["whole"]["steps"][: epoch_ends(rank["whole"])[0] + 1]


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_logged_losses_are_those_of_one_process(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert {len(batches) for batches in first["steps"]} > {4}  # an epoch's end cuts a window short
    assert "<filler>" in repr(first["steps"] + second["steps"])
    logged = [entry["loss"] for entry in first["log"] if "loss" in entry]
    for number, update in enumerate(first["updates"]):
        loss, expected = mean_loss(case, names_in(first, second, updates=slice(number, number + 1)))
        assert (update["gradient"] - expected).norm() < 1e-5 * expected.norm()
        assert logged[number] == pytest.approx(loss, rel=1e-5)


def test_resuming_goes_on_batch_for_batch(ranks):
    for rank in ranks:
        assert len(rank["resumed"]) == 3
        for done, resumed in rank["resumed"].items():
            assert resumed["steps"] == rank["whole"]["steps"][done:] != []
            assert resumed["weights"] == rank["whole"]["weights"]


@pytest.mark.parametrize("epoch", [0, 1])
def test_resuming_on_one_rank_with_another_accumulation(ranks, corpus, tmp_path, epoch):
    done = [0, *epoch_ends(ranks[0]["whole"])][epoch] + 1
    before = [rank["whole"] | {"updates": rank["whole"]["updates"][:done]} for rank in ranks]
    checkpoint = ranks[0]["folder"] / f"whole/checkpoint-{done}"
    run = train(tmp_path, dataset(corpus), resume=checkpoint, gradient_accumulation_steps=3)
    assert [sorted(names_in(*before, run, epoch=number)) for number in range(EPOCHS)] == [NAMES] * EPOCHS
    assert len(run["steps"][0]) == 3 and done + len(run["steps"]) == run["max_steps"]


@pytest.mark.parametrize("case", CASES)
def test_the_evaluation_loss_is_the_mean_over_the_set(ranks, case):
    assert [rank["evaluations"][case] for rank in ranks] == pytest.approx([mean_loss(case, NAMES)[0]] * 2, rel=1e-5)


def test_each_prediction_belongs_to_its_id(ranks):
    for results in (rank["evaluations"] for rank in ranks):
        for result in results["logits"], results["given"]:
            assert sorted(result.ids) == NAMES
            inputs = for_ctc(joined(result.ids))
            assert np.allclose(result.predictions, wav2vec2()(**inputs).logits.detach(), atol=1e-5)
            assert np.array_equal(result.label_ids, inputs["labels"])
        assert np.array_equal(results["given"].inputs, inputs["input_values"])
        assert results["given"].losses.mean() == pytest.approx(results["ctc mean"], rel=1e-5)
        assert (results["metrics"]["eval_all_rows"], results["metrics"]["eval_one_rows"]) == (len(NAMES), 1)


def test_predictions_may_differ_in_length_on_any_axis(ranks):
    result = ranks[0]["evaluations"]["echoes"]
    rows = [row[0] for step in result.predictions for row in step]
    assert sorted(result.ids) == NAMES and len(rows) == len(NAMES)
    for name, row in zip(result.ids, rows):
        (clip,) = joined([name])["audio"]
        assert np.allclose(row[: len(clip)], clip, atol=1e-4) and set(row[len(clip) :]) <= {0, -100}


def test_batch_eval_metrics_sees_each_row_once_and_is_told_the_end(ranks):
    ids, rows, losses, last = zip(*ranks[0]["evaluations"]["by batch"])
    assert sorted(name for names in ids for name in names) == NAMES
    assert tuple(map(len, ids)) == rows == losses
    assert last == (False,) * (len(last) - 1) + (True,)


def test_generation_covers_exactly_the_set(ranks):
    results = ranks[1]["evaluations"]
    predictions, _, metrics = results["generated"]
    ids = results["generated"].ids
    assert sorted(ids) == NAMES and metrics["test_rows"] == len(NAMES)
    assert metrics["test_loss"] == pytest.approx(results["whisper"], rel=1e-5)
    expected = whisper().eval().generate(for_whisper(joined(ids))["input_features"], max_length=6)
    assert len(expected.unique(dim=0)) > 1
    assert np.array_equal(predictions, pad(expected, (0, predictions.shape[1] - expected.shape[1])))
    assert np.array_equal(results["unlabelled"].predictions, predictions) and results["unlabelled"].ids == ids


def test_a_callback_that_looks_at_batches_changes_nothing(ranks):
    plain, peeking, looks, evaluation_steps, own_steps = zip(*(rank["peeking"] for rank in ranks))
    assert peeking == plain and looks[0] > 20
    assert len(set(own_steps)) == 2 and evaluation_steps == ([max(own_steps)] * 2,) * 2


def test_a_second_train_dataloader_leaves_the_run_alone(corpus, tmp_path):
    class Curious(Trainer):
        def training_step(self, *arguments):
            next(iter(self.get_train_dataloader()))
            return super().training_step(*arguments)

    plain, curious = (train(tmp_path, dataset(corpus), kind=kind, num_train_epochs=2) for kind in (Trainer, Curious))
    assert curious["weights"] == plain["weights"]


def test_dataloaders_put_their_tensors_on_the_device(corpus, tmp_path, monkeypatch):
    data = dataset(corpus)
    trainer = make_trainer(tmp_path, whisper(), for_whisper, train_dataset=data, eval_dataset=data)
    monkeypatch.setattr(trainer.accelerator.state, "device", torch.device("meta"))
    for dataloader in trainer.get_train_dataloader(), trainer.get_eval_dataloader(), trainer.get_test_dataloader(data):
        assert [tensor.device.type for tensor in next(iter(dataloader)).values()] == ["meta", "meta"]


def test_the_stock_trainer_is_refused_on_two_ranks(ranks):
    assert all("use streamload.integrations.transformers.Trainer" in rank["stock"] for rank in ranks)


@pytest.mark.parametrize("source", ["endless", "tars"])
def test_data_without_a_length_trains_and_resumes_by_steps(corpus, tmp_path, source):
    tars = sorted(map(str, corpus.rglob("*.tar")))
    if source == "tars":
        data = dataset([shutil.copy(tar, tmp_path) for tar in tars])
    else:
        data = dataset(streamload.Mix([corpus], endless=True))
    with pytest.raises(ValueError, match="set max_steps"):
        train(tmp_path, data)
    whole = train(tmp_path, data, max_steps=14, save_strategy="steps", save_steps=1)
    assert len(whole["steps"]) == 14 and len(names_in(whole)) > 2 * len(NAMES)
    first_end = next(n for n in range(14) if len(names_in(whole, updates=slice(n))) >= len(NAMES))
    if source == "tars":
        assert sorted(names_in(whole, updates=slice(first_end))) == NAMES
    for done in first_end, first_end + 1, 14:
        resumed = train(tmp_path, data, max_steps=14, resume=tmp_path / f"checkpoint-{done}")
        assert (resumed["steps"], resumed["weights"]) == (whole["steps"][done:], whole["weights"])


def test_checkpoints_by_epoch_and_a_fraction_of_an_epoch(corpus, tmp_path):
    whole = train(tmp_path, dataset(corpus), num_train_epochs=2, save_strategy="epoch")
    first, second = epoch_ends(whole)
    checkpoint = tmp_path / f"checkpoint-{first}"
    assert json.loads((checkpoint / "streamload_state.json").read_text())["epoch"] == 1
    half = train(tmp_path, dataset(corpus), num_train_epochs=1.5, resume=checkpoint)
    assert half["steps"] == whole["steps"][first : first + math.ceil((second - first) / 2)]
    assert train(tmp_path, dataset(corpus), num_train_epochs=3, resume=True)["updates"][0]["epoch"] > 2
    speed = half["log"][-1]
    samples_per_update = speed["train_samples_per_second"] / speed["train_steps_per_second"]
    assert samples_per_update == pytest.approx(len(names_in(half)) / len(half["steps"]), rel=0.01)

    with pytest.raises(streamload.DataError, match=f"seed was {SEED} and is now 1"):
        train(tmp_path, dataset(corpus, seed=1), resume=checkpoint)
    (checkpoint / "streamload_state.json").unlink()
    with pytest.raises(streamload.DataError, match=r"streamload_state\.json.*ignore_data_skip"):
        train(tmp_path, dataset(corpus), resume=checkpoint)
    afresh = train(tmp_path, dataset(corpus), num_train_epochs=2, resume=checkpoint, ignore_data_skip=True)
    assert afresh["steps"] == whole["steps"][first:]


@pytest.mark.parametrize("length", [{"num_train_epochs": 4}, {"max_steps": 18}], ids=str)
def test_one_worker_counts_all_epochs(corpus, tmp_path, length):
    process = multiprocessing.process.BaseProcess
    with mock.patch.object(process, "start", autospec=True, side_effect=process.start) as start:
        run = train(tmp_path, dataset(corpus), dataloader_num_workers=1, dataloader_persistent_workers=True, **length)
    assert [sorted(names_in(run, epoch=epoch)) for epoch in range(3)] == [NAMES] * 3
    assert start.call_count == 2  # the other makes the batches


def test_epochs_that_were_counted_ahead_are_whole_after_a_change_of_mix(corpus, tmp_path):
    other = make_shards(tmp_path / "other", lengths(9, 0.1, 0.9))

    def mix(weight):
        return dataset(streamload.Mix({corpus: weight, other: 1 - weight}, hours=0.002))

    train(tmp_path, mix(0.8), max_steps=2, save_strategy="steps", save_steps=2)
    run = train(tmp_path, mix(0.3), num_train_epochs=4, resume=tmp_path / "checkpoint-2")
    alone = streamload.Loader(mix(0.3), 0)
    alone.load_state_dict(json.loads((tmp_path / "checkpoint-2/streamload_state.json").read_text()))
    assert names_in(run) == [name for _ in range(4) for batch in alone for name in batch["id"]]


def test_a_checkpoint_before_an_update_keeps_that_updates_batches(corpus, tmp_path):
    class Preempted(Trainer):
        """Saves where the Trainer does on SIGTERM."""

        def training_step(self, *arguments):
            if self.state.global_step == 2:
                self._save_checkpoint(self.model, None)
            return super().training_step(*arguments)

    whole = train(tmp_path, dataset(corpus), kind=Preempted, max_steps=4)
    resumed = train(tmp_path, dataset(corpus), max_steps=4, resume=tmp_path / "checkpoint-2")
    assert resumed["steps"] == whole["steps"][2:]


def test_a_batch_without_labels_that_count_has_no_effect(corpus, tmp_path):
    def collate(batch):
        inputs = for_whisper(batch)
        return inputs | {"labels": inputs["labels"].masked_fill(torch.tensor(len(batch["text"]) == 1), -100)}

    run = train(tmp_path, dataset(corpus), whisper(), collate, num_train_epochs=1, gradient_accumulation_steps=99)
    counted = [name for names, _ in run["steps"][0] if len(names) > 1 for name in names]
    loss, expected = mean_loss("whisper", counted)
    assert len(counted) < len(NAMES) and run["log"][0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert (run["updates"][0]["gradient"] - expected).norm() < 1e-5 * expected.norm()


def test_an_unknown_loss_needs_its_reduction(corpus, tmp_path):
    class Regressor(torch.nn.Linear):
        def forward(self, audio, labels):
            return {"loss": (super().forward(audio)[:, 0] - labels).square().mean()}

    def collate(batch):
        return {"audio": batch["audio"][:, :4], "labels": torch.tensor([len(text) / RATE for text in batch["text"]])}

    model = Regressor(4, 1)
    with pytest.raises(ValueError, match="cannot tell what the loss of Regressor"):
        train(tmp_path, dataset(corpus), model, collate)
    with pytest.raises(ValueError, match="needs integer `labels`"):
        train(tmp_path, dataset(corpus), model, collate, loss_reduction="token_mean")
    metrics = make_trainer(tmp_path, model, collate, loss_reduction="item_mean").evaluate(dataset(corpus))
    assert metrics["eval_loss"] == pytest.approx(model(**collate(joined(NAMES)))["loss"].item(), rel=1e-5)


def test_a_ctc_model_of_ones_own_is_known_by_its_classes(corpus, tmp_path):
    class Recogniser(hf.Wav2Vec2ForCTC):
        loss_function = staticmethod(wav2vec2().loss_function)

    class EncoderForCTC(hf.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.inner = wav2vec2(ctc_loss_reduction="mean")

        def forward(self, input_values, labels):
            return self.inner(input_values, labels=labels)

    def loss(model, **options):
        return make_trainer(tmp_path, model, for_ctc, **options).evaluate(dataset(corpus))["eval_loss"]

    expected = pytest.approx(mean_loss("ctc mean", NAMES)[0], rel=1e-5)
    assert loss(wav2vec2(Recogniser, ctc_loss_reduction="mean")) == expected
    with pytest.raises(ValueError, match=r"the loss of EncoderForCTC .* loss_reduction"):
        loss(EncoderForCTC(hf.WhisperConfig()))
    assert loss(EncoderForCTC(hf.WhisperConfig()), loss_reduction="item_mean") == expected


@pytest.mark.parametrize(
    ("collate", "error"),
    [
        (lambda samples: [sample["audio"] for sample in samples], TypeError),
        (lambda samples: [sample.get("audio") for sample in samples], AttributeError),
        (lambda samples: [audio for audio, text in samples], ValueError),
        (hf.DefaultDataCollator(), KeyError),
    ],
)
def test_a_collator_for_lists_is_told_what_it_gets(corpus, tmp_path, collate, error):
    with pytest.raises(error, match=r"data_collator gets one .*batch.* audio_lens.*not a list of samples"):
        train(tmp_path, dataset(corpus), collate=collate)


def test_misuse_is_named(corpus, tmp_path):
    class OwnStep(Trainer):
        def training_step(self, model, inputs, num_items_in_batch):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    data = dataset(corpus)
    with pytest.raises(TypeError, match="train_dataset must be a ShardDataset, not Loader"):
        train(tmp_path, streamload.Loader(data))
    with pytest.raises(TypeError, match="pass a data_collator"):
        Trainer(whisper(), hf.TrainingArguments(tmp_path, use_cpu=True), None, data).train()
    with pytest.raises(ValueError, match="loss_reduction"):
        train(tmp_path, data, loss_reduction="mean")
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        train(tmp_path, data, auto_find_batch_size=True)
    with pytest.raises(RuntimeError, match="override compute_loss"):
        train(tmp_path, data, kind=OwnStep)
    nothing = dataset(corpus, max_duration=None, max_items=None, batch_size=len(NAMES) + 1, drop_last=True)
    with pytest.raises(streamload.DataError, match="has no batches"):
        train(tmp_path, nothing)
    with pytest.raises(streamload.DataError, match="has no batches"):
        make_trainer(tmp_path, whisper(), for_whisper).evaluate(nothing)
    with pytest.raises(ValueError, match="endless Mix cannot be evaluated"):
        make_trainer(tmp_path, whisper(), for_whisper).evaluate(dataset(streamload.Mix([corpus], endless=True)))


@pytest.mark.parametrize("name", ["_loss_shifts_labels", "current_gradient_accumulation_steps"])
def test_a_renamed_attribute_of_the_trainer_is_named(corpus, tmp_path, name):
    class Renamed(Trainer):
        def __setattr__(self, key, value):
            super().__setattr__("renamed" if key == name else key, value)

    with pytest.raises(ImportError, match=f"has no {name}; install transformers"):
        train(tmp_path, dataset(corpus), kind=Renamed)


def test_a_renamed_argument_of_the_trainers_hook_is_named(corpus, tmp_path):
    class Renamed(Trainer):
        def _run_epoch(self, steps_in_epoch, **options):
            super()._run_epoch(length=steps_in_epoch, **options)

    with pytest.raises(ImportError, match="has no steps_in_epoch; install transformers"):
        train(tmp_path, dataset(corpus), kind=Renamed)


def test_a_missing_extra_or_hook_is_named(monkeypatch):
    source = sys.modules[Trainer.__module__].__file__
    monkeypatch.delattr(hf.Trainer, "_run_epoch")
    with pytest.raises(ImportError, match="has no _run_epoch"):
        runpy.run_path(source)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="'transformers' extra"):
        runpy.run_path(source)


@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
def test_virtual_ranks_are_refused(corpus, tmp_path, method):
    data = dataset(corpus, virtual_ranks=2)
    trainer = make_trainer(tmp_path, whisper(), for_whisper, train_dataset=data, eval_dataset=data)
    with pytest.raises(ValueError, match="virtual_ranks; leave that out, or write a loop around lockstep"):
        trainer.predict(data) if method == "predict" else getattr(trainer, method)()
