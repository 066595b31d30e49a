"""Checks that run on each rank with the torch backend, and in one process with JAX."""

import contextlib
import io
import json
import re
import shutil
from functools import partial

import keras
import numpy as np
import pytest

import stoker
from stoker.trainers.keras import evaluate, fit, predict
from tests.trainers import support
from tests.trainers.support import EPOCHS, RANK, RANKS, Stop, barrier, plain_loop, shuffled


def new_model(**options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.05, momentum=0.5, gradient_accumulation_steps=2)
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


class Crash(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left, self.epochs = after, []

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise Stop

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(epoch)


def train(loader, folder, after=-1, save_freq=1, per_execution=1, **options):
    """Returns the weights. They depend on every batch, and on their order."""
    model, backup = new_model(steps_per_execution=per_execution), keras.callbacks.BackupAndRestore(folder, save_freq)
    with pytest.raises(Stop) if after > 0 else contextlib.nullcontext():
        fit(model, loader, x="x", y="y", epochs=EPOCHS, callbacks=[backup, Crash(after)], **{"verbose": 0} | options)
    barrier()
    return model.get_weights()[0].tolist()


def by_hand(loader, steps=None):
    model = new_model()
    for batch in [batch for _ in range(EPOCHS) for batch in loader][:steps]:
        model.train_on_batch(batch["x"], batch["y"])
    return model.get_weights()[0]


def resume_after_each(folder, make, stops, steps=None, **options):
    whole = train(make(), folder / "backup", **options)
    np.testing.assert_allclose(whole, by_hand(make(), steps), rtol=1e-5)
    for after in stops:
        assert train(make(), folder / "backup", after, **options) != whole
        assert train(make(), folder / "backup", **options) == whole, after


def check_resume_within_an_epoch_and_after_its_last_batch(folder):
    steps = len(shuffled())
    resume_after_each(folder, shuffled, (3, steps, steps + 2), validation_data=stoker.Loader(support.table(9), 4))


def check_resume_from_an_epochs_end(folder):
    resume_after_each(folder, shuffled, [len(shuffled()) + 2], save_freq="epoch")


def check_resume_with_several_steps_an_execution(folder):
    resume_after_each(folder, shuffled, [1], per_execution=3)


def check_resume_a_stream(folder):
    resume_after_each(folder, partial(shuffled, support.stream(27)), [4], 9, steps_per_epoch=3)


def check_resume_and_evaluate_a_flow(folder):
    make, model = partial(stoker.Loader, support.flow(), 4), new_model()
    whole = train(make(), folder / "backup", steps_per_epoch=3)
    for rows in support.line_of(make(), 9):
        model.train_on_batch(*(support.columns(support.ROWS)[name][rows] for name in "xy"))
    np.testing.assert_allclose(whole, model.get_weights()[0], rtol=1e-5)
    for after in (2, 4):
        assert train(make(), folder / "backup", after, steps_per_epoch=3) != whole
        assert train(make(), folder / "backup", steps_per_epoch=3) == whole, after
    listed = stoker.Loader(support.table().take(list(filter(support.is_kept, range(support.ROWS)))), 4)
    ours, expected = (evaluate(model, loader, x="x", y="y", verbose=0) for loader in (make(), listed))
    assert ours == pytest.approx(expected, rel=1e-4)


def check_resume_twice_in_one_epoch_with_no_replay_and_the_bar_goes_on(folder):
    for _ in range(2):
        train(shuffled(support.Watched()), folder / "backup", 2)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(shuffled(data := support.Watched()), folder / "backup", verbose=1)
    batches = plain_loop(shuffled())
    # Keras builds the model on one batch before it restores anything.
    assert data.read == [row for batch in batches[:1] + batches[4:] for row in batch]
    assert re.findall(rf"(\d+)/{len(shuffled())}\b", re.sub(r"\x1b\[\d+m", "", printed.getvalue()))[0] == "5"


def check_a_backup_that_was_cut_short_is_refused(folder):
    train(shuffled(), folder / "early", 2)
    train(shuffled(), folder / "late", 4)
    if not RANK:
        assert json.loads((folder / "late" / "training_metadata.json").read_text())["batch"] == 4
        shutil.copy(folder / "early" / "training_metadata.json", folder / "late")
    barrier()
    with pytest.raises(OSError, match="cut short"):
        train(shuffled(), folder / "late")


def check_evaluation_is_that_of_one_process(folder):
    model = new_model()
    kernel, bias = model.get_weights()
    for loader in support.evaluations():
        whole = loader.dataset[:]
        errors = whole["x"] @ kernel + bias - whole["y"]
        result = evaluate(model, loader, x="x", y="y", verbose=0, return_dict=True)
        expected = {"loss": np.square(errors).mean(), "mae": np.abs(errors).mean()}
        assert result == pytest.approx(expected, rel=1e-4), (loader, result, expected)
    loader = support.evaluations()[1]
    own = np.concatenate([batch["x"][batch["valid"]] for batch in loader])
    np.testing.assert_allclose(predict(model, loader, x="x", verbose=0), own @ kernel + bias, atol=1e-5)


def check_predictions_are_in_the_datasets_order(folder):
    model, loader = new_model(), shuffled()
    own = support.columns(support.ROWS)["x"][np.sort(np.concatenate(plain_loop(shuffled(), 1)))]
    kernel, bias = model.get_weights()
    np.testing.assert_allclose(predict(model, loader, x="x", verbose=0), own @ kernel + bias, atol=1e-5)


def check_bad_input_is_refused_on_every_rank(folder):
    model = new_model()
    with pytest.raises(ValueError, match="rows would be lost or repeated"):
        fit(model, shuffled(rank=0, world_size=2), x="x", y="y")
    with pytest.raises(ValueError, match="pass steps_per_epoch="):
        fit(model, shuffled(support.stream()), x="x", y="y")
    with pytest.raises(TypeError, match="shuffle is for the loader"):
        fit(model, shuffled(), x="x", y="y", shuffle=True)
    with pytest.raises(ValueError, match="there is no column 'label'"):
        fit(model, shuffled(), x="x", y="label")
    if RANKS > 1:
        with pytest.raises(ValueError, match="cannot train on none; pass drop_last=True"):
            fit(model, shuffled(batch_size=1), x="x", y="y")
        with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match="auto_shard_dataset=False"):
            fit(model, shuffled(), x="x", y="y")


if __name__ == "__main__":
    support.main(globals())
