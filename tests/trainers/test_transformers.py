"""Hugging Face's Trainer in one process, against the original."""

import numpy as np
import pytest
import torch
import transformers

import stoker.trainers
from tests.trainers.hugging_face import arguments, classifier, language_model, tokenizer
from tests.trainers.support import documents

ROWS = [{"input_ids": row["input_ids"].tolist(), "label": n % 2} for n, row in enumerate(documents(13))]
BY_LENGTH = stoker.ByLength("input_ids", max_tokens=16)


@pytest.fixture
def args(tmp_path):
    from accelerate.state import AcceleratorState

    yield arguments(tmp_path, label_names=None, per_device_eval_batch_size=4, dataloader_pin_memory=False)
    AcceleratorState._reset_state(True)


def our_trainer(*args, **kwargs):
    """Its module is slow to import, so that waits until a test runs."""
    return stoker.trainers.transformers.Trainer(*args, **kwargs)


def prefixed(rows):
    prefix = [3]
    return {"input_ids": torch.tensor([prefix + row["input_ids"][:2] for row in rows])}


def logits(trainer, data):
    return trainer.predict(data).predictions


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"processing_class": tokenizer()},
        lambda: {"processing_class": tokenizer(padding_side="left")},
        lambda: {"data_collator": transformers.DataCollatorWithPadding(tokenizer(), pad_to_multiple_of=16)},
        lambda: {"data_collator": prefixed},
    ],
    ids=["tokenizer", "left", "with padding", "function"],
)
def test_the_logits_are_the_originals(args, given):
    model, data = classifier(), stoker.from_arrays([row | {"unused": "text"} for row in ROWS])
    theirs = transformers.Trainer(model, args, **given()).predict(ROWS)
    ours = our_trainer(model, args, **given()).predict(stoker.Loader(data, 4))
    np.testing.assert_allclose(ours.predictions, theirs.predictions, atol=1e-6)
    np.testing.assert_array_equal(ours.label_ids, theirs.label_ids)


@pytest.mark.parametrize("pad", [None, stoker.Pad(multiple_of=4), stoker.Pad(mask=True), stoker.Pad(fill_batch=True)])
@pytest.mark.parametrize("mapped", [False, True])
def test_without_a_collator_padding_changes_no_logit(args, pad, mapped):
    data = stoker.from_arrays(ROWS).map_rows(dict) if mapped else stoker.from_arrays(ROWS)
    trainer = our_trainer(classifier(), args)
    alone = logits(trainer, stoker.Loader(data, 1))
    np.testing.assert_allclose(logits(trainer, stoker.Loader(data, 5, collate_fn=pad)), alone, atol=1e-5)


def test_a_flows_predictions_are_those_of_its_rows(args):
    flow = stoker.from_arrays(ROWS).map_rows(dict).filter(lambda batch: batch["label"] == 1)
    trainer = our_trainer(classifier(), args)
    expected = logits(trainer, stoker.Loader(stoker.from_arrays(ROWS[1::2]), 1))
    np.testing.assert_allclose(logits(trainer, stoker.Loader(flow, 4)), expected, atol=1e-5)


def other_language_models():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    yield transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    yield transformers.BloomForCausalLM(transformers.BloomConfig(**sizes))


@pytest.mark.parametrize("name", ["labels", "label_ids"])
def test_the_loss_is_the_same_at_any_batch_size(args, name):
    data = stoker.from_arrays([{"input_ids": row["input_ids"], name: row["input_ids"]} for row in ROWS])
    cases = [(model, {}) for model in (language_model(), *other_language_models())]
    if name == "labels":
        cases += [(language_model(), {"processing_class": tokenizer(padding_side=side)}) for side in ("left", "right")]
        cases += [(language_model(), {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())})]
    for model, given in cases:
        trainer = our_trainer(model, args, **given)
        losses = [trainer.evaluate(stoker.Loader(data, size))["eval_loss"] for size in (1, 5, BY_LENGTH)]
        assert losses == pytest.approx([losses[0]] * 3, rel=1e-5), (type(model).__name__, given)


@pytest.mark.parametrize("shuffle", [False, True, stoker.Shuffle(memory=1)], ids=str)
@pytest.mark.parametrize("size", [4, BY_LENGTH], ids=["rows", "by length"])
def test_predictions_and_metrics_are_in_the_datasets_order(args, size, shuffle):
    def metrics(result):
        seen.append(result.predictions)
        return {}

    data, seen = stoker.from_arrays(ROWS), []
    trainer = our_trainer(classifier(), args, compute_metrics=metrics)
    expected = logits(trainer, stoker.Loader(data, 1))
    result = trainer.predict(stoker.Loader(data, size, shuffle=shuffle))
    np.testing.assert_allclose([result.predictions, seen[-1]], [expected] * 2, atol=1e-5)
    assert result.label_ids.tolist() == [row["label"] for row in ROWS]


@pytest.mark.parametrize(
    ("size", "options", "fix"),
    [
        (stoker.Packed("input_ids", 16, 1), {}, "Packed joins rows"),
        (4, {"skip_errors": 1}, "skip_errors=0"),
        (4, {"shuffle": True, "drop_last": True}, "drop_last=False"),
    ],
)
def test_predict_refuses_a_loader_whose_rows_cannot_be_matched(args, size, options, fix):
    with pytest.raises(ValueError, match=fix):
        our_trainer(classifier(), args).predict(stoker.Loader(documents(9), size, **options))


def test_two_ways_to_collate_are_refused(args):
    data, packed = documents(9), stoker.Packed("input_ids", 16, 1, hugging_face=True)
    with pytest.raises(ValueError, match="leave out one of the two"):
        our_trainer(language_model(), args, transformers.DataCollatorForSeq2Seq(tokenizer())).evaluate(
            stoker.Loader(data, packed)
        )
    trainer = our_trainer(language_model(), args, processing_class=tokenizer())
    assert trainer.evaluate(stoker.Loader(data, packed))["eval_loss"] > 0
    with pytest.raises(ValueError, match="pads input_ids with 7 on the right, and the Trainer's tokenizer with 19"):
        trainer.evaluate(stoker.Loader(data, 4, collate_fn=stoker.Pad(7)))
