"""A loader's epochs and resumes, as pure values: no data and no workers."""

import pytest

from streamload import DataError
from streamload.loading.state.progress import Progress
from streamload.loading.state.saved import Fingerprint
from streamload.sampling.batching.batchers import Budget
from streamload.sampling.layout import Layout
from streamload.sampling.resume.history import Stage

SMALL, LARGE = Layout(1, 2, Budget(10.0), 100.0), Layout(8, 4, Budget(20.0), 100.0)
DATASET = Fingerprint({"data": "a", "seed": 0}, {"shuffle": True})


def take(progress, steps, layout=SMALL, **how):
    progress = progress.begin(layout, **how)
    for _ in range(steps):
        progress = progress.advance()
    return progress


def reloaded(progress, dataset=DATASET):
    return Progress.from_state(progress.to_state(DATASET), dataset)


def test_a_transition_leaves_its_value_alone():
    progress = take(Progress(), 2)
    later = [progress.advance(), progress.finish(), progress.set_epoch(4), progress.begin(LARGE)]
    assert progress == take(Progress(), 2) and progress not in later
    with pytest.raises(AttributeError):
        progress.epoch = 1


def test_an_abandoned_pass_starts_over_from_the_loaded_place_unless_it_carries_on():
    assert take(take(Progress(), 5), 1).step == 1
    resumed = take(reloaded(take(Progress(), 5)), 3)
    assert (resumed.step, take(resumed, 1).step, take(resumed, 1, carry_on=True).step) == (8, 6, 9)


def test_each_change_of_layout_adds_a_stage_once_it_has_steps():
    resumed = reloaded(take(Progress(), 5))
    assert take(resumed, 2).reached == (Stage(SMALL, 7),)
    assert take(resumed, 2, LARGE).reached == (Stage(SMALL, 5), Stage(LARGE, 2))
    assert reloaded(take(resumed, 0, LARGE)) == resumed


def test_only_another_epoch_drops_the_place():
    resumed = reloaded(take(Progress(3), 5))
    assert take(resumed.set_epoch(3), 0).step == 5
    assert take(resumed.set_epoch(2), 0).step == 0 and not resumed.set_epoch(2).next_pass_is_empty
    assert (take(resumed, 1).finish().epoch, take(resumed, 1).finish().step) == (4, 0)


def test_a_loop_that_resumes_by_naming_the_finished_epoch_gets_one_empty_pass():
    finished = take(Progress(3), 5).finish()
    assert finished.set_epoch(3) == Progress(3)  # without a resume, that repeats the epoch
    named = reloaded(finished).set_epoch(3)
    assert named.next_pass_is_empty and named.epoch == 4
    assert not named.set_epoch(4).next_pass_is_empty
    assert named.begin(SMALL).set_epoch(3) == Progress(3)


@pytest.mark.parametrize("options", [{"shuffle": False}, {}, {"shuffle": True, "load": ["codes"]}])
def test_options_may_change_between_epochs_only(options):
    within, other = take(Progress(), 1), DATASET._replace(options=options)
    assert reloaded(within.finish(), other).epoch == 1
    with pytest.raises(DataError, match="belongs to another run"):
        reloaded(within, other)
    with pytest.raises(DataError, match="seed was 0 and is now 1"):
        reloaded(within.finish(), DATASET._replace(identity={"data": "a", "seed": 1}))
