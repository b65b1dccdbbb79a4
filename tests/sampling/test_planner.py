"""Seeded property tests of the planner, on index rows alone."""

import itertools
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace
from support.planner import (
    Synthetic,
    asr_like,
    counts,
    keys,
    plan_of,
    random_layout,
    random_source,
    run,
    seconds,
    seen,
)

from streamload.sampling.batching.batchers import DurationBatcher
from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.ordering import Ordering
from streamload.sampling.layout import Layout, PlanData
from streamload.sampling.order.items import COST, LENGTH, TOKENS
from streamload.sampling.resume.history import Stage


@pytest.mark.parametrize("seed", range(60))
def test_once_and_bounded_for_any_layout(seed):
    rng = np.random.default_rng(seed)
    source, layout = random_source(rng), random_layout(rng)
    data = PlanData([source.quota()], None if seed % 5 == 0 else seed)
    ranks = run(data, [Stage(layout, 0)], epoch=seed % 3)
    assert seen(ranks) == source.samples
    budget = layout.budget
    for _, items in itertools.chain(*ranks):
        longest = items[:, LENGTH].max() / 1e6
        assert len(items) * longest <= budget.max_duration
        assert len(items) <= (budget.max_items or np.inf)
        assert len(items) * items[:, TOKENS].max() <= (budget.max_tokens or np.inf)
        penalised = longest + longest**2 / (budget.quadratic_duration or np.inf)
        assert len(items) == 1 or len(items) * penalised <= budget.max_duration + 1e-6
    assert counts(data, [Stage(layout, 0)], seed % 3) == list(map(len, ranks))


def test_one_shard_feeds_eight_consumers_equally():
    source = asr_like(2000, 1)
    ranks = run(PlanData([source.quota()], 0), [Stage(Layout(4, 2, Budget(100), 1000), 0)])
    assert seen(ranks) == source.samples
    assert np.ptp([seconds(steps) for steps in ranks]) < 0.05 * seconds(ranks[0])


def test_fewer_samples_than_consumers():
    source = Synthetic([[1.0, 2.0], [3.0]])
    assert seen(run(PlanData([source.quota()], 0), [Stage(Layout(4, 4, Budget(10), 1000), 0)])) == source.samples


@pytest.mark.parametrize("seed", range(3))
def test_balanced_by_audio_time_not_by_shard_count(seed):
    source = Synthetic([[2.0] * 500] * 8 + [[20.0] * 500] * 8)
    ranks = run(PlanData([source.quota()], seed), [Stage(Layout(4, 2, Budget(200), 1000), 0)])
    assert np.ptp([seconds(steps) for steps in ranks]) < 0.01 * seconds(ranks[0])
    assert np.ptp([len(steps) for steps in ranks]) <= 4


