"""A loader's state when its rows are made on the fly. Each rank has its own."""

import json
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.engine.flows.parts import OrderedPart
from stoker.engine.flows.pools import Progress
from stoker.engine.flows.state import FlowState, PartState, from_json, resharded, to_json
from stoker.engine.options import Options
from stoker.engine.planner import Planner
from stoker.errors import StateError
from stoker.messages import counted, listing
from stoker.order.keys import key
from stoker.order.schedule import Schedule
from stoker.order.state import Position, State
from stoker.support.lazy import cached_property
from stoker.views.flow_mix import mix_in, parts_of

log = logging.getLogger("stoker")

_DAMAGE = (TypeError, ValueError, LookupError, AttributeError, zlib.error)


@dataclass(frozen=True, eq=False)
class FlowPlace:
    """So many batches have been `taken` of the pool that follows from `start`. It is a position's `strands`."""

    start: FlowState
    taken: int = 0
    later: Progress | FlowState | None = None

    @property
    def now(self) -> FlowState:
        """What is left, whatever batches it will be made into."""
        return self.later.after(self.taken) if isinstance(self.later, Progress) else self.later or self.start


class _Saved(NamedTuple):
    """One rank's state. `setting` is all else that its pool depends on."""

    rank: int
    world_size: int
    setting: dict[str, Any]
    position: int
    loop: int | None
    place: FlowPlace


