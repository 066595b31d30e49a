"""Hugging Face's `Trainer`, for loaders."""

from typing import Any
from weakref import WeakKeyDictionary

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stoker.columns.arrays import Indices
from stoker.errors import StateError
from stoker.loader.loader import Loader
from stoker.support.lazy import cached_property
from stoker.trainers._flows import run_of
from stoker.trainers._order import check_predictable, in_order
from stoker.trainers._transformers_collate import Collation, TrainerNeeds, collation_for
from stoker.trainers._transformers_data import UNNAMED, Evaluation, Inputs, Scores, StandIn, Training
from stoker.trainers.accelerate import _check, _tensor_parallel_size

__all__ = ["Trainer"]

_KEY = "stoker"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes a `Loader` wherever the original takes a dataset. To extend a subclass, list this one first as a base."""

    _training: "Training | None" = None
    _scores: "Scores | None" = None
    compute_metrics: Any

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._training = None
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError("auto_find_batch_size cannot change a loader's batch_size; turn it off")
        if self._training is None:
            inputs = self._inputs_of(loader)
            self._training = Training(run_of(inputs.loader), inputs)
            self._training.run.start(0)
            if isinstance(loader.batch_size, int):
                self._train_batch_size = loader.batch_size
        return self._training

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return self._evaluation(given) if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        check_predictable(test_dataset)
        evaluation = self._evaluation(test_dataset)
        evaluation.predicts = True
        return evaluation

    def _evaluation(self, loader: Loader) -> "Evaluation":
        return Evaluation(self.accelerator, self._inputs_of(loader), self._tensor_parallel_size())

    def _tensor_parallel_size(self) -> int:
        return int(max(self.get_tp_size(), _tensor_parallel_size(self.accelerator)))

    # Collating

    @cached_property
    def _collations(self) -> "WeakKeyDictionary[Loader, tuple[TrainerNeeds, Collation]]":
        """Return how a loader's batches are made. A copy is kept, as it has workers and has measured its rows."""
        return WeakKeyDictionary()

    def _inputs_of(self, loader: Loader) -> "Inputs":
        _check(self.accelerator, loader, self._tensor_parallel_size())
        self._set_signature_columns_if_needed()
        config = getattr(self.model, "config", None)
        token = getattr(getattr(config, "text_config", config), "pad_token_id", None)
        names, removes = frozenset(self._signature_columns), self.args.remove_unused_columns
        needs = TrainerNeeds(self.data_collator, names, removes, token, self._is_causal())
        known, collation = self._collations.get(loader, (None, None))
        if collation is None or known != needs:
            collation = collation_for(loader, needs)
            if collation.loader is not loader:
                self._collations[loader] = needs, collation
        return Inputs(collation, UNNAMED | names if removes else None)

    def _is_causal(self) -> bool:
        """Return whether the model predicts each label from the token before it."""
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        named = any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(model).__mro__)
        return getattr(self, "_loss_shifts_labels", False) or named

    def _counts_shifted_labels(self) -> bool:
        """Return whether the loss is divided by the number of labels after the first."""
        told_the_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        return getattr(self, "_loss_shifts_labels", False) if told_the_count else self._is_causal()

    # Resuming

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            self._training.before = self.state.global_step, self._training.run.state()
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if dataloader is self._training else super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            # A checkpoint on SIGTERM may come between fetching a step's batches and taking the step.
            step, before = self._training.before
            self.state.stateful_callbacks[_KEY] = (
                before if step == self.state.global_step else self._training.run.state()
            )
        super()._save_checkpoint(*args, **kwargs)

    def _load_callback_state(self) -> None:
        state = self.state.stateful_callbacks.pop(_KEY, None)
        super()._load_callback_state()
        if self._training is None:
            return
        if self.args.ignore_data_skip:
            self._training.run.start(int(self.state.epoch or 0))
        elif state is None:
            raise StateError(
                "the checkpoint has no state of a loader; pass ignore_data_skip=True to go on from its epoch's start"
            )
        elif not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise RuntimeError(f"transformers {transformers.__version__} cannot resume a loader; upgrade it")
        else:
            self._training.run.load(state)

    # A rank with no rows

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._scores is None:
            batch_samples = [batch.unlabelled() if isinstance(batch, StandIn) else batch for batch in batch_samples]
        return super()._get_num_items_in_batch(batch_samples, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, StandIn):
            return super().training_step(model, inputs, *args, **kwargs)
        # On the instance, so that it covers a subclass's compute_loss too.
        compute_loss = self.compute_loss
        self.__dict__["compute_loss"] = lambda *args, **kwargs: compute_loss(*args, **kwargs) * 0
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        finally:
            del self.__dict__["compute_loss"]

    # Evaluating

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._scores = scores = Scores(self._counts_shifted_labels(), dataloader.repeats)
        rows, compute_metrics = dataloader.shuffled_rows(), self.compute_metrics
        if rows is not None and not self.args.eval_do_concat_batches and dataloader.predicts:
            raise ValueError("the loader's batches are not in the dataset's order; pass eval_do_concat_batches=True")
        if rows is not None and compute_metrics is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = lambda result: compute_metrics(self._sorted(result, rows))
        # Each rank's loss is then the mean over its own labels, whether or not the model takes their number.
        averaging, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        self.gather_function = scores.gather
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._scores, self.args.average_tokens_across_devices = None, averaging
            self.gather_function, self.compute_metrics = self.accelerator.gather_for_metrics, compute_metrics
        name = f"{kwargs.get('metric_key_prefix', args[3] if len(args) > 3 else 'eval')}_loss"
        if name in output.metrics:
            output.metrics[name] = scores.mean_loss(self.args.device)
        if rows is None or not self.args.eval_do_concat_batches:
            return output
        if dataloader.predicts and (count := scores.rows()) != len(rows):
            raise ValueError(
                f"the collator made {count} rows of {len(rows)}, so they cannot be put back in the dataset's order; "
                "give the loader a number as batch_size, and shuffle=False"
            )
        predictions, labels = in_order((output.predictions, output.label_ids), rows)
        return output._replace(predictions=predictions, label_ids=labels)

    def _sorted(self, result: Any, rows: Indices) -> Any:
        if not self.args.eval_do_concat_batches:
            return result
        names = "predictions", "label_ids", "inputs", "losses"
        return transformers.EvalPrediction(**in_order({name: getattr(result, name) for name in names}, rows))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (scores := self._scores) is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        scores.begin(inputs)
        result = super().prediction_step(model, inputs, *args, **kwargs)
        scores.add(result[0])
        return result