@pytest.mark.parametrize(("samples", "ranks", "workers"), [(3000, 2, 1), (20_000, 4, 2), (120_000, 8, 8)])
def test_balanced_to_within_a_few_samples_however_large_the_corpus(samples, ranks, workers):
    data = PlanData([asr_like(samples, samples // 1000).quota()], 0)
    totals = [seconds(steps) for steps in run(data, [Stage(Layout(ranks, workers, Budget(600), 2000), 0)])]
    assert np.ptp(totals) <= 6 * 30  # the longest sample has 30 s


def test_balanced_ranks_meet_batches_of_like_length_with_little_padding():
    ranks = run(PlanData([asr_like(120_000, 60).quota()], 0), [Stage(Layout(4, 2, Budget(600), 1500), 0)])
    longest = np.array([[step.items[:, LENGTH].max() for step in steps] for steps in zip(*ranks)])
    assert np.median(longest.max(axis=1) / longest.min(axis=1)) < 1.1
    assert abs(np.corrcoef(longest[:, 0], np.arange(len(longest)))[0, 1]) < 0.1  # no sweep from short to long
    padded = sum(len(items) * items[:, LENGTH].max() for _, items in itertools.chain(*ranks)) / 1e6
    assert 1 - sum(map(seconds, ranks)) / padded < 0.03


def test_no_batch_is_a_runt():
    for count in (11, 101, 109, 1001):
        items = Synthetic([[1.0] * count]).placed([(0, 0)])[0, 0].items
        sizes = [len(batch) for batch in DurationBatcher(items, Budget(10), Ordering(shuffle=True)).batches()]
        assert len(sizes) == -(-count // 10) and max(sizes) - min(sizes) <= 1


def test_order_and_membership_change_with_epoch_and_seed_only():
    source, stages = asr_like(3000, 6), [Stage(Layout(2, 2, Budget(100), 1000), 0)]

    def batches(seed, epoch):
        return [
            frozenset(keys([step])) for steps in run(PlanData([source.quota()], seed), stages, epoch) for step in steps
        ]

    assert batches(0, 1) == batches(0, 1)
    assert len(set(batches(0, 0)) & set(batches(0, 1))) <= 2
    assert len(set(batches(1, 0)) & set(batches(0, 1))) <= 2
    assert batches(None, 0) == batches(None, 1)


def pairs_and_padding(data, layout, epoch):
    steps = list(itertools.chain(*run(data, [Stage(layout, 0)], epoch)))
    padded = sum(len(items) * items[:, LENGTH].max() for _, items in steps) / 1e6
    pairs = {pair for step in steps for pair in itertools.combinations(sorted(keys([step])), 2)}
    return pairs, 1 - seconds(steps) / padded


@pytest.mark.parametrize(
    ("samples", "budget", "ranks"),
    [
        (1920, Budget(None, batch_size=16), 1),
        (4000, Budget(None, batch_size=16), 1),
        (2000, Budget(None, batch_size=16), 2),
        (480, Budget(None, batch_size=4), 1),
        (2100, Budget(150), 1),
        (8500, Budget(600), 1),
    ],
)
def test_few_pairs_meet_again_on_a_small_set_and_padding_stays_low(samples, budget, ranks):
    data = PlanData([asr_like(samples, 3).filled_as(budget).quota()], 0, may_share_windows=True)
    (first, padding), (second, _) = (pairs_and_padding(data, Layout(ranks, 2, budget, 2000), at) for at in (0, 1))
    assert len(first & second) < 0.3 * len(first) and padding < 0.06  # 30 buckets pad these by 3 to 4.5%


@pytest.mark.parametrize("how", [{"pad_to": 30}, {"bucket": False}])
@pytest.mark.parametrize("size", [{"max_duration": 480}, {"max_duration": None, "batch_size": 16}])
def test_batches_are_drawn_at_random_where_sorting_is_off_or_saves_nothing(size, how):
    budget = Budget(**size, **how)
    source = asr_like(2000, 2).filled_as(budget)
    (steps,) = run(PlanData([source.quota()], 0), [Stage(Layout(1, 1, budget, 2000), 0)])
    lengths = [items[:, LENGTH] for _, items in steps]
    assert np.mean([batch.std() for batch in lengths]) > 0.85 * np.concatenate(lengths).std()
    assert seen([steps]) == source.samples and all(len(one) * one.max() <= budget.micros for one in lengths)


@pytest.mark.parametrize(
    "budget", [Budget(600), Budget(100, bucket=False), Budget(None, batch_size=32), Budget(None, pack=8000)], ids=str
)
@pytest.mark.parametrize(("small", "passes", "ranks"), [(1000, 18, 8), (200, 30, 2), (300, 6, 1)])
def test_no_batch_holds_a_sample_of_an_upsampled_source_twice(budget, small, passes, ranks):
    lengths = np.random.default_rng(1).uniform(2, 20, small)
    quotas = [asr_like(15_000, 10).filled_as(budget).quota(), Synthetic([lengths], 1).filled_as(budget).quota(passes)]
    steps = run(PlanData(quotas, 0, may_share_windows=True), [Stage(Layout(ranks, 2, budget, 2000), 0)])
    assert max(seen(steps).values()) == passes
    assert all(len(set(keys([step]))) == len(step.items) for step in itertools.chain(*steps))


def test_a_source_that_is_too_small_to_keep_its_copies_apart_is_still_drawn():
    sources = [asr_like(500, 1).quota(), Synthetic([[5.0]], 1).quota(900)]
    assert seen(run(PlanData(sources, 0), [Stage(Layout(1, 1, Budget(100), 2000), 0)]))[1, 0, 0] == 900


@pytest.mark.parametrize("seed", range(12))
def test_resuming_at_any_step_gives_the_rest(seed):
    rng = np.random.default_rng(seed)
    sources = [random_source(rng, number, 4, 40) for number in range(2)]
    data = PlanData([source.quota(1.3) for source in sources], seed, by_source=seed % 3 == 0)
    layout = random_layout(rng, 3)
    whole = run(data, [Stage(layout, 0)])
    for cut in range(max(map(len, whole)) + 2):
        for rest, steps in zip(run(data, [Stage(layout, cut)]), whole):
            assert [keys([step]) for step in rest] == [keys([step]) for step in steps[cut:]]


@pytest.mark.parametrize("seed", range(40))
def test_changes_of_layout_lose_and_repeat_nothing(seed):
    rng = np.random.default_rng(seed)
    sources = [random_source(rng, number) for number in range(2)]
    data = PlanData([source.quota() for source in sources], seed, by_source=seed % 4 == 0)
    stages, delivered = [], Counter()
    for _ in range(4):
        layout = random_layout(rng, 20 if seed % 2 else 4)
        ranks = run(data, [*stages, Stage(layout, 0)])
        cut = int(rng.integers(1, 2 + max(map(len, ranks)) // 2))
        delivered += seen(steps[:cut] for steps in ranks)
        stages.append(Stage(layout, cut))
    assert delivered + seen(run(data, stages)) == sources[0].samples + sources[1].samples


@pytest.mark.parametrize(("old", "new"), [((2, 2), (3, 1)), ((2, 2), (2, 4)), ((24, 1), (5, 2))])
def test_the_rest_stays_balanced_on_a_new_layout(old, new):
    stages = [Stage(Layout(*old, Budget(100), 50), 500 // old[0]), Stage(Layout(*new, Budget(100), 50), 0)]
    totals = [seconds(steps) for steps in run(PlanData([asr_like(12_000, 9).quota()], 0), stages)]
    assert np.ptp(totals) < 0.05 * np.mean(totals)


@pytest.mark.parametrize("by_source", [False, True])
def test_an_endless_run_covers_pass_after_pass_across_a_change_of_layout(by_source):
    sources = [Synthetic([np.random.default_rng(n).uniform(1, 5, 100)] * 3, n) for n in range(2)]
    data = PlanData([source.quota() for source in sources], 0, endless=True, by_source=by_source)
    first, second = Layout(2, 2, Budget(30), 1000), Layout(3, 1, Budget(40), 1000)
    times = seen(run(data, [Stage(first, 0)], limit=100)) + seen(
        run(data, [Stage(first, 100), Stage(second, 0)], limit=100)
    )
    assert len(times) == 600 and min(times.values()) >= 7 and max(times.values()) - min(times.values()) <= 2


def test_flat_a_first_batch_opens_few_shards_of_many():
    source = asr_like(200_000, 2000)
    next(plan_of(PlanData([source.quota()], 0), [Stage(Layout(64, 4, Budget(600), 1000), 0)]).all_steps(37))
    assert 48 <= len(source.opened) <= 4 * 96  # four workers, each with a run or two in every lane


def random_shape(rng, kind):
    drop_last, most_items = bool(rng.integers(2)), rng.choice([None, 4])
    if kind == "batch_size":
        return Budget(None, batch_size=int(rng.integers(1, 30)), drop_last=drop_last, pad_to=rng.choice([None, 2.0]))
    if kind == "pack":
        limits = rng.choice([None, 60.0]), most_items, rng.choice([None, 400])
        return Budget(*limits, pack=int(rng.integers(510, 4000)), drop_last=drop_last)
    return Budget(float(rng.integers(21, 200)), most_items, pad_to=rng.choice([0.5, 3.0]).item())


def assert_fits(items, budget):
    assert len(items) <= (budget.max_items or budget.batch_size or np.inf)
    if budget.pack:
        assert items[:, COST].sum() <= budget.pack and items[:, LENGTH].sum() <= budget.micros
        assert items[:, TOKENS].sum() <= (budget.max_tokens or np.inf)
    else:
        assert len(items) * budget.width(items[:, LENGTH].max()) <= budget.micros


def dropped(data, stages):
    total, layout = 0, stages[-1].layout
    for rank in range(layout.ranks):
        plan = plan_of(data, stages, rank=rank)
        for group, worker in itertools.product(range(len(plan.groups)), range(layout.workers)):
            total += sum(window.dropped for window in plan.windows(group, rank, worker))
    return total


@pytest.mark.parametrize("kind", ["batch_size", "pack", "pad_to"])
@pytest.mark.parametrize("seed", range(16))
def test_every_shape_is_once_bounded_counted_and_resumable(kind, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng, kind)
    sources = [random_source(rng, number, 6, 80).filled_as(shape) for number in range(2)]
    data = PlanData([source.quota() for source in sources], seed or None, by_source=seed % 4 == 1)
    stages, delivered = [], Counter()
    for _ in range(3):
        layout = replace(random_layout(rng, 12 if seed % 2 else 4), budget=random_shape(rng, kind))
        whole = run(data, [*stages, Stage(layout, 0)])
        assert counts(data, [*stages, Stage(layout, 0)]) == list(map(len, whole))
        batches = [step.items for step in itertools.chain(*whole) if step.items is not None]
        for items in batches:
            assert_fits(items, layout.budget)
        short = sum(len(items) < (layout.budget.batch_size or 0) for items in batches)
        assert short <= (0 if layout.budget.drop_last else layout.ranks * layout.workers * len(data.batch_groups))

        everything = delivered + seen(whole)
        assert set(everything.values()) <= {1}
        missing = (sources[0].samples + sources[1].samples - everything).total()
        assert missing == dropped(data, [*stages, Stage(layout, 0)])

        cut = int(rng.integers(1, 2 + max(map(len, whole)) // 2))
        stages.append(Stage(layout, cut))
        for rest, steps in zip(run(data, stages), whole):
            assert [keys([step]) for step in rest] == [keys([step]) for step in steps[cut:]]
        delivered += seen(steps[:cut] for steps in whole)


def test_packs_are_full_and_hold_long_and_short_samples():
    source = asr_like(30_000, 10)
    budget = Budget(None, pack=round(20 * np.mean(np.concatenate(source.rows)["feature_frames"])))
    ranks = run(PlanData([source.filled_as(budget).quota()], 0), [Stage(Layout(2, 2, budget, 1000), 0)])
    packs = [items[:, COST] for _, items in itertools.chain(*ranks)]
    assert np.mean([pack.sum() for pack in packs]) > 0.995 * budget.pack
    # The packs' means vary as those of random draws do. Packing by length would part them widely.
    assert np.std([pack.mean() for pack in packs]) < 1.3 * np.concatenate(packs).std() / np.sqrt(20)
