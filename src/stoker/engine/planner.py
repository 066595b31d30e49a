"""From a loader's options to the plan of any epoch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stoker.engine import mix_states
from stoker.engine.options import Options
from stoker.errors import StateError
from stoker.order import state as states
from stoker.order.arrangements import WindowSpec
from stoker.order.ledger import Ledger
from stoker.order.plans import Plan
from stoker.order.schedule import Drawing, Schedule
from stoker.order.shuffle import MOST_LANES
from stoker.order.state import Position, State
from stoker.support.lazy import cached_property
from stoker.views.layout import arrange
from stoker.views.view import View


class Epoch(NamedTuple):
    """The tree that has one epoch's rows, and this rank's plan for them."""

    view: View
    plan: Plan

    def view_of(self, spec: WindowSpec) -> View:
        """Return the view whose rows a window holds, which in a mix is one of its parts."""
        return spec.part if isinstance(spec.part, View) else self.view


class Planner:
    """Each position of an epoch is a row. Thread-safe."""

    def __init__(self, options: Options) -> None:
        self._options, self._root = options, options.builder.root

    def count(self, schedule: Schedule, start: Position) -> int:
        """The positions in an epoch."""
        return self._root.count

    def steps(self, schedule: Schedule, start: Position) -> int:
        """Return the number of steps that are left of an epoch."""
        return schedule.steps(self.count(schedule, start), start.row).count

    def length(self, schedule: Schedule, epoch: int) -> int:
        return self.steps(schedule, Position(epoch))

    @property
    def has_equal_epochs(self) -> bool:
        """Whether every epoch has the same number of steps."""
        return True

    @property
    def own_keys(self) -> tuple[str, ...]:
        """The keys of a state whose values may differ between ranks."""
        return ()

    def require_equal_steps(self, schedule: Schedule) -> None:
        """Raise if the ranks could end a loop on different steps."""

    def joined(self, saved: Sequence[Any], schedule: Schedule) -> Mapping[str, Any]:
        """Return the state that this rank goes on from, given those of all the ranks of a run."""
        if not saved or any(state != saved[0] for state in saved):
            raise StateError("the list must hold the states that a loader's ranks had after the same step")
        first: Mapping[str, Any] = saved[0]
        return first

    def encode(self, state: State, schedule: Schedule) -> dict[str, Any]:
        saved = states.encode(state, self.identity, self._options.state_version)
        if self._ledger is not None:
            saved["mix"] = mix_states.encoded(self._ledger, self._options, self._owed(state.position))
        return saved

    @cached_property
    def _ledger(self) -> Ledger | None:
        return mix_states.ledger_of(self._options)

    def _owed(self, position: Position) -> Mapping[str, Any] | None:
        """Return what is left of a mix's epoch, if that does not follow from the position."""
        return None

    def takeover(self, saved: Any) -> mix_states.Takeover | None:
        """Return how a mix with named parts goes on from a state, which may be from another mix."""
        if self._ledger is None or not isinstance(saved, Mapping) or saved.get("version") not in (1, states.VERSION):
            return None
        return mix_states.taken_over(saved, self._options, self._ledger)

    def over(self, options: Options) -> "Planner":
        """Return the planner for the options of a takeover."""
        return Planner(options)

    def decode(self, saved: Mapping[str, Any], schedule: Schedule) -> State:
        return states.decode(saved, self.identity, MOST_LANES, lambda state: self.count(schedule, state.position))

    def plan(self, schedule: Schedule, start: Position) -> Epoch:
        order = self._options.order
        start = schedule.fitted(order, start)
        view, arrangement = arrange(self._root, order, self._drawing(start))
        return Epoch(view, schedule.plan(arrangement, start, schedule.steps(order.count, start.row)))

    def _drawing(self, start: Position) -> Drawing:
        options = self._options
        drawing = Drawing(options.seed, start.epoch, options.shuffle)
        return drawing.in_lanes(self._root.count, start.cuts[0][1]) if start.cuts else drawing

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What the order depends on, for a state to be checked against."""
        return self._identify()

    def _identify(self) -> dict[str, Any]:
        options, order = self._options, self._options.order
        return {
            "rows": order.count,
            "files": len({file.path for leaf in options.leaves for file in leaf.files}),
            "data": f"{self._root.fingerprint:016x}",
            "seed": options.seed,
            "shuffle": order.mode,
            "memory": order.memory if order.mode == "blocks" else None,
            "blocks": f"{order.digest:016x}" if order.mode == "blocks" else None,
        } | self._table_versions()

    def _table_versions(self) -> dict[str, str]:
        versions = (getattr(leaf.source, "table_version", None) for leaf in self._options.leaves)
        named = ", ".join(str(version) for version in versions if version is not None)
        return {"tables": named} if named else {}
