"""The search and its words, on trials whose speeds are given."""

from collections import Counter

import numpy as np
import pytest

import stoker
from stoker import Processes, Shuffle, Stats
from stoker.tools.profiling import study as studies
from stoker.tools.profiling.findings import record_of
from stoker.tools.profiling.settings import Settings
from stoker.tools.profiling.trial import Trial
from stoker.tools.report import Steps
from tests.readers.plugins import Numbers, write

GIVEN = Settings(4, Shuffle())


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Gives a study and its record. `speed` is told the settings and how often they have run before."""
    data, clock, runs = stoker.open(write(tmp_path / "data", [10] * 10), reader=Numbers), [0.0], Counter()
    monkeypatch.setattr(studies, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("stoker.tools.profiling.settings.usable_cpus", lambda: 2)

    def run(speed, step=0.0, given=GIVEN, start=0.0):
        def measure(dataset, settings, seed, step, seconds, limit, watch):
            clock[0] += min(start + seconds, limit)
            rate = speed(settings, runs[settings])
            runs[settings] += 1
            if rate is None or start > limit:
                return None
            wait = max(settings.batch_size / rate - step, 0)
            stats = Stats(settings.batch_size, 1, 8, wait + step, wait, {"read": 0.9, "collate": 0.1}, 0, 0, 0, 0, {})
            return Trial(settings, Steps([0], [wait], [step]), stats, stats, 1.0, None)

        monkeypatch.setattr(studies, "measure", measure)
        study = studies.run_study(data, given, step, 20, True, lambda *_: None)
        assert clock[0] <= 20
        return study, record_of(study, {}, [])

    return run


def test_the_fastest_setting_is_advised_with_what_it_gave(outcome):
    _, run = outcome(lambda settings, _: {Processes(2): 1900, 8: 1300}.get(settings.workers, 1000))
    assert run.verdict.startswith("The loader gives 1,000 rows/s. The limit is the reader, which is 90% of the work")
    assert run.verdict.endswith("Set workers=Processes(2): it gave 1,900 rows/s, 1.9× as many.")
    assert run.charts[0].marked == "workers=Processes(2)" and run.charts[0].values["workers=8"] == pytest.approx(1300)


def test_of_settings_that_are_as_fast_the_cheapest_is_advised(outcome):
    study, _ = outcome(lambda settings, _: {Processes(2): 2050, 8: 2020, 2: 2000}.get(settings.workers, 1000))
    assert study.better.workers == 2


def test_a_cache_that_the_first_trial_warmed_is_no_gain(outcome):
    _, run = outcome(lambda settings, before: 100 if settings == GIVEN and not before else 1000)
    assert run.verdict.endswith("No setting that was tried was clearly faster.")
    assert any("10.0× as fast the second time" in warning for warning in run.warnings)


def test_a_gain_that_does_not_come_twice_is_not_advised(outcome):
    study, run = outcome(lambda settings, before: 3000 if settings.workers == 8 and not before else 1000)
    assert study.better is None and "workers=8: 3,000, then 1,000 rows/s" in run.facts["Tried"]


def test_a_change_that_the_model_would_see_is_told_apart(outcome):
    _, run = outcome(lambda settings, _: 250 * settings.batch_size * (2 if settings.workers == 2 else 1))
    assert "Set workers=2: it gave 2,000" in run.verdict
    assert "With batch_size=16 as well, which changes the size of a batch, it gave 8,000 rows/s, 4.0×" in run.verdict


def test_a_shuffle_by_files_is_tried_where_they_outgrow_a_window(outcome):
    _, run = outcome(lambda settings, _: 900 if settings.shuffle.mode else 100, given=Settings(4, Shuffle(160)))
    assert 'With shuffle=Shuffle(memory="160B", mode="blocks"), which changes the order of rows' in run.verdict


def test_a_loader_that_keeps_up_is_not_tuned(outcome):
    study, run = outcome(lambda *_: 1000, step=0.02)
    assert "gives 200 rows/s and keeps up" in run.verdict and "With no step it gave 1,000 rows/s" in run.verdict
    assert list(study.trials) == [GIVEN] and run.passed


def test_a_step_that_waits_is_told_how_much(outcome):
    _, run = outcome(lambda settings, _: 100 if settings.workers is None else 1000, step=0.02)
    assert "a step of 20 ms waits for it 50% of the time" in run.verdict and run.passed is False
    assert run.verdict.endswith("it gave 200 rows/s, 2.0× as many, and the step waited 0% of the time.")


def test_a_setting_that_keeps_up_is_preferred_to_a_cheaper_one_that_nearly_does(outcome):
    study, _ = outcome(lambda settings, _: {None: 100, 2: 188}.get(settings.workers, 1000), step=0.02)
    assert study.better.workers == 8


def test_settings_that_fail_are_reported(outcome):
    def speed(settings, _):
        if settings.workers == Processes(2):
            raise TypeError("it cannot be sent")
        return None if settings.workers == 8 else 1000

    unsettled = outcome(speed)[1].facts["Unsettled"]
    assert "workers=8: no batch came" in unsettled and "failed with TypeError: it cannot be sent" in unsettled


def test_slow_starts_leave_settings_untried_and_keep_to_the_time(outcome):
    study, run = outcome(lambda settings, _: 1000 if settings.workers else 100, start=4)
    assert study.better is None and "no time" in run.facts["Unsettled"]
    assert "No setting" not in run.verdict and "--seconds" in run.verdict


def test_written_settings_are_arguments_of_a_loader():
    settings = Settings(3, Shuffle("1GiB", mode="blocks"), Processes(2), 7, skip_errors=1, world_size=2)
    assert eval(f"Settings({settings.written()})") == settings
    assert len(settings.loader(stoker.from_arrays(np.arange(12)), 0)) == 2
