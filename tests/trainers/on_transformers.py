"""Checks that run on each rank."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import stoker
from stoker.trainers.transformers import Trainer
from tests.trainers import support
from tests.trainers.hugging_face import arguments, classifier, language_model, tokenizer
from tests.trainers.support import EPOCHS, RANK, barrier, plain_loop, shuffled


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(3, 1), []

    def forward(self, x, row, y=None):
        if self.training:
            self.seen.append(row.tolist())
        output = self.layer(x.view(len(x), -1))
        return {"loss": (output - y).square().mean(), "logits": output}


def train(folder, loader, resume=None, model=Model, callbacks=None, **options):
    trainer = Trainer(model(), arguments(folder, **options), train_dataset=loader, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    barrier()
    return trainer


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters())


def resume_from_each(folder, make, every=1, **options):
    whole = train(folder, make(), save_strategy="steps", save_steps=every, **options)
    # From a checkpoint at max_steps, the Trainer takes one step more, whatever the data.
    paths = sorted(set(folder.glob("checkpoint-*")) - {folder / f"checkpoint-{options.get('max_steps')}"})
    assert len(paths) >= 3
    for path in paths:
        resumed = train(folder, make(), path, restore_callback_states_from_checkpoint=True, **options)
        assert torch.equal(weights(resumed), weights(whole)), path.name
        if seen := getattr(resumed.model, "seen", None):
            assert seen == whole.model.seen[-len(seen) :], path.name
        assert resumed.state.global_step == whole.state.global_step
    return whole


def check_resume_at_every_step_with_accumulation(folder):
    whole = resume_from_each(folder, shuffled, gradient_accumulation_steps=2)
    assert whole.model.seen == plain_loop(shuffled())
    assert (whole.state.max_steps, whole.state.epoch) == (4 * EPOCHS, EPOCHS)


def check_resume_a_stream(folder):
    make = partial(shuffled, support.stream(24))
    whole = resume_from_each(folder, make, gradient_accumulation_steps=2, max_steps=6)
    assert whole.model.seen == plain_loop(make(), 4)


def check_resume_a_flow_whose_ranks_have_unequal_steps(folder):
    for epochs in (1, None):
        make = partial(stoker.Loader, support.flow(), 4, epochs=epochs)
        whole = resume_from_each(folder / str(epochs), make, gradient_accumulation_steps=2, max_steps=6)
        assert whole.model.seen == support.line_of(make(), 12)
    state = json.loads((folder / "1" / "checkpoint-1" / "trainer_state.json").read_text())
    assert len(state["stateful_callbacks"]["stoker"]["loader"]) == support.RANKS


def check_a_flows_loss_is_that_of_its_rows_though_a_rank_has_none(folder):
    data = support.documents(41).with_index("row")
    packed = stoker.Packed("input_ids", 16, 2, hugging_face=True)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    for keep in (support.is_kept, lambda row: row < 9):
        flow = data.filter(lambda batch, keep=keep: keep(batch["row"])).select("input_ids")
        listed = data.take(list(filter(keep, range(41)))).select("input_ids")
        for size, collate in ((packed, None), (3, collator)):
            trainer = Trainer(language_model(), arguments(folder, label_names=None), collate)
            ours, expected = (trainer.evaluate(stoker.Loader(rows, size))["eval_loss"] for rows in (flow, listed))
            assert ours == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="cache the dataset"):
        trainer.predict(stoker.Loader(flow, 3))


def check_resume_a_language_model_on_a_packed_mix(folder):
    def make():
        mixed = stoker.mix([support.documents(40), support.documents(90, 1)], [1, 1], length=41)
        return shuffled(mixed, stoker.Packed("input_ids", 16, 1, hugging_face=True))

    resume_from_each(folder, make, 4, model=language_model, label_names=None, gradient_accumulation_steps=2)


def check_nothing_is_read_twice(folder):
    train(folder, shuffled(support.Watched()), save_strategy="steps", save_steps=9)
    seen = train(folder, shuffled(data := support.Watched()), folder / "checkpoint-9").model.seen
    assert seen == plain_loop(shuffled())[9:]
    assert data.read == [row for batch in seen for row in batch]


def check_a_checkpoint_within_a_step_has_the_place_before_it(folder):
    class Signalled(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                first._save_checkpoint(first.model, None)

    first = Trainer(Model(), arguments(folder), train_dataset=shuffled(), callbacks=[Signalled()])
    first.train()
    barrier()
    assert train(folder, shuffled(), folder / "checkpoint-2").model.seen == first.model.seen[2:]


def check_a_checkpoint_without_a_place_needs_ignore_data_skip(folder):
    train(folder, shuffled(), save_strategy="steps", save_steps=9)
    if not RANK:
        state = json.loads((path := folder / "checkpoint-9" / "trainer_state.json").read_text())
        del state["stateful_callbacks"]["stoker"]
        path.write_text(json.dumps(state))
    barrier()
    with pytest.raises(stoker.StateError, match="ignore_data_skip=True"):
        train(folder, shuffled(), folder / "checkpoint-9")
    seen = train(folder, shuffled(), folder / "checkpoint-9", ignore_data_skip=True).model.seen
    assert seen == plain_loop(shuffled())[7:][: len(seen)]


def check_a_rank_with_no_row_adds_nothing_to_the_gradient(folder):
    options = {"num_train_epochs": 1, "optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    trainer = train(folder, stoker.Loader(support.table(1), 1), **options)
    alone = Model()
    (alone(**{name: torch.tensor(value) for name, value in support.columns(1).items()})["loss"] / 2).backward()
    assert torch.allclose(trainer.model.layer.weight, alone.layer.weight - 0.05 * alone.layer.weight.grad)

    packed = stoker.Packed("input_ids", 8, 1, hugging_face=True)
    trainer = train(
        folder, stoker.Loader(support.documents(1), packed), None, language_model, label_names=None, **options
    )
    alone, ids = language_model(), torch.tensor(support.documents(1)[0]["input_ids"])[None]
    alone(input_ids=ids, labels=ids).loss.backward()
    head = alone.lm_head.weight
    assert torch.allclose(trainer.model.lm_head.weight, head - 0.05 * head.grad, atol=1e-6)


def check_evaluation_is_that_of_one_process(folder):
    def metrics(result):
        return {"error": np.abs(result.predictions - result.label_ids).mean(), "losses": len(result.losses)}

    trainer = Trainer(Model(), arguments(folder, include_for_metrics=["loss"]), compute_metrics=metrics)
    for loader in support.evaluations():
        whole = loader.dataset[:]
        expected = Model().layer(torch.tensor(whole["x"])).detach().numpy()
        result = trainer.predict(loader)
        np.testing.assert_allclose(result.predictions, expected, atol=1e-5)
        assert result.metrics["test_error"] == pytest.approx(np.abs(expected - whole["y"]).mean(), rel=1e-5)
        assert result.metrics["test_loss"] == pytest.approx(np.square(expected - whole["y"]).mean(), rel=1e-5)
        assert result.metrics["test_losses"] == len(expected)


def check_a_language_models_loss_is_the_mean_over_all_tokens(folder):
    data, model = support.documents(41), language_model()
    rows = [torch.tensor(data[row]["input_ids"])[None] for row in range(len(data))]
    losses = [model(input_ids=ids, labels=ids).loss.item() for ids in rows]
    expected = np.average(losses, weights=[ids.numel() - 1 for ids in rows])
    labelled = data.map(lambda batch: batch | {"labels": batch["input_ids"]})
    pad = stoker.Pad({"labels": -100}, mask={"input_ids": "attention_mask"})
    loaders = {
        "packed": stoker.Loader(data, stoker.Packed("input_ids", 16, 3, hugging_face=True)),
        "by_length": stoker.Loader(labelled, stoker.ByLength("input_ids", max_tokens=24), collate_fn=pad),
        "singly": stoker.Loader(labelled, 1, collate_fn=pad),
    }
    result = Trainer(model, arguments(folder, label_names=None), eval_dataset=loaders).evaluate()
    assert [result[f"eval_{name}_loss"] for name in loaders] == pytest.approx([expected] * 3, rel=1e-5)


def check_predictions_are_in_the_datasets_order_and_collated_as_the_originals(folder):
    model, data = classifier(), support.documents(23)
    expected = np.concatenate([model(torch.tensor(row["input_ids"])[None]).logits.detach() for row in data])
    for options in ({}, {"processing_class": tokenizer()}):
        trainer = Trainer(model, arguments(folder, label_names=None), **options)
        for loader in (shuffled(data), stoker.Loader(data, stoker.ByLength("input_ids", max_tokens=16))):
            np.testing.assert_allclose(trainer.predict(loader).predictions, expected, atol=1e-5)
        alone = stoker.Loader(data.take([0]), 1)
        np.testing.assert_allclose(trainer.predict(alone).predictions, expected[:1], atol=1e-5)


def check_resume_with_a_collator(folder):
    def run(resume=None, **options):
        collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        options = arguments(folder, label_names=None, num_train_epochs=2, **options)
        trainer = Trainer(language_model(), options, collator, shuffled(support.documents(30)))
        trainer.train(resume)
        barrier()
        return weights(trainer)

    whole = run(save_strategy="steps", save_steps=1)
    for step in (1, 4, 5):
        assert torch.equal(run(str(folder / f"checkpoint-{step}")), whole)


def check_a_run_of_one_step_moves_on(folder):
    trainer = train(folder, loader := shuffled(), max_steps=1)
    assert trainer.model.seen == plain_loop(shuffled())[:1]
    assert train(folder, loader, max_steps=2).model.seen == plain_loop(shuffled())[:2]


def check_tensor_parallel_ranks_get_the_same_rows_and_count_once(folder):
    model = Model()
    model._tp_size = 2
    result = Trainer(model, arguments(folder)).predict(shuffled())
    np.testing.assert_array_equal(result.label_ids, support.columns(support.ROWS)["y"])


def check_metrics_by_batch_are_told_of_the_last(folder):
    def metrics(result, compute_result):
        calls.append((len(result.predictions), compute_result))
        return {"rows": sum(rows for rows, _ in calls)}

    for data in (support.table(16), support.stream(16)):
        calls, trainer = [], Trainer(Model(), arguments(folder, batch_eval_metrics=True), compute_metrics=metrics)
        assert trainer.evaluate(stoker.Loader(data, 4))["eval_rows"] == 16
        assert calls == [(8, False), (8, True)]


def check_bad_input_is_refused_on_every_rank(folder):
    with pytest.raises(ValueError, match="shard the loader a second time"):
        train(folder, shuffled(), accelerator_config={"dispatch_batches": True})
    with pytest.raises(ValueError, match="rows would be lost or repeated"):
        train(folder, shuffled(rank=0, world_size=2))
    with pytest.raises(ValueError, match="takes none of the columns 'input_ids'"):
        train(folder, shuffled(support.documents(9)))
    with pytest.raises(ValueError, match="leave out one of the two"):
        Trainer(Model(), arguments(folder), list, shuffled(collate_fn=tuple)).get_train_dataloader()


if __name__ == "__main__":
    support.main(globals())
