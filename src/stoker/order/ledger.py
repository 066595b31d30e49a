"""The record of a mix with named parts: where each part stood when the mix last changed, and what the mix is since."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import integer
from stoker.order.keys import Indices
from stoker.order.rounds import NEVER, Rounds
from stoker.order.shares import Shares
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property


@dataclass(frozen=True)
class Account:
    """One part, which may have left the mix."""

    rows: int
    # What its order depends on: the data, and its own share of the shuffle.
    data: str = ""
    order: str = ""
    share: Sequence[int | None] | None = None
    # The draws that it has yet to give, and of those that were given in part, the items that are left.
    queue: Spans = field(default_factory=lambda: Spans.between(0, NEVER))
    items: Mapping[int, Spans] = field(default_factory=dict)


class Owed(NamedTuple):
    """What is left of an epoch: whole rows, and some items of other rows, counted among those the epoch began with."""

    rows: Spans
    items: Mapping[int, Spans]


@dataclass(frozen=True)
class Ledger:
    """The mix has had these `weights`, in sorted order of names, and this `length` since the start of `epoch`."""

    weights: Mapping[str, float]
    length: int
    accounts: Mapping[str, Account]
    epoch: int = 0

    @cached_property
    def shares(self) -> Shares:
        return Shares(list(self.weights.values()))

    def has_turns_of(self, other: "Ledger") -> bool:
        """Say whether both give each row of an epoch to the same part."""
        mine, theirs = ((list(one.weights), one.length, one.shares.ratios) for one in (self, other))
        return mine == theirs

    def in_epoch(self, epoch: int) -> "Ledger":
        """Return the ledger that holds in an epoch. One before the last change is that of a run without changes."""
        if epoch >= self.epoch:
            return self
        fresh = {name: replace(self.accounts[name], queue=Spans.between(0, NEVER), items={}) for name in self.weights}
        return replace(self, accounts={**self.accounts, **fresh}, epoch=0)

    def first_turn(self, epoch: int) -> int:
        return (epoch - self.epoch) * self.length

    def rounds(self, epoch: int, cuts: Sequence[int]) -> list[Rounds]:
        """Return each part's rounds in an epoch whose lanes, after the first, begin at these rows."""
        edges = self.first_turn(epoch) + np.array([0, *cuts, self.length], np.int64)
        accounts = (self.accounts[name] for name in self.weights)
        return [
            Rounds(account.queue, account.rows, self.shares.drawn(part, edges).tolist())
            for part, account in enumerate(accounts)
        ]

    def settled(self, epoch: int, cuts: Sequence[int], owed: Owed) -> dict[str, Account]:
        """Return every part's account at a place in an epoch."""
        first, accounts = self.first_turn(epoch), dict(self.accounts)
        begun = np.array(sorted(owed.items), np.int64)
        rows = Spans.chain([owed.rows, Spans.of_rows(begun)]).merged().shifted(first)
        for part, (name, rounds) in enumerate(zip(self.weights, self.rounds(epoch, cuts), strict=True)):
            queue = rounds.left(Spans(*(self.shares.drawn(part, ends) for ends in (rows.starts, rows.stops))).merged())
            turns = self.shares.drawn(part, first + begun)
            is_own = self.shares.drawn(part, first + begun + 1) > turns
            items = dict(accounts[name].items)
            for row, draw in zip(begun[is_own].tolist(), rounds.draws_of(turns[is_own]).tolist(), strict=True):
                items[draw] = items[draw].picked(owed.items[row]) if draw in items else owed.items[row]
            items = {draw: left for draw, left in items.items() if len(queue.within(draw, draw + 1))}
            accounts[name] = replace(accounts[name], queue=queue, items=items)
        return accounts

    @cached_property
    def text(self) -> str:
        """The ledger as JSON."""
        parts = {
            name: vars(account)
            | {
                "queue": to_steps(account.queue),
                "items": [[draw, to_steps(left)] for draw, left in sorted(account.items.items())],
            }
            for name, account in self.accounts.items()
        }
        fields = {"epoch": self.epoch, "length": self.length, "weights": self.weights, "parts": parts}
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))

    @staticmethod
    def parsed(saved: Any) -> "Ledger":
        """Return the ledger of some parsed `text`. Damage raises a `LookupError`, `TypeError` or `ValueError`."""
        accounts = {
            name: Account(
                integer("rows", part["rows"], 1),
                part["data"],
                part["order"],
                part["share"] and [None if one is None else integer("a share", one, 0) for one in part["share"]],
                from_steps(part["queue"]),
                {integer("a draw", draw, 0): from_steps(left) for draw, left in part["items"]},
            )
            for name, part in dict(saved["parts"]).items()
        }
        weights = {name: float(saved["weights"][name]) for name in sorted(saved["weights"])}
        if not weights or not all(0 < weight < np.inf and name in accounts for name, weight in weights.items()):
            raise ValueError("the weights are not those of a mix")
        if any(account.queue.stops[-1] != NEVER for account in accounts.values()):
            raise ValueError("a part's draws come to an end")
        return Ledger(weights, integer("length", saved["length"], 1), accounts, integer("epoch", saved["epoch"], 0))


def to_steps(spans: Spans) -> list[int]:
    """Return merged spans as the distance to each start and each stop from the one before, which is short in JSON."""
    ends = np.empty(2 * len(spans.starts), np.int64)
    ends[::2], ends[1::2] = spans.starts, spans.stops
    steps: list[int] = np.diff(ends, prepend=0).tolist()
    return steps


def from_steps(steps: Sequence[int]) -> Spans:
    if len(steps) % 2 or sum(integer("a distance", step, 0) for step in steps) > NEVER:
        raise ValueError("these are not the ends of spans")
    ends: Indices = np.cumsum(steps, dtype=np.int64)
    return Spans(ends[::2], ends[1::2])
