"""Where a job's work is done: in the thread that runs it, in a worker process, or in a Ray task."""

from collections.abc import Callable, Iterator, Sequence

from stoker.columns.arrays import Array
from stoker.engine.buffers import Pool
from stoker.engine.builder import BatchBuilder, Result
from stoker.engine.window import Window
from stoker.order.spans import Spans
from stoker.views.request import Context
from stoker.views.view import View


class Executor:
    """Does the work in the calling thread. The other executors derive from it. Thread-safe."""

    def __init__(self, window_pool: Pool, scratch_pool: Pool, skip_errors: int) -> None:
        self._window_pool, self._scratch_pool, self._skip_errors = window_pool, scratch_pool, skip_errors

    def window(self, root: View, spans: Spans, dropped: Callable[[], bool]) -> Window:
        """Return an empty window for these rows. `dropped` says when it is no longer wanted."""
        memory = self._window_pool.allocate, self._scratch_pool.allocate
        return Window.in_memory(root, spans, *memory, dropped, finds_damage=self._skip_errors > 0)

    def run(self, builder: BatchBuilder, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        """Return the batches between the bounds, as `BatchBuilder.run` does."""
        return builder.run(pieces, bounds, context)

    def close(self, then: Callable[[], None]) -> None:
        """End the workers. `then` ends the threads that wait for them."""
        then()
