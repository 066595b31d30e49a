"""The orders of each version of a loader's state.

A loader that is given a state of version 1 follows that version's orders for the rest of its run, and saves such states
itself. So a run that began under release 0.2.0 keeps its batches and its number of steps.
"""

from dataclasses import replace

from stoker.engine.options import Options
from stoker.order.shuffle import USUAL_MEMORY, Shuffle
from stoker.views.encode import Encode
from stoker.views.mix import Mix
from stoker.views.resample import Resample
from stoker.views.sliding import Sliding
from stoker.views.turns import as_mix
from stoker.views.unlisted import unlisted
from stoker.views.view import View


def tree_to_shuffle(root: View, shuffle: Shuffle | None) -> View:
    """Return the tree that today's orders go through."""
    return root if shuffle is None else as_mix(unlisted(root).view, shuffle)


def in_version(options: Options, root: View, shuffle: Shuffle, version: int) -> Options:
    """Return the options that give a version's orders, for the tree and the shuffle that the user gave."""
    if version == 1:
        # Windows did not grow, blocks were dealt whole, and a `concat` shuffled the turns of a mix in it again.
        shuffle = Shuffle(shuffle.memory or USUAL_MEMORY, mode=shuffle.mode, lanes=shuffle.lanes, disk=0)
        root = _with_old_blocks(unlisted(root).view)
    else:
        root = tree_to_shuffle(root, shuffle)
    return replace(options, builder=options.builder.over(root), shuffle=shuffle, state_version=version)


def _with_old_blocks(view: View) -> View:
    children = list(map(_with_old_blocks, view.children))
    if children == list(view.children) and not isinstance(view, Encode | Resample | Sliding):
        return view
    old = view.of(children) if isinstance(view, Mix) else view.over(children)
    vars(old).pop("original", None)
    old.has_old_blocks = True
    return old
