"""How large and how deep a dataset may be."""

import sys

from stoker.views.view import View

MOST_ROWS = 1 << 62
# A read goes down the tree by recursion, with up to four calls for each view. The fifth is left to the program.
_CALLS_A_VIEW = 5


def require_countable(rows: int) -> None:
    if rows > MOST_ROWS:
        raise ValueError(
            f"a dataset may have at most 2**62 rows, not {rows:,}; for no end, give the loader epochs=None"
        )


def require_within_limits(root: View) -> None:
    require_countable(root.count)
    level, most = {root}, sys.getrecursionlimit() // _CALLS_A_VIEW
    for _ in range(most + 1):
        if not (level := {child for view in level for child in view.children}):
            return
    raise ValueError(
        f"this dataset is over {most} views deep, which Python's recursion limit cannot read; "
        "give concat or mix all parts in one list, and join several maps into one"
    )
