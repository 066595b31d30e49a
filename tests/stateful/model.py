"""What the manual promises, as plainly as it can be said.

The model knows where a run is, and which rows its epoch still owes. It takes their order from a run that nothing
disturbs: inline, and unbroken since the epoch began or the ranks last changed. That run is first held to the promises.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stoker import ByLength, Loader, Packed, Shuffle
from tests.doubles import plain
from tests.stateful.kinds import run_of


class World(NamedTuple):
    ranks: int
    rows: int  # for each rank, unless batches are by length


class Step(NamedTuple):
    batches: list  # for each rank, in a form that == compares exactly
    units: Counter  # the rows of all ranks, or their tokens if they are packed


@dataclass(frozen=True)
class Run:
    """What stays the same through all restarts."""

    data: Any
    rows: list | None
    grouping: ByLength | Packed | None
    options: dict
    lanes: int
    epochs_seen: dict = field(default_factory=dict)

    def loaders(self, world, **options):
        size = self.grouping or world.rows
        if isinstance(size, Packed):
            size = Packed("run", size.seq_len, min(world.rows, 3), split=size.split)
        options = self.options | options
        return [Loader(self.data, size, rank=rank, world_size=world.ranks, **options) for rank in range(world.ranks)]

    def undisturbed(self, world, start):
        """The steps from an epoch's number, or from a state, to the end of that epoch."""
        shuffle, batches = self.options["shuffle"], []
        if isinstance(shuffle, Shuffle):
            shuffle = Shuffle(shuffle.memory, mode=shuffle.mode, lanes=self.lanes)
        for loader in self.loaders(world, workers=0, epochs=1, shuffle=shuffle):
            with loader:
                loader.set_epoch(start) if isinstance(start, int) else loader.load_state_dict(start)
                batches.append(list(loader))
        steps = list(zip(*batches, strict=True))  # equal steps
        return [Step(plain(step), Counter(unit for one in step for unit in self._units(one, world))) for step in steps]

    def _units(self, batch, world):
        """Checks a batch's values and shape on the way."""
        rows, grouping = batch["id"].tolist() if "id" in batch else [], self.grouping
        if isinstance(grouping, Packed):
            tokens, segments = batch["run"], batch["segment_ids"]
            assert tokens.shape[1] == grouping.seq_len and len(tokens) <= min(world.rows, 3)
            pieces = [
                row[marks == mark].tolist()
                for row, marks in zip(tokens, segments, strict=True)
                for mark in range(1, marks.max() + 1)
            ]
            for row, piece in zip(rows, pieces, strict=True):
                first = run_of(row).index(piece[0])
                assert piece == (run_of(row)[first : first + len(piece)] if grouping.split else run_of(row))
            return tokens[tokens > 0].tolist()
        if "run" in batch:
            assert [np.trim_zeros(run, "b").tolist() for run in batch["run"]] == list(map(run_of, rows))
        if grouping:
            assert batch["run"].size <= grouping.max_tokens
        else:
            assert len(rows) == world.rows if self.options["drop_last"] else len(rows) <= world.rows
        return rows

    def owed_in(self, epoch, world):
        if self.rows is None:
            return total(replace(self, options=self.options | {"drop_last": False}).undisturbed(world, epoch))
        if isinstance(self.grouping, Packed):
            return Counter(token for row in self.rows for token in run_of(row))
        return Counter(self.rows)

    def check_each_once(self, steps, owed, world):
        given = total(steps)
        assert not given - owed, "these came too often"
        if not self.options["drop_last"]:
            assert not owed - given, "these never came"
        elif isinstance(self.grouping, Packed):
            assert (owed - given).total() < world.ranks * min(world.rows, 3) * self.grouping.seq_len
        elif self.grouping:
            assert (owed - given).total() <= (world.ranks - 1) * self.grouping.max_tokens
        else:
            assert (owed - given).total() < world.ranks * world.rows


