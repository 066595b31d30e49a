"""`Model`: the loops that feed a network."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from time import perf_counter
from typing import Any

from stoker import arguments
from stoker.compat.mindspore import config
from stoker.compat.mindspore._callbacks import Arguments, ProgressBar, RunContext
from stoker.compat.mindspore._datasets import Dataset
from stoker.compat.mindspore._feeding import Feeder, check_in_order, checked_data
from stoker.compat.mindspore._metrics import checked_metrics, wants_loss
from stoker.compat.mindspore._network import Network, joined
from stoker.compat.mindspore._values import Row
from stoker.delivery.choice import delivery_for
from stoker.loader.loader import Loader

Data = Dataset | Loader


class Model:
    """Trains and evaluates a torch module, or any callable, on a dataset of this module or a `stoker.Loader`.

    With `loss_fn`, a row is the data and the label. Without it, the columns are the network's arguments. Batches go
    to the network's device, unless `device` is given here or to a method. `progress` shows a bar, by default if
    standard error is a terminal.
    """

    def __init__(
        self,
        network: Callable[..., Any],
        loss_fn: Callable[..., Any] | None = None,
        optimizer: Any = None,
        metrics: Any = None,
        eval_network: Callable[..., Any] | None = None,
        eval_indexes: Sequence[int] | None = None,
        amp_level: str = "O0",
        boost_level: str = "O0",
        *,
        device: Any = None,
        progress: bool | None = None,
    ) -> None:
        arguments.one_of("amp_level", amp_level, ("O0", "O1", "O2", "O3", "auto"))
        arguments.one_of("boost_level", boost_level, ("O0",))
        self._net = Network(network, loss_fn, optimizer, eval_network, amp_level != "O0")
        self._metrics = checked_metrics(metrics)
        if eval_indexes is not None and len(eval_indexes) != 3:
            raise ValueError(f"eval_indexes are the places of the loss, predictions and labels, not {eval_indexes}")
        if eval_network is None and loss_fn is None and any(map(wants_loss, self._metrics.values())):
            raise ValueError("the metric for the loss needs a loss_fn or an eval_network; give one")
        self._indexes = (0, 1, 2) if eval_network is None else eval_indexes
        self._device, self._progress, self._trainings = device, progress, 0
        if device is not None:
            self._net.target(device)

    @property
    def train_network(self) -> Any:
        return self._net.network

    predict_network = train_network

    def train(
        self,
        epoch: int,
        train_dataset: Data,
        callbacks: Any = None,
        dataset_sink_mode: bool = True,
        sink_size: int = -1,
        initial_epoch: int = 0,
        *,
        device: Any = None,
    ) -> None:
        """Run the epochs after `initial_epoch`, up to number `epoch`.

        In sink mode batches are sent ahead to the device, across the ends of epochs, and `sink_size` makes an epoch so
        many steps. Otherwise each batch is fetched when it is needed.
        """
        self.fit(
            epoch, train_dataset, None, 1, callbacks, dataset_sink_mode, True, sink_size, initial_epoch, device=device
        )

    def fit(
        self,
        epoch: int,
        train_dataset: Data,
        valid_dataset: Data | None = None,
        valid_frequency: int | Sequence[int] = 1,
        callbacks: Any = None,
        dataset_sink_mode: bool = True,
        valid_dataset_sink_mode: bool = True,
        sink_size: int = -1,
        initial_epoch: int = 0,
        *,
        device: Any = None,
    ) -> None:
        """Train, and evaluate after every `valid_frequency` epochs, or after those in a list."""
        epochs = range(arguments.integer("initial_epoch", initial_epoch, 0), arguments.integer("epoch", epoch, 1))
        if not epochs:
            raise ValueError(f"epoch={epoch} is the number of the last epoch, so it must be above {initial_epoch=}")
        if arguments.integer("sink_size", sink_size) < 1 and sink_size != -1:
            raise ValueError(f"sink_size must be at least 1, or -1 for whole passes, not {sink_size}")
        checked_data("train_dataset", train_dataset)
        if valid_dataset is not None:
            self._check_eval(valid_dataset)
        if not isinstance(valid_frequency, Sequence):
            valid_frequency = range(0, epoch + 1, arguments.integer("valid_frequency", valid_frequency, 1))
        steps = sink_size if dataset_sink_mode and sink_size > 0 else None
        # A resumed run must see the orders that the first would have.
        seed, self._trainings = config._seed_of_run(0 if initial_epoch else self._trainings), self._trainings + 1
        feeder = self._feeder(train_dataset, epochs, steps, dataset_sink_mode, device, seed)
        with closing(feeder), self._hooks(callbacks, "train") as hooks:
            loop = self._loop("train", train_dataset, feeder, hooks, dataset_sink_mode)
            run = loop.run
            run.update(epoch_num=epoch, cur_epoch_num=initial_epoch, valid_dataset=valid_dataset)
            run.cur_step_num = initial_epoch and initial_epoch * (run.batch_num or 0)
            loop.call("begin")
            for number in epochs:
                if loop.context.get_stop_requested():
                    break
                self._net.set_train(True)
                run.update(cur_epoch_num=number + 1, metrics=None, eval_results={})
                loop.epoch(self._net.train_step)
                if valid_dataset is not None and number + 1 in valid_frequency:
                    run.metrics = self._evaluate(valid_dataset, hooks, valid_dataset_sink_mode, device)
                    run.eval_results = dict(run.metrics)
                loop.call("epoch_end")
            loop.call("end")

    def eval(
        self, valid_dataset: Data, callbacks: Any = None, dataset_sink_mode: bool = True, *, device: Any = None
    ) -> dict[str, Any]:
        """Return the value of each metric over one pass."""
        self._check_eval(valid_dataset)
        with self._hooks(callbacks, "eval") as hooks:
            return self._evaluate(valid_dataset, hooks, dataset_sink_mode, device)

    def predict(self, *predict_data: Any, device: Any = None) -> Any:
        """Return the network's output for these arguments, or for all the batches of a dataset or a loader, joined.

        If the model has a `loss_fn`, only a batch's first column is given to the network.
        """
        if len(predict_data) == 1 and isinstance(data := predict_data[0], Dataset | Loader):
            check_in_order(data)
            columns = None if self._net.loss_fn is None else 1
            with closing(self._feeder(data, range(1), None, True, device)) as feeder, self._net.evaluating():
                return joined([self._net.forward(row[:columns]) for row in feeder.epoch()])
        target = self._net.target(self._device if device is None else device)
        with closing(delivery_for(target.output, target.device)) as delivery, self._net.evaluating():
            inputs = delivery.arrive(delivery.batch(predict_data))
            return self._net.forward(inputs if target.convert is None else target.convert(inputs))

    def _check_eval(self, data: Data) -> None:
        checked_data("valid_dataset", data)
        if not self._metrics:
            raise ValueError('there is nothing to evaluate; give the Model metrics, as in metrics={"accuracy"}')

    def _evaluate(self, data: Data, hooks: list[Any], sink: bool, device: Any) -> dict[str, Any]:
        with closing(self._feeder(data, range(1), None, sink, device)) as feeder, self._net.evaluating():
            loop = self._loop("eval", data, feeder, hooks, sink)
            for metric in self._metrics.values():
                metric.clear()
            loop.call("begin")
            loop.epoch(self._measure)
            loop.call("epoch_end")
            results = {name: metric.eval() for name, metric in self._metrics.items()}
            loop.run.update(metrics=results, eval_results=results)
            loop.call("end")
        return results

    def _measure(self, row: Row) -> Any:
        outputs = self._net.eval_step(row)
        for metric in self._metrics.values():
            if self._indexes is None:
                metric.update(*outputs)
            else:
                metric.update(*(outputs[at] for at in (self._indexes[:1] if wants_loss(metric) else self._indexes[1:])))
        return outputs

    def _feeder(
        self, data: Data, epochs: range, steps: int | None, sink: bool, device: Any, seed: Any = None
    ) -> Feeder:
        target = self._net.target(self._device if device is None else device)
        return Feeder(data, epochs, steps, sink, target, config.get_seed() if seed is None else seed)

    @contextmanager
    def _hooks(self, callbacks: Any, mode: str) -> Iterator[list[Any]]:
        hooks = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
        for hook in hooks:
            if isinstance(hook, type) or not hasattr(hook, "on_train_step_end"):
                raise TypeError(f"callbacks must be instances of Callback, such as LossMonitor(), not {hook!r}")
        if sys.stderr.isatty() if self._progress is None else self._progress:
            hooks.append(ProgressBar(mode))
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            yield hooks

    def _loop(self, mode: str, data: Data, feeder: Feeder, hooks: list[Any], sink: bool) -> "_Loop":
        net = self._net
        # Counting a generator's rows takes a pass over them, so it waits until a callback asks.
        run = Arguments(
            {"batch_num": lambda: len(data) if isinstance(data, Dataset) else None},
            mode=mode,
            network=net.network,
            train_network=net.network,
            eval_network=net.eval_network or net.network,
            loss_fn=net.loss_fn,
            optimizer=net.optimizer,
            dataset_sink_mode=sink,
            list_callback=hooks,
            epoch_num=1,
            cur_epoch_num=1,
            cur_step_num=0,
            net_outputs=None,
        )
        run["train_dataset" if mode == "train" else "valid_dataset"] = data
        return _Loop(run, feeder, hooks)


class _Loop:
    """Runs steps between their hooks."""

    def __init__(self, run: Arguments, feeder: Feeder, hooks: list[Any]) -> None:
        self.run, self.context, self._feeder, self._hooks = run, RunContext(run), feeder, hooks
        self._note_size()

    def _note_size(self) -> None:
        if self._feeder.size is not None:
            self.run.batch_num = self._feeder.size

    def call(self, event: str) -> None:
        for hook in self._hooks:
            getattr(hook, f"on_{self.run['mode']}_{event}")(self.context)

    def epoch(self, step: Callable[[Row], Any]) -> None:
        """Run one epoch, with all its hooks but those for its end."""
        run = self.run
        run.update(cur_step_in_epoch=0, data_seconds=0.0)
        self.call("epoch_begin")
        element, asked = f"{run.mode}_dataset_element", perf_counter()
        for row in self._feeder.epoch():
            run["data_seconds"] += perf_counter() - asked
            run["cur_step_num"] += 1
            run["cur_step_in_epoch"] += 1
            run[element] = row
            self.call("step_begin")
            run["net_outputs"] = step(row)
            self.call("step_end")
            if self.context.get_stop_requested():
                break
            asked = perf_counter()
        self._note_size()
