"""A loader's epochs and resumes, with no data and no workers."""

import pytest

from streamload import DataError
from streamload.loading.state.progress import Progress, Run
from streamload.loading.state.saved import Fingerprint
from streamload.pipeline.job import Report
from streamload.sampling.batching.budget import Budget
from streamload.sampling.layout import Layout
from streamload.sampling.resume.history import MixSettings, Stage

SMALL, LARGE = Layout(1, 2, Budget(10.0), 100.0), Layout(8, 4, Budget(20.0), 100.0)
DATASET = Fingerprint({"data": "a", "seed": 0}, {"shuffle": True})


def at(epoch, progress=None):
    progress = progress or Progress(Run())
    progress.set_epoch(epoch)
    return progress


def take(progress, steps, layout=SMALL):
    progress.begin(layout)
    for _ in range(steps):
        progress.step(Report())
    return progress


def finished(progress):
    progress.finish(Report())
    return progress


def reloaded(progress, dataset=DATASET):
    return Progress.from_state(progress.to_state(DATASET), dataset)


def test_an_abandoned_pass_starts_over_from_the_loaded_place_unless_it_is_endless():
    assert take(take(at(0), 5), 1).place.step == 1
    resumed = take(reloaded(take(at(0), 5)), 3)
    assert resumed.place.step == 8 and take(resumed, 1).place.step == 6
    assert take(take(Progress(Run(mix=MixSettings(endless=True))), 5), 1).place.step == 6


def test_each_change_of_layout_adds_a_stage_once_it_has_steps():
    saved = take(at(0), 5)
    assert take(reloaded(saved), 2).place.stages == (Stage(SMALL, 7),)
    assert take(reloaded(saved), 2, LARGE).place.stages == (Stage(SMALL, 5), Stage(LARGE, 2))
    assert reloaded(take(reloaded(saved), 0, LARGE)).place == saved.place


def test_only_another_epoch_drops_the_place():
    saved = take(at(3), 5)
    assert take(at(3, reloaded(saved)), 0).place.step == 5
    earlier = at(2, reloaded(saved))
    assert not earlier.next_pass_is_empty and take(earlier, 0).place.step == 0
    following = finished(take(reloaded(saved), 1)).place
    assert (following.epoch, following.step) == (4, 0)


def test_a_loop_that_resumes_by_naming_the_finished_epoch_gets_one_empty_pass():
    assert at(3, finished(take(at(3), 5))).place == at(3).place  # without a resume, that repeats the epoch
    saved = finished(take(at(3), 5))
    named = at(3, reloaded(saved))
    assert named.next_pass_is_empty and named.place.epoch == 4
    assert not at(4, named).next_pass_is_empty
    assert at(3, take(at(3, reloaded(saved)), 0)).place == at(3).place


@pytest.mark.parametrize("options", [{"shuffle": False}, {}, {"shuffle": True, "load": ["codes"]}])
def test_options_may_change_between_epochs_only(options):
    other = DATASET._replace(options=options)
    with pytest.raises(DataError, match="belongs to another run"):
        reloaded(take(at(0), 1), other)
    between = finished(take(at(0), 1))
    assert reloaded(between, other).place.epoch == 1
    with pytest.raises(DataError, match="seed was 0 and is now 1"):
        reloaded(between, DATASET._replace(identity={"data": "a", "seed": 1}))