class FlowPlanner(Planner):
    own_keys = ("epoch", "position", "loop")

    def __init__(self, options: Options, is_finite: bool) -> None:
        super().__init__(options)
        self._mix, self._is_finite = mix_in(self._root), is_finite

    @cached_property
    def parts(self) -> list[OrderedPart]:
        order = self._options.order
        orders = order.parts if self._mix else [order]
        return [OrderedPart(*pair, self._options.seed) for pair in zip(parts_of(self._root), orders, strict=True)]

    def place_of(self, position: Position) -> FlowPlace:
        fresh = {part.name: part.fresh(position.epoch) for part in self.parts}
        place: FlowPlace = position.strands or FlowPlace(FlowState(position.epoch, fresh))
        return place

    def length(self, schedule: Schedule, epoch: int) -> int:
        raise TypeError(
            "these rows are made on the fly, so the number of batches is not known; count steps in the loop, or cache "
            "the dataset"
        )

    def count(self, schedule: Schedule, start: Position) -> int:
        """There may always be more."""
        return start.row + schedule.batch_size * schedule.world_size

    def require_equal_steps(self, schedule: Schedule) -> None:
        if schedule.world_size > 1:
            raise ValueError(
                f"these rows are made on the fly, so the {schedule.world_size} ranks could end on different steps and "
                "then wait for each other; pass epochs=None and count steps, loop over loader.together(), or cache "
                "the dataset"
            )

    def _identify(self) -> dict[str, Any]:
        options, mix = self._options, self._mix
        # The parts are checked one by one. Only those that have names may change.
        weights = () if mix is None or mix.names else [part.weight.hex() for part in self.parts]
        return {
            "rows": "uncounted",
            "files": None,
            "data": "a mix of named parts" if mix and mix.names else f"{key('on the fly', *weights):016x}",
            "seed": options.seed,
            "shuffle": "none" if options.shuffle is None else "on the fly",
            "memory": None,
            "blocks": None,
            # A state is not checked against this, but ranks are against each other.
            "parts": f"{key(*(ascii((one.name, one.weight, *one.fresh(0)[:3])) for one in self.parts)):016x}",
        } | ({"batching": options.fitting.summary} if options.fitting else {})

    def _setting(self, schedule: Schedule) -> dict[str, Any]:
        return {
            "weights": {part.name: part.weight for part in self.parts},
            "by": self._mix and self._mix.by,
            "batches": [
                schedule.batch_size,
                self._options.drop_last,
                self._is_finite,
                *(part.chunk_rows for part in self.parts),
            ],
        }

    def encode(self, state: State, schedule: Schedule) -> dict[str, Any]:
        return self._encoded(state, schedule, self.place_of(state.position))

    def _encoded(self, state: State, schedule: Schedule, place: FlowPlace) -> dict[str, Any]:
        """Return the state as JSON.

        torch.distributed.checkpoint loads only the keys that a new loader's state has, with one rank's values. So
        the keys never change, and all that differs between ranks lies under this rank's name.
        """
        snapshots = [to_json(place.start), *([to_json(place.now)] if place.taken else [])]
        own = [schedule.rank, schedule.world_size, self._setting(schedule), state.position.row, state.loop, place.taken]
        name = f"rank {schedule.rank} of {schedule.world_size}"
        return super().encode(state, schedule) | {"flow": {name: json.dumps([*own, *snapshots], separators=(",", ":"))}}

    def _read(self, saved: Any, schedule: Schedule) -> _Saved:
        if isinstance(saved, Mapping) and "version" in saved and "flow" not in saved:
            raise StateError(
                "the state is not from a loader whose rows are made on the fly; build the loader as it was"
            )
        super().decode(saved, schedule)
        try:
            (text,) = saved["flow"].values()
            rank, world_size, setting, position, loop, taken, *snapshots = json.loads(text)
            start, *later = map(from_json, snapshots)
            place = FlowPlace(start, int(taken), later[0] if taken else None)
            return _Saved(int(rank), int(world_size), dict(setting), int(position), loop and int(loop), place)
        except _DAMAGE as error:
            raise StateError("the state is damaged; pass what Loader.state_dict() returned, unchanged") from error

    def joined(self, saved: Sequence[Any], schedule: Schedule) -> Mapping[str, Any]:
        pairs = sorted(((self._read(one, schedule), one) for one in saved), key=lambda pair: pair[0].rank)
        olds = [old for old, _ in pairs]
        if not olds or any((old.rank, old.world_size) != (rank, len(olds)) for rank, old in enumerate(olds)):
            given = listing(f"rank {old.rank} of {old.world_size}" for old in olds) or "no rank"
            raise StateError(f"the list has the states of {given}; it must have that of each rank of one run, once")
        states = [old.place.now for old in olds]
        if any(
            old.setting != olds[0].setting or now.parts.keys() != states[0].parts.keys()
            for old, now in zip(olds, states, strict=True)
        ):
            raise StateError("the list has states of different loaders; it must have that of each rank of one run")
        if len(olds) == schedule.world_size:
            own: Mapping[str, Any] = pairs[schedule.rank][1]
            return own
        if any(part.rows is None for part in states[0].parts.values()):
            raise StateError(
                f"the states are from {counted(len(olds), 'rank')}, and a stream cannot be shared out again among "
                f"{schedule.world_size}; use as many ranks, or go on from the next epoch with "
                f"set_epoch({states[0].epoch + 1})"
            )
        state = resharded(states, schedule.rank, schedule.world_size)
        first = min(olds, key=lambda old: old.place.now.epoch)
        self._note_change(first.setting, schedule)
        place = FlowPlace(self._fitted(state))
        return self._encoded(State(Position(state.epoch, first.position), None, first.loop), schedule, place)

    def decode(self, saved: Mapping[str, Any], schedule: Schedule) -> State:
        old = self._read(saved, schedule)
        if (old.rank, old.world_size) != (schedule.rank, schedule.world_size):
            if old.world_size == 1:
                return self.decode(self.joined([saved], schedule), schedule)
            raise StateError(
                f"these rows are made on the fly, so each rank has its own state: this one is from rank {old.rank} of "
                f"{old.world_size}, and this loader is rank {schedule.rank} of {schedule.world_size}. Give each rank "
                "its own, or give every rank the list of all"
            )
        place, now = old.place, self._fitted(old.place.now)
        same_orders = all(part.ordering == place.now.parts.get(name, part).ordering for name, part in now.parts.items())
        if old.setting != self._setting(schedule) or not same_orders:
            self._note_change(old.setting, schedule)
            place = FlowPlace(FlowState(now.epoch, {name: part._replace(clock=0) for name, part in now.parts.items()}))
        return State(Position(now.epoch, old.position, strands=place), None, old.loop)

    def _fitted(self, state: FlowState) -> FlowState:
        """Return a state that has each of this loader's parts. Raise if one of them is not what it was."""
        parts = dict(state.parts)
        for part in self.parts:
            fresh = part.fresh(0)
            old = parts.setdefault(part.name, fresh)
            _require_same(part, old, fresh)
            parts[part.name] = old._replace(ordering=fresh.ordering)
        return FlowState(state.epoch, parts)

    def _note_change(self, old: Mapping[str, Any], schedule: Schedule) -> None:
        new = self._setting(schedule)
        if (old["weights"], old["by"]) != (new["weights"], new["by"]):
            log.warning("the mix has changed from %s to %s; each part goes on where it was", _shares(old), _shares(new))


def _shares(setting: Mapping[str, Any]) -> str:
    shares = ", ".join(f"{name} {weight:.1%}" for name, weight in setting["weights"].items())
    return shares + (f" of {setting['by']}" if setting["by"] else "")


def _require_same(part: OrderedPart, old: PartState, fresh: PartState) -> None:
    what, problem = f"part {part.name!r} of the mix" if part.name else "the dataset", None
    if (old.rows, old.data) != (fresh.rows, fresh.data):
        was, now = (one.data if one.rows is None else counted(one.rows, "row") for one in (old, fresh))
        problem = f"{what} was {was} and is {now}" if was != now else f"{what} has other contents, or another order"
    elif part.stream is None and any(part.order_for(stretch.ordering) is None for stretch in old.queue):
        problem = f"the blocks of {what} have changed, by other chunks, other columns or another shuffle mode"
    if problem:
        fix = ", give the part a new name to start it afresh" * bool(part.name)
        raise StateError(
            f"the state is from other data: {problem}. Build the loader as it was{fix}, or skip load_state_dict"
        )
