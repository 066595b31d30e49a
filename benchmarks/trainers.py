"""Each trainer on a step of about 5 ms: fed through `stoker.trainers`, and by the same loader with no glue.

A machine's speed drifts by more than the difference, so the two take short turns, and the median of the turns'
differences counts. A turn is timed from inside its steps, which leaves out the trainer's start. The loader works
inline, so all is CPU time of one thread. What the loader itself costs a step is the workload `step`.
"""

import contextlib
import io
import logging
import os
import statistics
import tempfile
from itertools import islice
from time import thread_time

import torch

import stoker
from benchmarks import rows
from benchmarks.harness import Figure, warm

STEP_SECONDS, TURNS, STEPS = 0.005, 21, 25
os.environ |= {"KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Work(torch.nn.Module):
    """Small torch calls, which hold the GIL as a real step's do. It notes when each step begins."""

    calls = 500

    def __init__(self):
        super().__init__()
        self.weight, self.times = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, y=None):
        self.times.append(thread_time())
        state = x[:32]
        for _ in range(self.calls):
            state = torch.tanh(state) + 0.5
        return {"loss": state.mean() * self.weight}


def with_lightning(work, batches, fed):
    import lightning

    from stoker.trainers.lightning import DataModule

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return self.work(batch["x"])["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    (model := Model()).work = work
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    data = DataModule(batches) if fed else batches
    lightning.Trainer(accelerator="cpu", max_steps=STEPS, **quiet).fit(model, data)


def with_accelerate(work, batches, fed):
    from accelerate import Accelerator

    from stoker.trainers.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(work, torch.optim.SGD(work.parameters(), 0.0))
    for batch in islice(prepare(accelerator, batches) if fed else batches, STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["x"])["loss"])
            optimizer.step()
            optimizer.zero_grad()


def with_transformers(work, batches, fed):
    import transformers

    from stoker.trainers.transformers import Trainer

    class Bare(transformers.Trainer):
        def get_train_dataloader(self):
            return batches

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(folder, use_cpu=True, max_steps=STEPS, **quiet)
        (Trainer if fed else Bare)(work, options, train_dataset=batches).train()


def with_keras(work, batches, fed):
    import keras

    from stoker.trainers.keras import fit

    class Model(keras.Model):
        def call(self, x):
            return x[:, 0]

        def train_step(self, data):
            work(data[0])["loss"].backward()
            return {}

    class Bare(keras.utils.PyDataset):
        num_batches = STEPS

        def __getitem__(self, index):
            batch = next(loop)
            return batch["x"], batch["y"]

    loop = iter(batches)
    (model := Model()).compile("sgd", "mse")
    if fed:
        fit(model, batches, x="x", y="y", steps_per_epoch=STEPS, verbose=0)
    else:
        model.fit(Bare(), shuffle=False, verbose=0)


def step_seconds(train, data, fed):
    loader = stoker.Loader(data, rows.BATCH, shuffle=True, output="torch", workers=0, prefetch=1)
    with loader, contextlib.redirect_stdout(io.StringIO()):
        train(work := Work(), loader, fed)
    assert len(work.times) == STEPS
    return (work.times[-1] - work.times[0]) / (STEPS - 1)


def no_trainer(work, batches, fed):
    for batch in islice(batches, STEPS):
        work(batch["x"])


def run():
    logging.disable(logging.WARNING)
    warm(*rows.files().values())
    data = stoker.open(rows.files())
    Work.calls = round(Work.calls * STEP_SECONDS / min(step_seconds(no_trainer, data, False) for _ in range(9)))
    trainers = {
        "Lightning": with_lightning,
        "Accelerate": with_accelerate,
        "Hugging Face": with_transformers,
        "Keras": with_keras,
    }
    figures = []
    for name, train in trainers.items():
        alone, added = [], []
        for turn in range(TURNS):
            seconds = {fed: step_seconds(train, data, fed) for fed in ((False, True) if turn % 2 else (True, False))}
            alone.append(seconds[False])
            added.append(seconds[True] - seconds[False])
        figures += [
            Figure(f"{name}: step with no glue", 1000 * statistics.median(alone), "ms"),
            Figure(f"{name}: glue, as a share of 5 ms", 100 * statistics.median(added) / STEP_SECONDS, "%", most=5),
        ]
    logging.disable(logging.NOTSET)
    return figures
