"""The form in which a state is handed out.

`torch.distributed.checkpoint` loads only the keys that a fresh state has, also inside dicts and lists, and may save
each key from another rank. So whatever varies is one string.
"""

import json
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

VERSION = 2


def pack(state: Mapping[str, Any]) -> dict[str, Any]:
    """The samplers' own states need not be JSON. They go in a tuple, which a checkpoint does not look into."""
    samplers = tuple(deepcopy(rng_state["samplers"]) for rng_state in state["dice"] if rng_state["samplers"])
    place = {**state, "dice": [rng_state | {"samplers": []} for rng_state in state["dice"]]}
    return {"version": VERSION, "place": json.dumps(place), "samplers": samplers or None}


def unpack(saved: Mapping[str, Any]) -> dict[str, Any]:
    if saved["version"] == 1:
        added = {"rank": None, "ranks": None, "torch_seed": None, "drawn": None, "draws": None, "iteration": 0}
        return added | deepcopy(dict(saved))
    state: dict[str, Any] = json.loads(saved["place"])
    for rng_state, samplers in zip(state["dice"], saved["samplers"] or (), strict=False):
        rng_state["samplers"] = deepcopy(samplers)
    return state
