"""Hooks into a model's loops."""

import math
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from stoker import arguments, messages
from stoker.compat.mindspore._metrics import as_array, loss_in


class Arguments(dict[str, Any]):
    """A dict whose keys are attributes too. What is in `lazy` is worked out when it is first read."""

    def __init__(self, lazy: dict[str, Callable[[], Any]], **values: Any) -> None:
        super().__init__(values)
        vars(self)["_lazy"] = lazy

    def __missing__(self, name: str) -> Any:
        self[name] = vars(self)["_lazy"][name]()
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in vars(self).get("_lazy", ()) else default

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in vars(self).get("_lazy", ()):
            raise AttributeError(f"the run has no {name!r}; it has {messages.listing(self, 30)}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class RunContext:
    def __init__(self, original_args: dict[str, Any]) -> None:
        self._arguments, self._stop = original_args, False

    def original_args(self) -> Any:
        return self._arguments

    def request_stop(self) -> None:
        """Takes effect after the current step. The hooks for the end of the epoch and of the run are still called."""
        self._stop = True

    def get_stop_requested(self) -> bool:
        return self._stop


def _nothing(self: Any, run_context: RunContext) -> None:
    pass


def _forward(name: str) -> Callable[[Any, RunContext], None]:
    def hook(self: Any, run_context: RunContext) -> None:
        getattr(self, name)(run_context)

    return hook


class Callback:
    """Override any hook. By default those for training and for evaluation both call the one with the short name.

    It is entered as a context manager around the run.
    """

    begin = epoch_begin = step_begin = step_end = epoch_end = end = _nothing
    on_train_begin = on_eval_begin = _forward("begin")
    on_train_epoch_begin = on_eval_epoch_begin = _forward("epoch_begin")
    on_train_step_begin = on_eval_step_begin = _forward("step_begin")
    on_train_step_end = on_eval_step_end = _forward("step_end")
    on_train_epoch_end = on_eval_epoch_end = _forward("epoch_end")
    on_train_end = on_eval_end = _forward("end")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def loss_of(outputs: Any) -> float:
    return float(as_array(loss_in(outputs)).mean(dtype=float))


class LossMonitor(Callback):
    """Prints the loss every `per_print_times` steps, or never with 0, and ends training if it is not finite."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._every = arguments.integer("per_print_times", per_print_times, 0)

    def on_train_step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        loss, place = loss_of(run.net_outputs), f"epoch: {run.cur_epoch_num} step: {run.cur_step_in_epoch}"
        if not math.isfinite(loss):
            raise ValueError(f"{place}, loss is {loss}, so training cannot go on; try a lower learning rate")
        if self._every and not run.cur_step_num % self._every:
            print(f"{place}, loss is {loss}", flush=True)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        if run.get("metrics"):
            print(f"Eval result: epoch {run.cur_epoch_num}, metrics: {run.metrics}", flush=True)


class TimeMonitor(Callback):
    """Prints the time of each epoch and of a step, and with `data_time` how long the steps waited for data."""

    def __init__(self, data_size: int | None = None, data_time: bool = False) -> None:
        self._steps = None if data_size is None else arguments.integer("data_size", data_size, 1)
        self._data_time, self._began = data_time, dict[str, float]()

    def epoch_begin(self, run_context: RunContext) -> None:
        self._began[run_context.original_args().mode] = perf_counter()

    def epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        spent, steps = 1000 * (perf_counter() - self._began[run.mode]), run.cur_step_in_epoch or self._steps or 1
        line = f"{run.mode.title()} epoch time: {spent:5.3f} ms, per step time: {spent / steps:5.3f} ms"
        print(line + f", data time: {1000 * run.data_seconds:5.3f} ms" * self._data_time, flush=True)


class ProgressBar(Callback):
    """A bar for each epoch of training, or for an evaluation, on standard error."""

    def __init__(self, mode: str) -> None:
        from rich import progress
        from rich.console import Console

        columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
        self._bars = progress.Progress(
            *columns,
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            "{task.fields[note]}",
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._mode, self._drawn = mode, 0.0
        self._bar = self._bars.add_task("", total=None, note="")

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def step_end(self, run_context: RunContext) -> None:
        # Reading the loss waits for the device, so it is done only as often as a person can follow.
        if perf_counter() - self._drawn > 0.2:
            self.epoch_end(run_context)

    def epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        if run.mode != self._mode:
            return
        training = run.mode == "train"
        has_loss = training and run.net_outputs is not None and (run.loss_fn or run.optimizer) is not None
        self._bars.update(
            self._bar,
            description=f"epoch {run.cur_epoch_num}/{run.epoch_num}" if training else "eval",
            completed=run.cur_step_in_epoch,
            total=dict.get(run, "batch_num"),
            note=f"loss {loss_of(run.net_outputs):.4g}" if has_loss else "",
            refresh=True,
        )
        self._drawn = perf_counter()
