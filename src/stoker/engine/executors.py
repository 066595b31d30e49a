"""Where a job's work is done: in the thread that runs it, in a worker process, or in a Ray task."""

from collections.abc import Callable, Iterator, Sequence

from stoker.columns.arrays import Array
from stoker.engine.buffers import Pool
from stoker.engine.builder import BatchBuilder, Result
from stoker.engine.overflow import Allowance
from stoker.engine.spill import SpilledBlocks
from stoker.engine.window import Window
from stoker.order.arrangements import Spill, WindowSpec
from stoker.views.request import Context
from stoker.views.view import View


class Executor:
    """Does the work in the calling thread. The other executors derive from it. Thread-safe."""

    def __init__(self, window_pool: Pool, scratch_pool: Pool, skip_errors: int) -> None:
        self._window_pool, self._scratch_pool, self._skip_errors = window_pool, scratch_pool, skip_errors
        self._disks: dict[tuple[View, Spill], SpilledBlocks] = {}

    def window(self, root: View, spec: WindowSpec, dropped: Callable[[], bool]) -> Window:
        """Return an empty window for some of a view's rows. `dropped` says when it is no longer wanted."""
        allowance = Allowance(spec.memory, self._window_pool.allocate)
        context = Context(allocate=self._scratch_pool.allocate, stopped=dropped, explains=False)
        disk = None
        if spec.spill is not None:
            if (name := (root.original, spec.spill)) not in self._disks:
                self._disks[name] = SpilledBlocks(root, spec.spill, spec.memory)
            disk = self._disks[name]
        return Window.in_memory(root, spec.contents(), allowance, context, disk, finds_damage=self._skip_errors > 0)

    def run(self, builder: BatchBuilder, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        """Return the batches between the bounds, as `BatchBuilder.run` does."""
        return builder.run(pieces, bounds, context)

    def close(self, then: Callable[[], None]) -> None:
        """End the workers. `then` ends the threads that wait for them."""
        then()
        while self._disks:
            self._disks.popitem()[1].close()
