"""What the state of a mix with named parts holds besides, and how a state from another such mix is taken over."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from stoker.engine.options import Options
from stoker.errors import StateError
from stoker.order import state as states
from stoker.order.ledger import Account, Ledger, Owed
from stoker.order.rounds import NEVER
from stoker.order.schedule import Drawing
from stoker.order.shuffle import MOST_LANES, saved_share
from stoker.order.state import DAMAGED, Position, State
from stoker.order.turn_groups import parsed_owed
from stoker.order.windows import places_left
from stoker.views.named_mix import named_mix_in, with_ledger

# The keys of a state that follow from which parts there are. Each part is checked by itself instead.
_OF_THE_PARTS = ("tables", "rows", "files", "data", "memory", "blocks", "lengths")


class Takeover(NamedTuple):
    """The options with which a loader goes on from a state. If the mix changed, also from where, and the news."""

    options: Options
    start: State | None = None
    news: str = ""


def ledger_of(options: Options) -> Ledger | None:
    """Return the ledger of a loader's mix, with what each part's order depends on."""
    if (mix := named_mix_in(options.builder.root)) is None:
        return None
    accounts = dict(mix.ledger.accounts)
    for name, part, order in zip(mix.names, mix.children, options.order.parts, strict=True):
        accounts[name] = replace(
            accounts[name],
            rows=part.count,
            data=f"{part.fingerprint:016x}",
            order=f"blocks {order.digest:016x}" if order.mode == "blocks" else order.mode,
            share=None if order.shuffle is None else saved_share(order.shuffle),
        )
    return replace(mix.ledger, accounts=accounts)


def encoded(ledger: Ledger, options: Options, owed: Mapping[str, Any] | None) -> str:
    """Return it all as one string, since `torch.distributed.checkpoint` loads only the keys that a fresh state has."""
    rest = json.dumps({"limits": _limits(options), "owed": owed}, separators=(",", ":"))
    return f'{{"ledger":{ledger.text},{rest[1:]}'


def _limits(options: Options) -> str | None:
    shuffle = options.shuffle
    return None if shuffle is None else f"Shuffle(memory={shuffle.memory}, disk={shuffle.disk})"


def taken_over(saved: Mapping[str, Any], options: Options, own: Ledger) -> Takeover:
    """Return how a loader whose mix has the ledger `own` goes on from a state of any mix with named parts."""
    if "mix" not in saved:
        raise StateError("the state is not from a mix with named parts, and this loader's is one; build it as it was")
    try:
        fields = json.loads(saved["mix"])
        old, limits = Ledger.parsed(fields["ledger"]), fields["limits"]
        owed = fields["owed"] and parsed_owed(fields["owed"])
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StateError(DAMAGED) from error
    if limits != (now := _limits(options)):
        raise StateError(
            f"the state has {limits or 'shuffle=False'}, and this loader has {now or 'shuffle=False'}; "
            "a mix can change, but its shuffle cannot"
        )
    if own.has_turns_of(old):
        return Takeover(options if old.text == own.text else _following(options, old))
    state = _checked(saved, options, old)
    position, accounts = state.position, old.in_epoch(state.position.epoch)
    if owed is None:
        owed = Owed(places_left(old.length, position.cuts, position.row), {})
    cuts = Drawing().in_lanes(old.length, position.cuts[0][1]).cuts if position.cuts else ()
    fresh = {name: Account(own.accounts[name].rows) for name in own.weights}
    new = Ledger(own.weights, own.length, fresh | accounts.settled(position.epoch, cuts, owed), position.epoch)
    news = f"the mix has changed in epoch {position.epoch}, from {_described(old)} to {_described(new)}"
    return Takeover(_following(options, new), replace(state, position=Position(position.epoch)), news)


def _checked(saved: Mapping[str, Any], options: Options, old: Ledger) -> State:
    """Return the place of a state from another mix, which must have the same seed and batching."""
    fitting = options.collator.fitting
    identity = {name: saved[name] for name in (*_OF_THE_PARTS, "shuffle") if name in saved} | {"seed": options.seed}
    if fitting is not None:
        identity["batching"] = fitting.summary
    return states.decode(saved, identity, MOST_LANES, lambda _: old.length if fitting is None else NEVER)


def _following(options: Options, ledger: Ledger) -> Options:
    """Return the options whose mix follows a ledger, once each part that it knows is found to be the same."""
    changed = replace(options, builder=options.builder.over(with_ledger(options.builder.root, ledger)))
    found = ledger_of(changed)
    assert found is not None
    for name in ledger.weights:
        before, now = ledger.accounts[name], found.accounts[name]
        if before.data and (before.rows, before.data) != (now.rows, now.data):
            raise StateError(
                f"part {name!r} had {before.rows:,} rows in the state, and is other data now, of {now.rows:,} rows; "
                "give it another name to start it afresh"
            )
        if before.order and before.order != now.order:
            raise StateError(
                f"the blocks or the shuffle mode of part {name!r} have changed; open it as it was, or give it another "
                "name to start it afresh"
            )
    return changed


def _described(ledger: Ledger) -> str:
    whole = sum(ledger.weights.values())
    shares = ", ".join(f"{name} {100 * weight / whole:.3g}%" for name, weight in ledger.weights.items())
    return f"{ledger.length:,} rows ({shares})"
