import os
import runpy
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from support.processes import free_port, run_ranks
from support.sets import ROOT, lengths, loader, make_shards, signal
from torch.distributed.fsdp import fully_shard

import streamload
from streamload.integrations.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DURATIONS = lengths(14, 0.1, 0.3) + lengths(3, 0.9, 1.0)
NAMES = [f"utt{number:04d}" for number in range(len(DURATIONS))]
EPOCHS = 3


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """In pairs, two ranks cannot make equally many batches of its 17 samples."""
    return make_shards(tmp_path_factory.mktemp("lightning"), DURATIONS)


class Probe(lightning.LightningModule):
    """Notes what it is given, and saves a checkpoint at every point where one can be."""

    def __init__(self, folder=None, fail_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.folder, self.fail_at = folder, fail_at
        self.steps, self.validations, self.saved = [], [], []

    def training_step(self, batch):
        if len(self.steps) == self.fail_at:
            raise MemoryError
        self.steps.append((self.current_epoch, batch["id"], batch["audio"].abs().sum().item()))
        items = 0 if batch["filler"] else len(batch["id"])
        self.log("items", float(items), sync_dist=True, reduce_fx="sum", on_step=True, on_epoch=True)
        return (self.weight - batch["audio"][:, :4]).square().sum() * (not batch["filler"])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        items = batch["totals"]["items"]
        weight = 0.0 if batch["filler"] else self.trainer.world_size / items
        self.log("length", batch["audio_lens"].sum() * weight, batch_size=items, sync_dist=True)

    test_step = validation_step

    def on_validation_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.validations.append((self.current_epoch, self.trainer.callback_metrics["length"].item()))
            self.save("validation")

    def on_train_batch_end(self, *_):
        self.save("batch")

    def on_train_epoch_end(self):
        self.save("epoch")

    def save(self, moment):
        if self.folder:
            path = Path(self.folder) / f"{moment}-{len(self.steps)}.ckpt"
            self.trainer.save_checkpoint(path)
            self.saved.append((path, len(self.steps)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Estimating(Probe):
    """Has Lightning fetch a batch before it has restored a checkpoint's counters."""

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class RestoringLate(SingleDeviceStrategy):
    """Reads a checkpoint after `configure_optimizers`, as FSDP and ModelParallelStrategy do."""

    restore_checkpoint_after_setup = True


class Replica(Estimating):
    """Uses the loss weight that the docs give for ModelParallelStrategy."""

    def configure_model(self):
        self.weight.requires_grad_(False)
        self.layer = fully_shard(torch.nn.Linear(4, 2), mesh=self.device_mesh["data_parallel"])

    def loss_weight(self, batch):
        return 0.0 if batch["filler"] else self.device_mesh["data_parallel"].size() / batch["totals"]["items"]

    def training_step(self, batch):
        super().training_step(batch)
        return self.layer(batch["audio"][:, :4]).sum() * self.loss_weight(batch)

    def on_before_optimizer_step(self, optimizer):
        assert self.layer.bias.grad.full_tensor().tolist() == pytest.approx([1, 1])  # each item's own gradient

    def validation_step(self, batch):
        length = batch["audio_lens"].sum() * self.loss_weight(batch)
        self.log("length", length, batch_size=batch["totals"]["items"], sync_dist=True)

    def configure_optimizers(self):
        super().configure_optimizers()
        return torch.optim.Adam(self.layer.parameters())


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": EPOCHS} | quiet | options)


def data(corpus, workers=0, **options):
    train = loader(corpus, workers, max_items=2, transforms=[streamload.Gain()])
    return DataModule(train, loader(corpus, workers, max_items=2, shuffle=False), **options)


def fit(corpus, folder=None, resume=None, workers=0, until="last", module=Probe, **options):
    probe, fitter = module(folder), trainer(**options)
    fitter.fit(probe, datamodule=data(corpus, workers, until=until), ckpt_path=resume)
    return {
        "steps": probe.steps,
        "validations": probe.validations,
        "saved": probe.saved,
        "weight": probe.weight.tolist(),
        "items": fitter.callback_metrics.get("items_epoch"),
    }


def real_ids(steps, epoch=None):
    return [name for at, names, _ in steps if epoch in (None, at) for name in names if name != "<filler>"]


def check_resumes(corpus, whole, saved, **options):
    for path, done in saved:
        resumed = fit(corpus, resume=path, **options)
        assert resumed["steps"] == whole["steps"][done:], path.name
        assert resumed["weight"] == whole["weight"], path.name


def on_two_ranks(rank, _, corpus, folder, port):
    # Lightning makes the process group itself, after the loaders were made.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    options = {"devices": 2, "strategy": "ddp", "workers": 1}
    whole = fit(corpus, folder / "whole", **options)
    steps = sum(epoch == 0 for epoch, *_ in whole["steps"])
    moments = {"batch-2", f"batch-{steps}", f"validation-{steps}", f"epoch-{steps}", f"batch-{steps + 1}"}
    chosen = [(path, done) for path, done in whole["saved"] if path.stem in moments]
    assert len(chosen) == len(moments)
    check_resumes(corpus, whole, chosen, **options)
    limited = fit(corpus, limit_train_batches=2, **options)
    first = fit(corpus, until="first", max_epochs=1, **options)

    def replicas(count, **more):
        strategy = ModelParallelStrategy(count, 2 // count)
        return fit(corpus, module=Replica, devices=2, strategy=strategy, max_epochs=1, **more)

    parallel = {1: replicas(1, folder=folder / "replica"), 2: replicas(2)}
    parallel["resumed"] = replicas(1, resume=folder / "replica/batch-2.ckpt")

    example = runpy.run_path(str(ROOT / "examples" / "train_lightning.py"))["main"]
    arguments = [corpus, corpus, "--out", folder / "example", "--devices", 2, "--max-duration", 1, "--epochs"]
    runs = [example([*map(str, arguments), epochs]) for epochs in "12"]
    losses = [(run.global_step, run.callback_metrics["val_loss"].item()) for run in runs]
    return {"whole": whole, "limited": limited, "first": first, "losses": losses, "path": chosen[0][0]} | parallel


@pytest.fixture(scope="module")
def ranks(corpus, tmp_path_factory):
    return run_ranks(on_two_ranks, 2, corpus, tmp_path_factory.mktemp("ranks"), free_port(), init=False, timeout=200)


def test_uneven_ranks_see_each_sample_once_and_stay_identical(ranks):
    first, second = (rank["whole"] for rank in ranks)
    steps = first["steps"] + second["steps"]
    assert any("<filler>" in names for _, names, _ in steps)
    for epoch in range(EPOCHS):
        assert sorted(real_ids(steps, epoch)) == NAMES
    assert real_ids(steps, 0) != real_ids(steps, 1)
    assert first["weight"] == second["weight"] != [1.0] * 4
    assert first["items"] == second["items"] == len(NAMES)


def test_validation_fires_every_epoch_with_the_exact_mean(ranks):
    mean = sum(len(signal("", seconds)) for seconds in DURATIONS) / len(DURATIONS)
    for rank in ranks:
        for run in rank["whole"], rank["limited"]:
            assert run["validations"] == [(epoch, pytest.approx(mean)) for epoch in range(EPOCHS)]


def test_limited_epochs_carry_on_through_the_data(ranks):
    for rank in ranks:
        limited, whole = rank["limited"]["steps"], rank["whole"]["steps"]
        assert [epoch for epoch, *_ in limited] == [0, 0, 1, 1, 2, 2]
        assert [step[1:] for step in limited] == [step[1:] for step in whole[:6]]


def test_until_first_needs_no_fillers(ranks):
    first, second = (rank["first"]["steps"] for rank in ranks)
    assert len(first) == len(second) > 0
    assert not any("<filler>" in names for _, names, _ in first + second)
    assert set(real_ids(first + second)) < set(NAMES)


def test_model_parallel_processes_share_their_replicas_batches(ranks):
    first, second = ranks
    assert first[1]["steps"] == second[1]["steps"] and sorted(real_ids(first[1]["steps"])) == NAMES
    assert sorted(real_ids(first[2]["steps"] + second[2]["steps"])) == NAMES
    assert first["resumed"]["steps"] == second["resumed"]["steps"] == first[1]["steps"][2:]
    mean = sum(len(signal("", seconds)) for seconds in DURATIONS) / len(DURATIONS)
    for replicas in 1, 2:
        assert first[replicas]["validations"] == [(0, pytest.approx(mean))]


def test_two_ranks_checkpoint_resumes_on_one(ranks, corpus):
    before = [name for rank in ranks for name in real_ids(rank["whole"]["steps"][:2])]
    after = real_ids(fit(corpus, resume=ranks[0]["path"], max_epochs=1)["steps"])
    assert sorted(before + after) == NAMES


def test_the_example_learns_and_resumes(ranks):
    (steps, loss), (more_steps, later_loss) = ranks[0]["losses"]
    assert ranks[0]["losses"] == ranks[1]["losses"]
    assert 0 < later_loss < loss
    assert 0 < steps < more_steps


@pytest.mark.parametrize(
    "options",
    [{}, {"limit_val_batches": 0}, {"limit_train_batches": 3}, {"limit_train_batches": 11}, {"val_check_interval": 3}],
    ids=str,
)
def test_every_checkpoint_resumes_exactly(corpus, tmp_path, options):
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "limit_val_batches": 1} | options
    whole = fit(corpus, tmp_path, **options)
    check_resumes(corpus, whole, whole["saved"], **options)


@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, RestoringLate])
def test_a_module_that_estimates_its_steps_resumes_and_saves_again(corpus, tmp_path, strategy):
    def run(folder, resume=None):
        options = {"max_epochs": 2, "num_sanity_val_steps": 0, "limit_val_batches": 1}
        return fit(corpus, tmp_path / folder, resume, module=Estimating, strategy=strategy(), **options)

    whole = run("whole")
    epoch_end = next(saved for saved in whole["saved"] if saved[0].stem.startswith("epoch"))
    for path, done in whole["saved"][0], whole["saved"][3], epoch_end:
        resumed = run("resumed", path)
        assert (resumed["steps"], resumed["weight"]) == (whole["steps"][done:], whole["weight"]), path.name
    path, more = resumed["saved"][0]
    assert run("again", path)["steps"] == whole["steps"][done + more :] != []


class OnPlainBatches(Probe):
    def validation_step(self, batch):
        self.log("length", 0.0, batch_size=1)


@pytest.mark.parametrize("remedy", [None, "set_epoch", "DataModule", "no limit"])
def test_limited_epochs_on_a_plain_loader_draw_a_warning_whose_remedies_work(corpus, remedy):
    train, probe = loader(corpus, max_items=2), OnPlainBatches()
    fitter = trainer(max_epochs=4, limit_train_batches=None if remedy == "no limit" else 2, limit_val_batches=1)
    if remedy == "set_epoch":
        probe.on_train_epoch_end = lambda: train.set_epoch(probe.current_epoch + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitter.fit(probe, DataModule(train, val=loader(corpus, max_items=2)) if remedy == "DataModule" else train)

    messages = [str(warning.message) for warning in caught if "set_epoch" in str(warning.message)]
    epochs = {tuple(real_ids(probe.steps, epoch)) for epoch in range(4)}
    if remedy:
        assert not messages and len(epochs) == 4
    else:
        assert len(messages) == len(epochs) == 1 and "DataModule" in messages[0]


def test_a_limit_beyond_the_data_still_validates(corpus):
    run = fit(corpus, limit_train_batches=30, max_epochs=2)
    assert [epoch for epoch, _ in run["validations"]] == [0, 1]
    names = real_ids(run["steps"])
    assert sorted(names[: len(NAMES)]) == sorted(names[len(NAMES) : 2 * len(NAMES)]) == NAMES


def test_the_batch_fetched_ahead_survives_a_stop_or_an_error(corpus, tmp_path):
    expected = [step[1:] for step in fit(corpus)["steps"]]
    module, probe = data(corpus), Probe(fail_at=5)
    stopped = trainer(max_steps=3)
    stopped.fit(probe, datamodule=module)
    stopped.save_checkpoint(tmp_path / "stopped.ckpt")
    with pytest.raises(MemoryError):
        trainer().fit(probe, datamodule=module)
    probe.fail_at = None
    trainer(max_steps=4).fit(probe, datamodule=module)
    assert [step[1:] for step in probe.steps] == expected[:9]
    resumed = fit(corpus, resume=tmp_path / "stopped.ckpt", max_steps=12)
    assert [step[1:] for step in resumed["steps"]] == expected[3:12]


def test_overfitting_repeats_its_batches(corpus):
    steps = [step[1:] for step in fit(corpus, overfit_batches=2)["steps"]]
    assert steps == steps[:2] * EPOCHS


def test_stages_are_optional_and_take_several_loaders(corpus):
    probe = Probe()
    trainer(max_epochs=1).fit(probe, datamodule=DataModule(loader(corpus)))
    assert sorted(real_ids(probe.steps)) == NAMES and not probe.validations
    sets = [loader(corpus, max_sample_duration=0.5), loader(corpus, min_sample_duration=0.5)]
    short, long = trainer().test(probe, datamodule=DataModule(test=sets), verbose=False)
    assert short["length/dataloader_idx_0"] == pytest.approx(sum(DURATIONS[:14]) / 14 * 16000)
    assert long["length/dataloader_idx_1"] == pytest.approx(sum(DURATIONS[14:]) / 3 * 16000)


def test_misuse_is_named(corpus):
    with pytest.raises(TypeError, match="Loader, not ShardDataset"):
        DataModule(loader(corpus).dataset)
    with pytest.raises(RuntimeError, match="datamodule="):
        next(iter(data(corpus).train_dataloader()))
    with pytest.raises(streamload.DataError, match="no batches"):
        idle = [loader(corpus, rank=rank, world_size=40) for rank in range(40)]
        trainer().fit(Probe(), datamodule=DataModule(next(one for one in idle if not one.num_batches())))


def test_a_private_part_that_lightning_has_lost_is_named(corpus):
    module = data(corpus)
    module.trainer = trainer()
    del module.trainer._checkpoint_connector._loaded_checkpoint
    with pytest.raises(ImportError, match=r"no _checkpoint_connector._loaded_checkpoint.*install"):
        next(iter(module.train_dataloader()))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    with pytest.raises(ImportError, match="'lightning' extra"):
        runpy.run_path(sys.modules[DataModule.__module__].__file__)


@pytest.mark.parametrize("stage", ["train", "val", "test"])
def test_virtual_ranks_are_refused(corpus, stage):
    with pytest.raises(ValueError, match="virtual_ranks; leave that out, or write a loop around lockstep"):
        DataModule(**{stage: loader(corpus, virtual_ranks=2)})
