import contextlib
import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.processes import run_ranks
from support.sets import ids, imprint, lengths, loader, make_shards, signal
from torch.nn.parallel import DistributedDataParallel

import streamload

ACCUMULATE = 4


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """With a cap on items, the rank that gets the short clips has far more batches."""
    return make_shards(tmp_path_factory.mktemp("uneven"), [1.0] * 12 + [0.2] * 60, shuffle=False)


def uneven_loader(shards, workers=2, **options):
    return loader(shards, workers, shuffle=False, max_items=4, **options)


def _model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(100, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def _loss(model, batch):
    return (model(10 * batch["audio"][:, :100]) - 1).square().sum()


def _train(rank, shards, sharded):
    model = _model()
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    steps, seen = streamload.lockstep(uneven_loader(shards)), []
    planned = steps.num_batches()
    for step, batch in enumerate(steps, 1):
        dist.all_reduce(items := torch.tensor(len(ids([batch]))))
        dist.barrier()
        assert items == batch["totals"]["items"] and batch["audio"].any()
        due = step % ACCUMULATE == 0
        with contextlib.nullcontext() if due or sharded else model.no_sync():
            (_loss(model, batch) * (not batch["filler"]) * dist.get_world_size() / batch["totals"]["items"]).backward()
        if due:
            optimizer.step()
            optimizer.zero_grad()
        seen.append(batch["filler"])
    assert planned == len(seen) and steps.stats()["fillers"] == sum(seen) and steps.epoch == 1
    return seen, [(weight.full_tensor() if sharded else weight).detach() for weight in model.parameters()]


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_training_equals_one_process_on_the_same_batches(uneven, sharded):
    if sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    (short, weights), (long, other) = run_ranks(_train, 2, uneven, sharded)
    assert len(short) == len(long) and sum(short) > ACCUMULATE and short.index(True) % ACCUMULATE and not any(long)
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ranks = [uneven_loader(uneven, rank=rank, world_size=2) for rank in range(2)]
    for step, batches in enumerate(itertools.zip_longest(*ranks), 1):
        batches = [batch for batch in batches if batch]
        (sum(_loss(model, batch) for batch in batches) / len(ids(batches))).backward()
        if step % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights, other, rtol=0, atol=0)
    torch.testing.assert_close(weights, [weight.detach() for weight in model.parameters()], rtol=0, atol=1e-6)


def _checkpoint_on_rank_0(rank, shards):
    steps, batches, states = streamload.lockstep(uneven_loader(shards)), [], []
    for batch in steps:
        batches.append(imprint(batch))
        states.append(steps.state_dict())
    dist.broadcast_object_list(states, 0)
    for cut in (1, 8, len(batches) - 1, len(batches)):
        steps.load_state_dict(states[cut - 1])
        assert list(map(imprint, steps)) == batches[cut:]
    return [names for names, _ in batches[:8]], states[7]


def test_rank_0_checkpoints_after_its_data_has_ended(uneven):
    (first, state), (second, _) = run_ranks(_checkpoint_on_rank_0, 2, uneven)
    assert first[-1][0] == "<filler>"
    alone = uneven_loader(uneven, 1)
    alone.load_state_dict(state)
    delivered = [name for names in first + second for name in names if name != "<filler>"] + ids(alone)
    assert sorted(delivered) == [f"utt{number:04d}" for number in range(72)]


def _all_batches(rank, source, options):
    return list(streamload.lockstep(loader(source, 2, **options)))


@pytest.mark.filterwarnings("ignore:.*cannot feed")
@pytest.mark.parametrize("indexed", [True, False])
def test_a_rank_without_any_data_gets_valid_fillers(tmp_path, indexed):
    one = make_shards(tmp_path, [0.5])
    ranks = run_ranks(_all_batches, 3, one if indexed else one / "shard-000000.tar", {"features": streamload.Fbank()})
    assert sorted(batch["filler"] for (batch,) in ranks) == [False, True, True]
    for (batch,) in ranks:
        assert batch["features"].shape[1:] == (50, 80) and batch["text"][0] == "word"
        assert batch["totals"] == {"items": 1, "characters": 4, "features_lens": 50}


def _until_first(rank, shards):
    steps = streamload.lockstep(uneven_loader(shards), until="first")
    planned, batches = steps.num_batches(), list(steps)
    assert steps.num_batches(epoch=0) == planned and steps.epoch == 1
    return planned, [batch["filler"] for batch in batches], len(ids(batches)), steps.stats()


def test_stopping_at_the_first_rank_counts_what_was_left(uneven):
    ranks = run_ranks(_until_first, 2, uneven)
    for planned, fillers, samples, stats in ranks:
        assert fillers == [False] * planned == ranks[0][1] and stats["samples"] == samples
    assert [stats["left_over"] for *_, stats in ranks] == [0, 72 - ranks[0][2] - ranks[1][2]]


