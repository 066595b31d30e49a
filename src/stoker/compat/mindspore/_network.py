"""One step of a network, which is a torch module or any callable."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from itertools import chain
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import is_tensor
from stoker.columns.nested import changed
from stoker.compat.mindspore._feeding import Target
from stoker.compat.mindspore._iterators import mindspore_tensors
from stoker.compat.mindspore._metrics import as_array, loss_in
from stoker.compat.mindspore._values import Row
from stoker.delivery.choice import delivery_for


def _is_module(thing: Any) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].nn.Module)


class Network:
    def __init__(self, network: Any, loss_fn: Any, optimizer: Any, eval_network: Any, autocast: bool) -> None:
        arguments.function("network", network)
        for name, given in (("loss_fn", loss_fn), ("eval_network", eval_network)):
            if given is not None:
                arguments.function(name, given)
        if optimizer is not None and not (hasattr(optimizer, "step") and hasattr(optimizer, "zero_grad")):
            raise TypeError(
                f"optimizer must have zero_grad and step, as torch's do, and {messages.name_of(optimizer)} has not; "
                "train a MindSpore network with mindspore.Model, fed from a stoker.Loader through its GeneratorDataset"
            )
        self.network, self.loss_fn, self.optimizer, self.eval_network = network, loss_fn, optimizer, eval_network
        self._modules = [part for part in (network, eval_network, loss_fn) if _is_module(part)]
        self._autocast, self._device_type = autocast, "cpu"

    def target(self, device: Any) -> Target:
        """A device that is given is where the modules go too."""
        if device is not None:
            delivery_for("torch", device)
            for module in self._modules if str(device) != "pinned" else ():
                module.to(device)
        else:
            groups = getattr(self.optimizer, "param_groups", ())
            tensors = chain(
                *(chain(module.parameters(), module.buffers()) for module in self._modules),
                *(group["params"] for group in groups),
            )
            device = next((tensor.device for tensor in tensors), None)
        if device is None and not self._modules and self.optimizer is None:
            if convert := mindspore_tensors():
                return Target("numpy", None, convert)
            if not sys.modules.get("torch") and not find_spec("torch"):
                return Target("numpy")
        self._device_type = "cpu" if device in (None, "pinned") else sys.modules["torch"].device(device).type
        return Target("torch", device)

    def set_train(self, training: bool) -> None:
        for module in self._modules:
            module.train(training)
        if hasattr(self.network, "set_train"):
            self.network.set_train(training)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for module in self._modules for part in module.modules()]
        with ExitStack() as stack:
            if torch := sys.modules.get("torch"):
                stack.enter_context(torch.no_grad())
            self.set_train(False)
            try:
                yield
            finally:
                for part, training in modes:
                    part.training = training

    def _precision(self) -> Any:
        torch = sys.modules.get("torch")
        return torch.autocast(self._device_type, torch.bfloat16) if self._autocast and torch else nullcontext()

    def train_step(self, row: Row) -> Any:
        """Returns the loss, or without a `loss_fn` whatever the network does."""
        if self.optimizer is not None:
            self.optimizer.zero_grad()
        with self._precision():
            outputs = self.network(*row) if self.loss_fn is None else self._with_loss(row)[0]
        if self.optimizer is not None:
            loss = loss_in(outputs)
            if not hasattr(loss, "backward"):
                raise TypeError(
                    f"the optimizer needs a loss, and the step gave {messages.name_of(loss)}; "
                    "give a loss_fn, or return the loss from the network"
                )
            (loss.sum() if getattr(loss, "ndim", 0) else loss).backward()
            self.optimizer.step()
        return changed(outputs, lambda value: value.detach() if is_tensor(value) else value)

    def eval_step(self, row: Row) -> tuple[Any, ...]:
        """Return the loss, the predictions and the labels, or what `eval_network` returns."""
        with self._precision():
            if self.eval_network is None:
                return self._with_loss(row)
            outputs = self.eval_network(*row)
        return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)

    def forward(self, inputs: Sequence[Any]) -> Any:
        with self._precision():
            return self.network(*inputs)

    def _with_loss(self, row: Row) -> tuple[Any, Any, Any]:
        if len(row) != 2:
            raise ValueError(
                f"with a loss_fn or metrics each row must have 2 columns, the data and the label, not {len(row)}; "
                "choose them with project or select, or let the network take every column and return the loss"
            )
        predictions = self.network(row[0])
        return None if self.loss_fn is None else self.loss_fn(predictions, row[1]), predictions, row[1]


def joined(outputs: list[Any]) -> Any:
    """Return the outputs of several batches as those of one."""
    first = outputs[0]
    if isinstance(first, dict):
        return {name: joined([output[name] for output in outputs]) for name in first}
    if isinstance(first, tuple):
        return tuple(joined(list(parts)) for parts in zip(*outputs, strict=True))
    if is_tensor(first):
        torch = sys.modules["torch"]
        return torch.cat(torch.atleast_1d(outputs))
    return np.concatenate([np.atleast_1d(as_array(output)) for output in outputs])
