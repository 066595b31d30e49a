"""Loaders on all ranks, put through anything that a trainer may do in any order, beside a model of the promises."""

import json
import os
import threading

import numpy as np
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from stoker import ByLength, Packed, Processes, Shuffle
from tests.doubles import eventually, plain
from tests.stateful.kinds import KINDS, with_runs
from tests.stateful.model import Model, Run, World

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")

# Many share a global batch of 12.
WORLDS = st.sampled_from([World(ranks, rows) for ranks in (2, 1, 3, 4) for rows in (12 // ranks, 12 // ranks, 1, 5)])
THREADS = st.sampled_from([2, None, 0, 1, 4])
PREFETCH = st.sampled_from(["256MiB", 1, 3])
SHUFFLES = st.one_of(
    st.builds(
        Shuffle, st.sampled_from([300, 1, 100, 1000]), mode=st.just("blocks"), lanes=st.none() | st.integers(1, 6)
    ),
    st.sampled_from([Shuffle(), Shuffle(200), Shuffle(1, mode="full")]),
    st.just(False),
)
GROUPINGS = st.one_of(
    st.none(),
    st.builds(ByLength, st.just("run"), max_tokens=st.integers(7, 24), boundaries=st.sampled_from([None, [3, 6]])),
    st.builds(Packed, st.just("run"), st.integers(7, 11), st.just(1)),
    st.builds(Packed, st.just("run"), st.integers(3, 11), st.just(1), split=st.just(True)),
)


def jitter(batch, generator):
    return batch | {"draw": np.full(len(batch["id"]), generator.random())}


def machine_for(kind, data, worker_choices):
    is_stream, settings = kind == "stream", st.fixed_dictionaries({"workers": worker_choices, "prefetch": PREFETCH})

    class Trainer(RuleBasedStateMachine):
        loaders = ()

        @initialize(
            grouping=st.none() if is_stream else GROUPINGS,
            shuffle=SHUFFLES if not is_stream else st.booleans(),
            options=st.fixed_dictionaries(
                {
                    "seed": st.integers(0, 99),
                    "epochs": st.sampled_from([1, 2, None]),
                    "drop_last": st.just(False) if kind == "three rows" else st.booleans(),
                }
            ),
            random=st.booleans(),
            world=WORLDS,
            settings=settings,
        )
        def start(self, grouping, shuffle, options, random, world, settings):
            mapped = data.map(with_runs) if grouping and "run" not in data.columns else data
            mapped = mapped.map(jitter, random=True) if random else mapped
            lanes = getattr(shuffle, "lanes", None) or world.ranks
            self.run = Run(mapped, KINDS[kind][1], grouping, options | {"shuffle": shuffle}, lanes)
            self.model = Model(self.run, world).at(0)
            self.loaders, self.loops = self.run.loaders(world, **settings), None
            self.saved, self.kept, self.paused = [], [], set()
            self.save()

        def _state(self):
            (text,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
            return text

        def _step(self):
            """False if the loop has ended instead."""
            if self.loops is None:
                self.loops = [iter(loader) for loader in self.loaders]
                self.model, self.end = self.model.looping()
            # A paused loader gives what it has finished, and then waits.
            resumers = [threading.Timer(0.002, loader.resume) for loader in self.paused]
            for resumer in resumers:
                resumer.start()
            batches = [next(loop, None) for loop in self.loops]
            for resumer in resumers:
                resumer.join()
            self.paused = set()
            if self.model.epoch >= self.end:
                assert batches == [None] * len(batches)
                self.model, self.loops = self.model.after_loop(), None
                return False
            assert None not in batches and plain(batches) == self.model.ahead[0].batches
            # One rank's batch is held to the end, and another's is written to.
            self.kept.append((batches[0], self.model.ahead[0].batches[0]))
            for batch in batches[1:2]:
                batch["id"][:] = -1
            self.model = self.model.after_step()
            return True

        @rule(steps=st.integers(1, 6))
        def iterate(self, steps):
            for _ in range(steps):
                if not self._step():
                    break

        @rule(short_by=st.integers(0, 2), then=st.integers(0, 1))
        def iterate_to_the_end_of_the_epoch(self, short_by, then):
            if self._step():
                self.iterate(len(self.model.ahead) - short_by + then)

        @rule()
        def break_out(self):
            self.loops = None

        @rule(rank=st.integers(0, 3))
        def pause_or_resume(self, rank):
            loader = self.loaders[rank % len(self.loaders)]
            loader.resume() if loader in self.paused else loader.pause()
            self.paused ^= {loader}

        @rule()
        def save(self):
            self.saved.append((self._state(), self.model))

        def _load(self, back, world):
            text, model = self.saved[-1 - back % len(self.saved)]
            for loader in self.loaders:
                loader.load_state_dict(json.loads(text))
            self.model, self.loops = model.loading(json.loads(text), world), None

        @rule(back=st.integers(0, 3))
        def roll_back(self, back):
            self._load(back, self.model.world)

        @rule(
            steps=st.integers(0, 3),
            back=st.sampled_from([0, 0, 0, 1, 2]),
            world=st.none() | WORLDS | WORLDS,
            settings=settings,
            closes=st.booleans(),
        )
        def restart(self, steps, back, world, settings, closes):
            self.iterate(steps)
            self.save()
            if closes:
                self._close()
                assert self._state() == self.saved[-1][0]
            world = world or self.model.world
            self.loaders, self.paused = self.run.loaders(world, **settings), set()
            self._load(back, world)

        @rule(change=st.sampled_from([0, -1, 1, -2, 7]))
        def set_epoch(self, change):
            epoch = max(self.model.epoch + change, 0)
            for loader in self.loaders:
                loader.set_epoch(epoch)
            self.model, self.loops = self.model.setting(epoch), None

        def _close(self):
            for loader in self.loaders:
                loader.close()
                loader.close()
                with pytest.raises(RuntimeError, match="closed"):
                    next(iter(loader))

        @invariant()
        def all_ranks_are_where_the_model_is(self):
            assert json.loads(self._state())["epoch"] == self.model.epoch
            assert {loader.epoch for loader in self.loaders} == {self.model.epoch}
            if not is_stream and not self.model.begun:
                assert {len(loader) for loader in self.loaders} == {len(self.model.ahead)}

        def teardown(self):
            if self.loaders:
                try:
                    self.iterate(4)
                finally:
                    self._close()
                assert all(plain([batch]) == [as_it_was] for batch, as_it_was in self.kept)

    return Trainer


def search(kind, folder, workers, examples):
    with KINDS[kind][0](folder) as data:
        machine = seed(kind + os.environ.get("STOKER_SEED", ""))(machine_for(kind, data, workers))
        run_state_machine_as_test(machine, settings=settings(max_examples=max(examples, 2), stateful_step_count=15))


@pytest.mark.timeout(0 if "STOKER_EXAMPLES" in os.environ else 120)
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_trainer_does_the_promises_hold(kind, tmp_path, our_threads):
    search(kind, tmp_path, THREADS, settings().max_examples // 50)
    eventually(lambda: not our_threads())


@pytest.mark.slow
@pytest.mark.timeout(0 if "STOKER_EXAMPLES" in os.environ else 600)
@pytest.mark.parametrize("kind", ["object", "reader", "mix of broken passes", "stream"])
def test_they_hold_with_worker_processes_too(kind, tmp_path, our_threads):
    search(kind, tmp_path, st.sampled_from([Processes(2), Processes(1), 0]), settings().max_examples // 50)
    eventually(lambda: not our_threads())
