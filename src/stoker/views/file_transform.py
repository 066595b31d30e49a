"""What Stoker's own steps on a column of files share: loading them, and decoding images and audio."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from stoker.columns import batch
from stoker.columns.schema import Batch
from stoker.order.blocks import Blocks
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import Transform


class FileTransform(Transform):
    """Changes each batch after the shuffle, as a `map` does. It takes no turn, as it runs none of the user's code."""

    @abstractmethod
    def _apply(self, given: Batch, request: Request) -> Batch:
        """Return what becomes of one of the child's batches."""

    def _read(self, request: Request) -> Batch:
        if self.schema is not None and not len(request.rows):
            return batch.empty(self.schema)
        return super()._read(request)

    def _columns(self, request: Request) -> Batch:
        return self._apply(self.child.read(request.to(None)), request)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return map(self._apply, self.child.batches(request.to(None), bounds), request.split(bounds))

    @cached_property
    def blocks(self) -> Blocks:
        """Windows hold the paths or the encoded bytes, so the order does not depend on what those become."""
        return self.child.blocks
