"""`TokenReader`: endless next-token batches, a call at a time."""

import logging
from typing import Any

import numpy as np

from stoker import arguments
from stoker.dataset.build import tokens
from stoker.delivery.base import Delivery
from stoker.delivery.choice import delivery_for
from stoker.loader.loader import Loader
from stoker.order.shuffle import Shuffle
from stoker.storage.paths import Paths
from stoker.support.launchers import doubt_about_tasks, framework_place

log = logging.getLogger("stoker")

# A token is held twice, as an input and as a target.
_COPIES = 2
_MOST_QUEUED, _MOST_QUEUED_BYTES = 1024, 256 << 20


class TokenReader(Loader):
    """A loader over `stoker.tokens` that wraps round for ever, and starts reading at once.

        with stoker.TokenReader("tokens/*.bin", batch_size=8, seq_len=128, dtype="uint16", shuffle=True) as reader:
            for step in range(100):
                inputs, targets = reader.next_batch()  # each is (8, 128), and the targets are one token on

    `window` is how many tokens it reads ahead, and with `shuffle=True` how many it shuffles together. Other options
    are those of `tokens` and of `Loader`, with the defaults `drop_last=True` and `timeout=5`.
    """

    def __init__(
        self,
        path: Paths,
        batch_size: int,
        seq_len: int,
        *,
        dtype: Any = None,
        out_dtype: Any = "int64",
        window: int | None = None,
        **options: Any,
    ) -> None:
        in_batch = arguments.integer("batch_size", batch_size, 1) * arguments.integer("seq_len", seq_len, 1)
        if options.pop("epochs", None) is not None:
            raise ValueError("a TokenReader never ends; for some epochs use Loader(stoker.tokens(...), epochs=...)")
        if (out := np.dtype(out_dtype)).kind not in "iu":
            raise ValueError(f'tokens are integers, so out_dtype cannot be {out}; use "int64" or "int32"')
        names = ("stride", "vocab_size", "check_width", "split", "storage_options")
        of_tokens = {name: options.pop(name) for name in names if name in options}
        data = tokens(path, seq_len, dtype=dtype, **of_tokens)
        if out != np.int64:
            data = data.cast(dict.fromkeys(data.columns, out))
        if window is not None:
            options = _within(arguments.integer("window", window, 1), in_batch, _COPIES * out.itemsize, options)
        on_host = str(options.get("device")) in ("None", "cpu")
        options = {"drop_last": True, "timeout": 5, "output": "numpy" if on_host else "torch", **options}
        super().__init__(data, batch_size, epochs=None, **options)
        # Where the rank or the device is still in doubt, the first call starts it.
        if self._options.builder.delivery.settled and (self._ranks or not doubt_about_tasks()):
            self._begin()
            self._pipeline.start()
        log.info("reading %s rows of %d tokens, in batches of %d", f"{len(data):,}", seq_len, batch_size)

    def _open(self) -> None:
        super()._open()
        self._elsewhere: dict[Any, Delivery] = {}

    def next_batch(self, device: Any = None) -> tuple[Any, Any]:
        """Return the next inputs and targets, on the reader's device or on the given one, such as "cpu" or "pinned"."""
        delivery = None if device is None or device == self._options.device else self._delivery_to(device)
        if self._running is None or (self._ranks is None and framework_place()):
            self._begin()
        epoch, batch = self.epoch, self._pipeline.next()
        if self.epoch != epoch:
            log.debug("wrapping round after pass %d", epoch)
        pair = batch["inputs"], batch["targets"]
        if delivery is not None:
            pair = delivery.arrive(delivery.batch(tuple(map(_on_host, pair))))
        return pair

    def _delivery_to(self, device: Any) -> Delivery:
        if device not in self._elsewhere:
            output = self._options.output
            self._elsewhere[device] = delivery_for("torch" if output == "numpy" and device != "cpu" else output, device)
            self._elsewhere[device].settle()
        return self._elsewhere[device]


def _on_host(array: Any) -> Any:
    return array.cpu() if hasattr(array, "cpu") else np.asarray(array)


def _within(window: int, in_batch: int, token_bytes: int, options: dict[str, Any]) -> dict[str, Any]:
    if window < in_batch:
        raise ValueError(f"window={window:,} is less than one batch of {in_batch:,} tokens; pass at least that")
    queued = min(window // in_batch, _MOST_QUEUED, max(_MOST_QUEUED_BYTES // (in_batch * token_bytes), 2))
    shuffle = options.get("shuffle")
    if shuffle is True or isinstance(shuffle, Shuffle):
        given = Shuffle() if shuffle is True else shuffle
        options = options | {
            "shuffle": Shuffle(window * token_bytes, mode=given.mode or "blocks", lanes=given.lanes, disk=0)
        }
    return {"prefetch": queued, **options}
