"""Checks that run on each rank."""

import pickle
from functools import partial

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

import stoker
from stoker.compat.torch import DataLoader
from stoker.trainers.lightning import DataModule
from tests.trainers import support
from tests.trainers.support import EPOCHS, RANK, RANKS, Stop, barrier, plain_loop, shuffled


class Model(lightning.LightningModule):
    def __init__(self, column="row", fails_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.error = torch.nn.Linear(3, 1), torchmetrics.MeanMetric()
        self.column, self.fails_at, self.seen, self.epochs = column, fails_at, [], []

    def training_step(self, batch):
        if len(self.seen) == self.fails_at:
            raise Stop
        self.seen.append(batch[self.column].tolist())
        self.epochs.append(self.current_epoch)
        if "x" not in batch:
            return self.layer(batch[self.column][:, :3].float()).mean() / 100
        return (self.layer(batch["x"]) - batch["y"]).square().mean()

    def validation_step(self, batch):
        errors = (self.layer(batch["x"]) - batch["y"]).abs()[batch.get("valid", slice(None))]
        self.error.update(errors)
        self.log("metric", self.error)
        mean = errors.sum() / max(len(errors), 1)
        self.log("logged", mean, batch_size=float(len(errors)), sync_dist=True)

    def configure_optimizers(self):
        # Reading this makes Lightning skip the restore of a loader's own state.
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = len(self.seen)


def trainer(*callbacks, **options):
    return lightning.Trainer(
        **{"max_epochs": EPOCHS, "enable_progress_bar": False, "num_sanity_val_steps": 1} | options,
        accelerator="cpu" if support.ON_CPU else "cuda",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        enable_model_summary=False,
    )


def resume_from_each(folder, make, saving, column="row", val=False, same_epochs=True, **options):
    def fit(*callbacks, path=None):
        model, data = Model(column), DataModule(make(), stoker.Loader(support.table(9), 4) if val else None)
        trainer(*callbacks, **options).fit(model, data, ckpt_path=path)
        return model

    whole = fit(ModelCheckpoint(folder, save_top_k=-1, **saving))
    barrier()
    paths = sorted(folder.glob("*.ckpt"))
    assert len(paths) >= EPOCHS
    for path in paths:
        done, resumed = torch.load(path, weights_only=True)["seen"], fit(path=path)
        assert resumed.seen == whole.seen[done:], path.name
        assert not same_epochs or resumed.epochs == whole.epochs[done:], path.name
        assert torch.equal(resumed.layer.weight, whole.layer.weight), path.name
    return whole


def check_resume_at_every_step_with_accumulation(folder):
    whole = resume_from_each(folder, shuffled, {"every_n_train_steps": 1}, accumulate_grad_batches=2)
    assert whole.seen == plain_loop(shuffled())
    assert whole.epochs == np.repeat(range(EPOCHS), len(shuffled())).tolist()


def check_resume_at_an_epochs_end(folder):
    resume_from_each(folder, shuffled, {"save_on_train_epoch_end": True}, accumulate_grad_batches=2)


def check_resume_at_an_epochs_end_with_max_steps(folder):
    options = {"max_epochs": -1, "max_steps": 12, "accumulate_grad_batches": 2}
    resume_from_each(folder, shuffled, {"save_on_train_epoch_end": True}, same_epochs=False, **options)


def check_resume_after_validation(folder):
    whole = resume_from_each(folder, shuffled, {"save_on_train_epoch_end": False}, val=True, val_check_interval=3)
    assert whole.seen == plain_loop(shuffled())
    (folder / "last").mkdir(exist_ok=True)
    resume_from_each(folder / "last", shuffled, {"save_on_train_epoch_end": False}, val=True)


def check_resume_a_stream(folder):
    for count in (27, 24):
        make = partial(shuffled, support.stream(count))
        whole = resume_from_each(folder / str(count), make, {"every_n_train_steps": 1})
        assert whole.seen == plain_loop(make())
    resume_from_each(folder / "ends", make, {"save_on_train_epoch_end": False}, val=True)


def check_resume_a_flow_whose_ranks_have_unequal_steps(folder):
    make = partial(stoker.Loader, support.flow(), 4)
    whole = resume_from_each(folder / "steps", make, {"every_n_train_steps": 1})
    assert whole.seen == support.line_of(make(), len(whole.seen))
    assert np.bincount(whole.epochs).tolist() == [2, 6, 2]
    resume_from_each(folder / "ends", make, {"save_on_train_epoch_end": True}, accumulate_grad_batches=2)
    resume_from_each(folder / "validated", make, {"save_on_train_epoch_end": False}, val=True)
    resume_from_each(folder / "limited", make, {"every_n_train_steps": 1}, limit_train_batches=2)
    endless = partial(shuffled, support.flow(), epochs=None)
    resume_from_each(folder / "endless", endless, {"every_n_train_steps": 4}, max_steps=13)

    saved = torch.load(folder / "steps" / "epoch=0-step=1.ckpt", weights_only=True)["DataModule"]
    (alone := make(world_size=1)).load_state_dict(saved["loader"])
    firsts = [support.line_of(make(rank=rank, world_size=RANKS), 1) for rank in range(RANKS)]
    seen = np.concatenate([*np.concatenate(firsts), *plain_loop(alone, 1)])
    assert sorted(seen) == list(filter(support.is_kept, range(support.ROWS)))


def check_evaluation_of_a_flow_is_that_of_one_process(folder):
    model, whole = Model(), support.table().take(list(filter(support.is_kept, range(support.ROWS))))[:]
    expected = (model.layer(torch.tensor(whole["x"])) - torch.tensor(whole["y"])).abs().mean().item()
    (result,) = trainer().validate(model, DataModule(val=stoker.Loader(support.flow(), 4)), verbose=False)
    assert result == pytest.approx({"metric": expected, "logged": expected}, rel=1e-5)


def check_limited_epochs_go_on_where_they_stopped(folder):
    for name, data in {"table": support.table(), "stream": support.stream()}.items():
        whole = resume_from_each(
            folder / name, partial(shuffled, data), {"every_n_train_steps": 2}, limit_train_batches=2
        )
        assert whole.seen == plain_loop(shuffled(data))[:6]


def check_resume_a_packed_mix_whose_epochs_differ_in_length(folder):
    def make():
        mixed = stoker.mix([support.documents(40), support.documents(90, 1)], [1, 1], length=41)
        return shuffled(mixed, stoker.Packed("input_ids", 8, 2), drop_last=True)

    loader = make()
    assert len({len(list(loader)) for _ in range(EPOCHS)}) > 1
    whole = resume_from_each(folder, make, {"every_n_train_steps": 5}, "input_ids")
    assert whole.seen == plain_loop(make(), EPOCHS + 1, "input_ids")[: EPOCHS * len(make())]


def check_a_step_that_failed_comes_again_and_nothing_is_read_twice(folder):
    first, crashed = Model(fails_at=10), trainer()
    with pytest.raises(Stop):
        crashed.fit(first, DataModule(shuffled(support.Watched())))
    crashed.save_checkpoint(folder / "crash.ckpt")
    second, data = Model(), support.Watched()
    trainer().fit(second, DataModule(shuffled(data)), ckpt_path=folder / "crash.ckpt")
    assert first.seen + second.seen == plain_loop(shuffled())
    assert data.read == [row for batch in second.seen for row in batch]


def check_a_second_fit_goes_on_and_a_new_trainer_starts_again(folder):
    for rows in (support.table(), support.stream()):
        data, model, first = pickle.loads(pickle.dumps(DataModule(shuffled(rows)))), Model(), trainer(max_epochs=1)
        first.fit(model, data)
        first.fit_loop.max_epochs = 2
        first.fit(model, data)
        trainer(max_epochs=1).fit(model, data)
        assert model.seen == plain_loop(shuffled(rows), 2) + plain_loop(shuffled(rows), 1)


def check_the_bar_has_the_whole_epoch_and_resumes_within_it(folder):
    class Bar(lightning.pytorch.callbacks.TQDMProgressBar):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            shown.append((index + 1, self.total_train_batches))

    shown, steps = [], len(shuffled())
    trainer(ModelCheckpoint(folder, "bar", every_n_train_steps=4), max_steps=4).fit(Model(), DataModule(shuffled()))
    barrier()
    resumed = trainer(Bar(), max_epochs=1, enable_progress_bar=True)
    resumed.fit(Model(), DataModule(shuffled()), ckpt_path=folder / "bar.ckpt")
    assert shown == [(step, steps) for step in range(5, steps + 1)]


def check_evaluation_is_that_of_one_process(folder):
    for loader in support.evaluations():
        model, whole = Model(), loader.dataset[:]
        expected = (model.layer(torch.tensor(whole["x"])) - torch.tensor(whole["y"])).abs().mean().item()
        (result,) = trainer().validate(model, DataModule(val=loader), verbose=False)
        assert result == pytest.approx({"metric": expected, "logged": expected}, rel=1e-5)


def check_overfitting_repeats_the_same_batches(folder):
    for name, data in {"table": support.table(), "stream": support.stream()}.items():
        whole = resume_from_each(folder / name, partial(shuffled, data), {"every_n_train_steps": 1}, overfit_batches=2)
        assert whole.seen == plain_loop(shuffled(data))[:2] * EPOCHS


def check_loops_of_one_batch_are_not_taken_for_looks(folder):
    whole = resume_from_each(folder, shuffled, {"every_n_train_steps": 1}, val=True, limit_train_batches=1)
    assert whole.seen == plain_loop(shuffled())[:EPOCHS]
    data = DataModule(shuffled(), stoker.Loader(support.table(9), 4))
    for options in ({"fast_dev_run": True}, {"max_steps": 1}):
        trainer(**options).fit(model := Model(), data)
        assert model.seen == whole.seen[:1]


def check_the_drop_in_resumes_from_the_first_ranks_checkpoint(folder):
    def fit(workers, *callbacks, path=None):
        data = support.table(20).map_rows(lambda row, random: row | {"row": random.integers(1 << 30)}, random=True)
        model = Model()
        torch.manual_seed(RANK)
        trainer(*callbacks).fit(model, DataLoader(data, 4, shuffle=True, num_workers=workers), ckpt_path=path)
        return model.seen

    for workers, saving in enumerate([{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}]):
        whole = fit(workers, ModelCheckpoint(folder / str(workers), save_top_k=-1, **saving))
        barrier()
        assert len({row for batch in whole for row in batch}) == EPOCHS * 20 // RANKS
        for path in sorted((folder / str(workers)).glob("*.ckpt")):
            done, resumed = torch.load(path, weights_only=True)["seen"], fit(1 - workers, path=path)
            assert resumed == whole[done:], (path.name, resumed, whole)


def check_the_drop_in_resumes_a_stream_that_lightning_reads_ahead(folder):
    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(support.table(12))

    class Plain(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def fit(model, *callbacks, path=None):
        trainer(*callbacks, max_epochs=2).fit(model, DataLoader(Streamed(), 4), ckpt_path=path)
        return model.seen

    whole = fit(Plain(), ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1))
    barrier()
    for step in range(1, 6):
        for model in (Model(), Plain()):
            assert fit(model, path=folder / f"step={step}.ckpt") == whole[step:], (step, model.seen)


def check_a_wrong_share_is_refused_on_every_rank(folder):
    with pytest.raises(ValueError, match="loader is rank 0 of 2 and the trainer's data-parallel rank is 1 of 2"):
        trainer().fit(Model(), DataModule(shuffled(rank=0, world_size=2)))
    with pytest.raises(stoker.StateError, match="the ranks disagree on seed"):
        trainer().fit(Model(), DataModule(stoker.Loader(support.table(), 4, shuffle=True, seed=RANK)))
    with pytest.raises(ValueError, match="splits itself"):
        trainer().fit(Model(), DataModule(shuffled(stoker.from_iterable(lambda index, count: [], sharded=True))))
    with pytest.raises(TypeError, match="shard a DataLoader around it a second time"):
        DataModule(torch.utils.data.DataLoader(shuffled(), None))


if __name__ == "__main__":
    support.main(globals())
