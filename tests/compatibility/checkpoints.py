"""The PyTorch drop-in's states, and Stoker's part of each trainer's checkpoint."""

import shutil
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import numpy as np

import stoker
from tests.compatibility.archives import Case, load, save


def _resumed(make, needs, slow=False):
    """`make` gives something with a state, and what a loop takes its batches from."""

    def endless(batches):
        return (batch["x"].flatten().tolist() for _ in count() for batch in batches)

    def write():
        owner, batches = make()
        list(islice(loop := endless(batches), 11))
        save("state.json", owner.state_dict())
        return list(islice(loop, 12))

    def read():
        owner, batches = make()
        owner.load_state_dict(load("state.json"))
        return list(islice(endless(batches), 12))

    return Case(lambda: None, write, read, needs, slow=slow)


def _drop_in(stream):
    import torch

    from stoker.compat.torch import DataLoader

    rows = [{"x": row} for row in range(30)]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    # Seeded afresh each time, so that only the state can give the same order again.
    (generator := torch.Generator()).seed()
    loader = DataLoader(Stream(), 4) if stream else DataLoader(rows, 4, shuffle=True, generator=generator)
    return loader, loader


def _loader(seed=7):
    x = np.arange(30, dtype=np.float32).reshape(30, 1)
    return stoker.Loader(stoker.from_arrays({"x": x, "y": x}), 4, shuffle=True, seed=seed)


def _flow():
    return stoker.Loader(_loader().dataset.filter(lambda batch: batch["x"][:, 0] % 7 > 0), 4, shuffle=True, seed=7)


def _lightning(loader=_loader):
    from stoker.trainers.lightning import DataModule

    module = DataModule(loader())
    return module, module.train_dataloader()


def _accelerate(loader=_loader):
    from accelerate import Accelerator

    from stoker.trainers.accelerate import prepare

    batches = prepare(Accelerator(cpu=True), loader())
    return batches, batches


def _trained(train, path, keys, needs):
    """The framework's own files are made afresh, by a run that stops at the same step with another order."""

    def owner(content):
        for key in keys[:-1]:
            content = content[key]
        return content

    def write():
        whole = train(stop=False)
        shutil.rmtree("run", ignore_errors=True)
        train(stop=True)
        save("state.json", owner(load(path))[keys[-1]])
        shutil.rmtree("run")
        return whole[11:]

    def read():
        train(stop=True, seed=8)
        owner(content := load(path))[keys[-1]] = load("state.json")
        save(path, content)
        return train(stop=False)

    return Case(lambda: None, write, read, needs, in_place=False, slow=True)


def _transformers(stop, seed=7):
    import torch
    import transformers

    from stoker.trainers.transformers import Trainer

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, x, y):
            seen.append(x.flatten().tolist())
            return {"loss": (super().forward(x) - y).square().mean()}

    saving = {"max_steps": 11, "save_steps": 11} if stop else {"num_train_epochs": 2, "save_strategy": "no"}
    options = transformers.TrainingArguments("run", use_cpu=True, report_to=[], label_names=["y"], **saving)
    Trainer(Model(1, 1), options, train_dataset=_loader(seed)).train(Path("run/checkpoint-11").exists() or None)
    return seen


def _keras(stop, seed=7):
    import keras

    from stoker.trainers.keras import fit

    seen = []

    class Model(keras.Sequential):
        def train_step(self, data):
            if stop and len(seen) == 11:
                raise InterruptedError
            seen.append(data[0].flatten().tolist())
            return super().train_step(data)

    model = Model([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with suppress(InterruptedError):
        backup = keras.callbacks.BackupAndRestore("run", 1)
        fit(model, _loader(seed), x="x", y="y", epochs=2, callbacks=[backup], verbose=0)
    return seen


CASES = {
    "drop-in": _resumed(lambda: _drop_in(stream=False), ("torch",)),
    "drop-in-stream": _resumed(lambda: _drop_in(stream=True), ("torch",)),
    "lightning": _resumed(_lightning, ("lightning",), slow=True),
    "accelerate": _resumed(_accelerate, ("accelerate",), slow=True),
    # Hugging Face and Keras store the list of a flow's states as Lightning does.
    "flow-lightning": _resumed(lambda: _lightning(_flow), ("lightning",), slow=True),
    "flow-accelerate": _resumed(lambda: _accelerate(_flow), ("accelerate",), slow=True),
    "transformers": _trained(
        _transformers, "run/checkpoint-11/trainer_state.json", ("stateful_callbacks", "stoker"), ("transformers",)
    ),
    "keras": _trained(_keras, "run/training_metadata.json", ("stoker",), ("keras",)),
}