def total(steps):
    return sum((step.units for step in steps), Counter())


@dataclass(frozen=True)
class Model:
    """A value, so a saved state is remembered by keeping the model of that moment."""

    run: Run
    world: World
    epoch: int = 0
    begun: bool = False  # some of the epoch has been delivered
    owed: Counter | None = None
    ahead: tuple = ()  # the steps that are left of the epoch
    loop_from: int | None = None  # the first epoch of a `for` that has not run to its end
    loaded: bool = False  # and not iterated since
    empty_pass: bool = False
    fresh: bool = True  # new or just loaded, so that its next `for` may be only a look
    before_look: "Model | None" = None  # while the latest `for` may be one
    steps: int = 0  # of the latest `for`

    def at(self, epoch):
        run, world = self.run, self.world
        if (world, epoch) not in run.epochs_seen:
            run.epochs_seen[world, epoch] = run.undisturbed(world, epoch), run.owed_in(epoch, world)
        steps, owed = run.epochs_seen[world, epoch]
        run.check_each_once(steps, owed, world)
        return replace(self, epoch=epoch, begun=False, owed=owed, ahead=tuple(steps))

    def loading(self, state, world):
        model = replace(self, world=world, loaded=True, empty_pass=False, fresh=True, before_look=None)
        if world == self.world:
            return model
        if not self.begun:
            return model.at(self.epoch)
        steps = self.run.undisturbed(world, state)
        self.run.check_each_once(steps, self.owed, world)
        if self._keeps_global_batches(state, world):
            assert [step.units for step in steps[:-2]] == [step.units for step in self.ahead[:-2]]
        return replace(model, ahead=tuple(steps))

    def _keeps_global_batches(self, state, world):
        size, lanes = world.ranks * world.rows, self.run.lanes
        if self.run.grouping or size != self.world.ranks * self.world.rows:
            return False
        if state["shuffle"] != "blocks":
            return True
        fits = lanes % world.ranks == lanes % self.world.ranks == size % lanes == state["position"] % lanes == 0
        return fits and state["cuts"] == [[0, lanes]]

    def _moving_on(self):
        """A first `for` that was left after one batch has moved nothing."""
        was_look = self.before_look is not None and self.steps <= 1
        return replace(self.before_look, fresh=False) if was_look else replace(self, before_look=None)

    def setting(self, epoch):
        return replace(self._moving_on()._setting(epoch), fresh=False)

    def _setting(self, epoch):
        if self.loaded and epoch == self.epoch:
            return replace(self, empty_pass=False)
        if self.loaded and not self.begun and epoch == self.epoch - 1:
            return replace(self, empty_pass=True)
        return replace(self.at(epoch), loop_from=None, loaded=False, empty_pass=False)

    def looping(self):
        """At the start of a `for`. Gives the model, and the epoch before which the loop ends."""
        before = self._moving_on()
        model, end = before._looping()
        may_look = before.fresh and self.run.options["epochs"] is not None
        return replace(model, fresh=False, before_look=before if may_look else None, steps=0), end

    def _looping(self):
        epochs = self.run.options["epochs"]
        if self.empty_pass:
            return replace(self, empty_pass=False), self.epoch
        if epochs is None:
            model, first, end = self, None, np.inf
        else:
            model = self.at(self.epoch + 1) if self.begun and not self.loaded else self
            goes_on = self.loaded and epochs > 1 and self.loop_from is not None
            first = self.loop_from if goes_on else model.epoch
            end = first + epochs
        return replace(model if model.ahead else model.at(model.epoch + 1), loop_from=first, loaded=False), end

    def after_step(self):
        model = replace(self, steps=self.steps + 1)
        if len(self.ahead) == 1:
            return model.at(self.epoch + 1)
        return replace(model, begun=True, owed=self.owed - self.ahead[0].units, ahead=self.ahead[1:])

    def after_loop(self):
        return replace(self, before_look=None, loop_from=self.loop_from if self.loaded else None)