def _two_replicas_of_two(rank, shards):
    def steps(part, until="last", group=None, **options):
        own = uneven_loader(shards, 0, rank=part, world_size=2, **options)
        return streamload.lockstep(own, until=until, group=group)

    def fail_on_the_last_process(sample, rng):
        return 1 / (rank < 3) and sample

    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    cases = {"adjacent": steps(rank // 2), "alternating": steps(rank % 2), "group": steps(rank // 2, group=across)}
    cases["first"] = steps(rank // 2, "first")
    results = {name: (case.num_batches(), [batch["totals"] for batch in case]) for name, case in cases.items()}
    with pytest.raises(Exception, match="division by zero" if rank == 3 else "failed on another rank"):
        list(steps(rank // 2, transforms=[fail_on_the_last_process]))
    with pytest.raises(streamload.DataError, match="seed is 0 on rank 0 and 1 on rank 3"):
        list(steps(rank // 2, seed=rank // 3))
    return results


def test_processes_of_one_replica_count_once(uneven):
    parts = [list(uneven_loader(uneven, 0, rank=rank, world_size=2)) for rank in range(2)]
    steps = [[batch for batch in step if batch] for step in itertools.zip_longest(*parts)]
    totals = [
        {
            "items": len(ids(step)),
            "characters": sum(len(text) for batch in step for text in batch["text"]),
            "audio_lens": sum(int(batch["audio_lens"].sum()) for batch in step),
        }
        for step in steps
    ]
    fewest = min(map(len, parts))
    assert fewest < len(steps)
    for results in run_ranks(_two_replicas_of_two, 4, uneven):
        assert results["adjacent"] == results["alternating"] == results["group"] == (len(steps), totals)
        assert results["first"] == (fewest, totals[:fewest])


def _vary_keys(batch, rng):
    """Some of 40 keys, in any order, under a name that a filler may have too."""
    numbers = rng.permutation(40)[: rng.choice([0, 1, 3, 40])]
    added = {f"k{number}_lens": batch["audio_lens"] + number for number in numbers}
    return added | batch | ({"stand_in_lens": batch["audio_lens"]} if batch["filler"] else {})


def _with_varying_keys(rank, shards):
    steps = []
    for batch in streamload.lockstep(uneven_loader(shards, 0, batch_transforms=[_vary_keys])):
        own = {name: int(value.sum()) for name, value in batch.items() if name.endswith("_lens")}
        own |= {"items": len(batch["id"]), "characters": len("".join(batch["text"]))}
        steps.append((dict.fromkeys(own, 0) if batch["filler"] else own, batch["totals"]))

    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
    ):
        collectives = [reduce.call_count + gather.call_count for _ in streamload.lockstep(uneven_loader(shards, 0))]
    return steps, {later - earlier for earlier, later in itertools.pairwise(collectives)}


def test_totals_are_added_by_name_in_one_collective(uneven):
    ranks, collectives_per_step = zip(*run_ranks(_with_varying_keys, 3, uneven))
    for step in zip(*ranks, strict=True):
        names = {name for own, _ in step for name in own}
        expected = {name: sum(own.get(name, 0) for own, _ in step) for name in names}
        assert [totals for _, totals in step] == [expected] * 3
    assert any("stand_in_lens" in totals for _, totals in ranks[0])
    assert any(len(totals) > 40 for _, totals in ranks[0])
    assert collectives_per_step == ({1}, {1}, {1})


def _validate(rank, shards, workers):
    names, metric = [], torch.zeros((), dtype=torch.float64)
    for batch in streamload.lockstep(loader(shards, workers, shuffle=False)):
        names += ids([batch])
        dist.all_reduce(part := batch["audio"].double().abs().sum() * (not batch["filler"]))
        metric += part
    return names, float(metric)


def test_validation_is_the_same_on_any_layout(tmp_path):
    shards = make_shards(tmp_path, lengths(101))
    expected = sum(abs(signal(f"utt{n:04d}", seconds)).sum(dtype="f8") for n, seconds in enumerate(lengths(101)))
    for ranks, workers in ((1, 0), (2, 2), (3, 4)):
        results = run_ranks(_validate, ranks, shards, workers)
        assert sorted(name for names, _ in results for name in names) == [f"utt{n:04d}" for n in range(101)]
        assert [metric for _, metric in results] == [expected] * ranks


def _errors(rank, shards, other, fielded):
    def fail(sample, rng):
        return 1 / (rank == 0) and sample

    wrong_epoch = loader(shards)
    wrong_epoch.set_epoch(rank)
    cases = [loader(shards, seed=rank), loader(other if rank else shards), loader(shards, rank=0, world_size=2)]
    cases.append(loader(fielded, load=["audio", "clean"][: 1 + rank]))  # only rank 1's state lists its fields
    messages = []
    for case in [*cases, wrong_epoch, loader(shards, 1, transforms=[fail])]:
        with pytest.raises(Exception) as caught:
            list(streamload.lockstep(case))
        messages.append(str(caught.value))
    return messages


def test_ranks_are_told_of_mismatches_and_of_each_others_errors(shards, uneven, fielded):
    ranks = run_ranks(_errors, 2, shards, uneven, fielded)
    for seed, data, part, fields, epoch, _ in ranks:
        assert "load is None on rank 0 and {'audio'" in fields
        assert "seed is 0 on rank 0 and 1 on rank 1" in seed and "data is '200 samples" in data
        assert "took the parts [0]" in part and "epoch is 0 on rank 0 and 1 on rank 1" in epoch
    assert "another rank" in ranks[0][-1] and "division by zero" in ranks[1][-1]


def _stall(rank, shards):
    try:
        for step, _ in enumerate(streamload.lockstep(loader(shards), timeout=3)):
            time.sleep(5 if (rank, step) == (1, 2) else 0)
    except RuntimeError as error:
        return str(error)


def test_a_timeout_is_not_the_end_of_data(shards):
    assert all("lost contact" in message for message in run_ranks(_stall, 2, shards))


def test_without_a_process_group_it_is_the_loader(shards):
    batches = list(streamload.lockstep(loader(shards, 1)))
    assert ids(batches) == ids(loader(shards, 1))
    assert all(batch["totals"]["audio_lens"] == batch["audio_lens"].sum() for batch in batches)
