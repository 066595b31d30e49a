"""Every key of a workload. The attributes have the names that DLIO's plugins find in `self._args`."""

import math
import os
import posixpath
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.support.lazy import cached_property
from stoker.tools.bench import stores, values
from stoker.tools.bench.values import (
    Check,
    Seconds,
    choice,
    file_name,
    flag,
    folder,
    folder_or_url,
    number,
    text,
    whole,
    wholes,
)

FORMATS = (
    *("tfrecord", "npz", "npy", "hdf5", "csv", "jpeg", "png"),
    *("indexed_binary", "mmap_indexed_binary", "parquet", "synthetic"),
)
VALUE_BYTES = {"int8": 1, "uint8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
_TRANSFORMER = {"vocab_size", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_kv_heads"}
_shuffle = choice("off", "seed", "random")
_loader = choice("tensorflow", "pytorch", "synthetic", "custom", "dali", "native_dali")


def _key(keys: str, default: Any, check: Check, secret: bool = False) -> Any:
    """`keys` are today's spelling, and then that of DLIO 2.0.0."""
    return field(default=default, repr=not secret, metadata={"keys": keys.split(), "check": check})


class Split(NamedTuple):
    name: str  # of its folder
    files: int
    subfolders: int
    batch_size: int
    step_time: Seconds
    samples: int


@dataclass(frozen=True)
class Settings:
    model: str = _key("model.name model", "default", text)
    framework: str = _key("framework", "tensorflow", choice("tensorflow", "pytorch"))
    generate_data: bool = _key("workflow.generate_data", False, flag)
    do_train: bool = _key("workflow.train", True, flag)
    do_eval: bool = _key("workflow.evaluation", False, flag)
    do_checkpoint: bool = _key("workflow.checkpoint", False, flag)
    debug: bool = _key("workflow.debug", False, flag)
    au: float = _key("metric.au", 0.9, number(0, 1))
    output_folder: str | None = _key("output.folder", None, folder)
    log_file: str = _key("output.log_file", "dlio.log", file_name)
    exclude_start_steps: int | None = _key("output.metric.exclude_start_steps", None, whole(0))
    exclude_end_steps: int | None = _key("output.metric.exclude_end_steps", None, whole(0))
    storage_type: str = _key("storage.storage_type", "local_fs", choice("local_fs", "parallel_fs", "s3", "aistore"))
    storage_root: str = _key("storage.storage_root", "./", folder_or_url)
    storage_options: dict[str, Any] | None = _key("storage.storage_options", None, stores.options, secret=True)  # noqa: RUF009

    format: str = _key("dataset.format", "tfrecord", file_name)
    data_folder: str = _key("dataset.data_folder", "./data/", folder_or_url)
    num_files_train: int = _key("dataset.num_files_train", 8, whole(0, 1 << 31))
    num_files_eval: int = _key("dataset.num_files_eval", 0, whole(0, 1 << 31))
    num_samples_per_file: int = _key("dataset.num_samples_per_file", 1, whole(1, 1 << 40))
    record_length: float = _key("dataset.record_length_bytes dataset.record_length", 65536, number(1))
    record_length_stdev: float = _key("dataset.record_length_bytes_stdev dataset.record_length_stdev", 0, number(0))
    record_length_resize: float = _key("dataset.record_length_bytes_resize dataset.record_length_resize", 0, number(0))
    num_subfolders_train: int = _key("dataset.num_subfolders_train", 0, whole(0, 1 << 20))
    num_subfolders_eval: int = _key("dataset.num_subfolders_eval", 0, whole(0, 1 << 20))
    file_prefix: str = _key("dataset.file_prefix", "img", file_name)
    compression: str = _key("dataset.compression", "none", choice("none", "gzip", "lzf", "bz2", "zip", "xz"))
    compression_level: int = _key("dataset.compression_level", 4, whole(0, 9))
    keep_files: bool = _key("dataset.keep_files", True, flag)
    generation_buffer_size: int = _key("dataset.generation_buffer_size", 2 << 30, whole(1))
    record_dims: tuple[int, ...] = _key("dataset.record_dims", (), wholes(1))
    record_element_type: str = _key("dataset.record_element_type", "uint8", values.numeric_type)
    enable_chunking: bool = _key("dataset.enable_chunking", False, flag)
    chunk_size: int = _key("dataset.chunk_size", 0, whole(0))
    chunk_dims: tuple[int, ...] = _key("dataset.hdf5.chunk_dims", (), wholes(1))
    max_shape: tuple[int, ...] = _key("dataset.hdf5.max_shape", (), wholes(1))
    num_dset_per_record: int = _key("dataset.hdf5.num_dset_per_record", 1, whole(1))
    parquet_columns: tuple[values.ParquetColumn, ...] = _key("dataset.parquet.columns", (), values.parquet_columns)
    row_group_size: int = _key("dataset.parquet.row_group_size", 1024, whole(1))

    data_loader: str = _key("reader.data_loader", "tensorflow", _loader)
    batch_size: int = _key("reader.batch_size", 1, whole(1))
    batch_size_eval: int = _key("reader.batch_size_eval", 1, whole(1))
    read_threads: int = _key("reader.read_threads", 1, whole(0, 1024))
    computation_threads: int = _key("reader.computation_threads", 1, whole(0))
    prefetch_size: int = _key("reader.prefetch_size", 2, whole(0, 1 << 16))
    file_shuffle: str = _key("reader.file_shuffle", "off", _shuffle)
    sample_shuffle: str = _key("reader.sample_shuffle", "off", _shuffle)
    shuffle_size: int = _key("reader.shuffle_size", 1024, whole(1))
    transfer_size: int | None = _key("reader.transfer_size", None, whole(0))
    read_type: str = _key("reader.read_type", "on_demand", choice("on_demand", "memory"))
    preprocess_time: Seconds = _key("reader.preprocess_time", Seconds(), values.seconds)  # noqa: RUF009
    preprocess_time_stdev: float = _key("reader.preprocess_time_stdev", 0, number(0))
    multiprocessing_context: str = _key("reader.multiprocessing_context", "fork", choice("fork", "spawn", "forkserver"))
    odirect: bool = _key("reader.odirect", False, flag)
    dont_use_mmap: bool = _key("reader.dont_use_mmap", False, flag)
    pin_memory: bool = _key("reader.pin_memory", True, flag)
    file_access: str = _key("reader.file_access", "multi", choice("multi", "shared", "collective", "mpio", "posix"))
    transformed_record_dims: tuple[int, ...] = _key("reader.transformed_record_dims", (), wholes(1))
    transformed_record_element_type: str = _key("reader.transformed_record_element_type", "uint8", values.numeric_type)
    reader_classname: str | None = _key("reader.reader_classname", None, text)
    data_loader_classname: str | None = _key("reader.data_loader_classname", None, text)
    data_loader_sampler: str | None = _key("reader.data_loader_sampler", None, choice("iterative", "index"))

    epochs: int = _key("train.epochs", 1, whole(1, 1 << 30))
    computation_time: Seconds = _key("train.computation_time", Seconds(), values.seconds)  # noqa: RUF009
    computation_time_stdev: float = _key("train.computation_time_stdev", 0, number(0))
    total_training_steps: int = _key("train.total_training_steps", -1, whole(-1))
    seed: int = _key("train.seed", 123, whole(0))
    seed_change_epoch: bool = _key("train.seed_change_epoch", True, flag)
    eval_time: Seconds = _key("evaluation.eval_time", Seconds(), values.seconds)  # noqa: RUF009
    eval_time_stdev: float = _key("evaluation.eval_time_stdev", 0, number(0))
    eval_after_epoch: int = _key("evaluation.eval_after_epoch", 1, whole(1))
    epochs_between_evals: int = _key("evaluation.epochs_between_evals", 1, whole(1))

    checkpoint_folder: str = _key("checkpoint.checkpoint_folder", "./checkpoints/", folder_or_url)
    checkpoint_after_epoch: int = _key("checkpoint.checkpoint_after_epoch", 1, whole(1))
    epochs_between_checkpoints: int = _key("checkpoint.epochs_between_checkpoints", 1, whole(1))
    steps_between_checkpoints: int = _key("checkpoint.steps_between_checkpoints", -1, whole(-1))
    checkpoint_type: str = _key("checkpoint.type", "rank_zero", choice("rank_zero", "all_ranks"))
    num_checkpoints_write: int = _key("checkpoint.num_checkpoints_write", -1, whole(-1, 1 << 20))
    num_checkpoints_read: int = _key("checkpoint.num_checkpoints_read", -1, whole(-1, 1 << 20))
    checkpoint_recovery_rank_shift: bool = _key("checkpoint.recovery_rank_shift", False, flag)
    checkpoint_mode: str = _key("checkpoint.mode", "default", choice("default", "subset"))
    time_between_checkpoints: float = _key("checkpoint.time_between_checkpoints", -1, number(-1))
    checkpoint_fsync: bool = _key("checkpoint.fsync", False, flag)
    checkpoint_rank_sync: bool = _key("checkpoint.rank_sync", False, flag)
    randomize_tensor: bool = _key("checkpoint.randomize_tensor", True, flag)
    model_size: int = _key("model.model_size_bytes checkpoint.model_size", 10240, whole(0))
    num_layers: int = _key("model.num_layers checkpoint.num_layers", 1, whole(-1, 1 << 20))
    layer_parameters: tuple[int, ...] = _key("model.layer_parameters checkpoint.layer_parameters", (), wholes(0))
    optimization_groups: tuple[int, ...] = _key(
        "model.optimization_groups checkpoint.optimization_groups", (), wholes(0)
    )
    model_type: str | None = _key("model.type", None, text)
    model_datatype: str = _key("model.model_datatype", "fp16", choice(*VALUE_BYTES))
    optimizer_datatype: str = _key("model.optimizer_datatype", "fp32", choice(*VALUE_BYTES))
    tensor_parallelism: int = _key("model.parallelism.tensor checkpoint.tensor_parallelism", 1, whole(1))
    pipeline_parallelism: int = _key("model.parallelism.pipeline checkpoint.pipeline_parallelism", 1, whole(1))
    data_parallelism: int = _key("model.parallelism.data", -1, whole(-1))
    zero_stage: int = _key("model.parallelism.zero_stage", 0, lambda key, value: max(whole(-1, 3)(key, value), 0))
    vocab_size: int = _key("model.transformer.vocab_size", 32000, whole(1))
    hidden_size: int = _key("model.transformer.hidden_size", 2048, whole(1))
    ffn_hidden_size: int = _key("model.transformer.ffn_hidden_size", 8192, whole(1))
    num_attention_heads: int = _key("model.transformer.num_attention_heads", 32, whole(1))
    num_kv_heads: int = _key("model.transformer.num_kv_heads", 8, whole(1))

    # These are no keys. They hold the names of the settings that the workload gives, the share of a transformer that
    # --scale leaves, and the numbers of samples if a plugin has counted them.
    stated: frozenset[str] = frozenset()
    transformer_scale: float = 1.0
    counted_train: int | None = None
    counted_eval: int | None = None

    @property
    def root(self) -> str:
        return self._located(self.data_folder)

    @property
    def checkpoint_root(self) -> str:
        return self._located(self.checkpoint_folder)

    def _located(self, folder: str) -> str:
        """Return a folder's absolute path or its address. As in DLIO, the root of the type s3 is a bucket."""
        root = self.storage_root
        root = (
            f"s3://{root}"
            if self.storage_type == "s3" and "storage_root" in self.stated and "://" not in root
            else root
        )
        if "://" not in (path := folder if "://" in folder else f"{root}/{folder}"):
            return os.path.abspath(os.path.expanduser(os.path.join(root, folder)))
        scheme, _, rest = path.partition("://")
        bucket, _, key = rest.partition("/")
        return f"{scheme}://{bucket}/{posixpath.normpath(f'/{key}').lstrip('/')}".rstrip("/")

    @property
    def train(self) -> Split:
        samples = self.num_files_train * self.num_samples_per_file if self.counted_train is None else self.counted_train
        return Split(
            "train", self.num_files_train, self.num_subfolders_train, self.batch_size, self.computation_time, samples
        )

    @property
    def valid(self) -> Split:
        samples = self.num_files_eval * self.num_samples_per_file if self.counted_eval is None else self.counted_eval
        return Split(
            "valid", self.num_files_eval, self.num_subfolders_eval, self.batch_size_eval, self.eval_time, samples
        )

    @property
    def is_transformer(self) -> bool:
        return self.model_type == "transformer" or bool(_TRANSFORMER & self.stated)

    @property
    def is_sharded(self) -> bool:
        """Return whether checkpoints are laid out as those of a parallel job."""
        parts = self.tensor_parallelism * self.pipeline_parallelism
        return self.is_transformer or parts > 1 or self.data_parallelism > 0 or self.zero_stage > 0

    @property
    def has_plugin(self) -> bool:
        return bool(self.reader_classname or self.data_loader_classname)

    @property
    def is_synthetic(self) -> bool:
        """Return whether nothing is read."""
        return "synthetic" in (self.format, self.data_loader) and not self.has_plugin

    @property
    def sampler(self) -> str:
        return self.data_loader_sampler or ("iterative" if self.data_loader == "tensorflow" else "index")

    @property
    def prefetch(self) -> int:
        """Return the batches in flight. As in PyTorch, each worker has the same number."""
        workers = max(self.read_threads, 1)
        return (-(-self.prefetch_size // workers) or 2) * workers

    @property
    def ahead(self) -> int:
        """Return the batches that an epoch asks for at its start."""
        return self.prefetch if self.read_threads else 1

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("uint8" if self.format in ("jpeg", "png") else self.record_element_type)

    @property
    def sample_bytes(self) -> int:
        """Return the size of a generated sample of the mean shape."""
        if self.format == "parquet" and self.parquet_columns:
            return sum(column.row_bytes for column in self.parquet_columns)
        return math.prod(self.record_dims or (int(math.sqrt(self.record_length)),) * 2) * self.dtype.itemsize

    @property
    def share_of_columns_read(self) -> float:
        columns = self.parquet_columns if self.format == "parquet" else ()
        return sum(one.row_bytes for one in columns if one.read) / self.sample_bytes if columns else 1.0

    @property
    def resized(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and the type of a sample in a batch."""
        if self.transformed_record_dims or self.record_length_resize or not self.record_dims:
            side = max(int(math.sqrt(self.record_length_resize or self.record_length)), 1)
            return self.transformed_record_dims or (side, side), np.dtype(self.transformed_record_element_type)
        return self.record_dims, self.dtype

    def steps(self, split: Split, ranks: int) -> int:
        """Return the number of steps in each epoch."""
        most = split.samples // ranks // split.batch_size
        capped = split.name == "train" and self.total_training_steps > 0
        return min(most, self.total_training_steps) if capped else most

    def evaluates_after(self, epoch: int) -> bool:
        since = epoch - self.eval_after_epoch
        return self.do_eval and since >= 0 and not since % self.epochs_between_evals
