"""From a workload's keys to its settings. What cannot be honoured is refused, and what is not known is reported."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from stoker.messages import listing
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.workload import Path, Workload

_FIELDS = {key: one for one in fields(Settings) for key in one.metadata["keys"]}
_OLD = {key for one in fields(Settings) for key in one.metadata["keys"][1:]}

# Keys of DLIO's for what Stoker does not do, with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "workflow.profiling": (False,),
    "storage.storage_options": ({},),
    "dataset.parquet.partition_by": (),
    "dataset.parquet.use_s3dlio_gen": (False,),
}
# The same, if checkpoints are on.
_NOT_PLAIN: dict[str, tuple[Any, ...]] = {
    "checkpoint.checkpoint_mechanism_classname": (),
    "checkpoint.num_checkpoints_read": (-1, 0),
    "checkpoint.recovery_rank_shift": (False,),
    "checkpoint.mode": ("default",),
    "checkpoint.ksm": ({},),
    "checkpoint.tensor_parallelism": (1,),
    "checkpoint.pipeline_parallelism": (1,),
    "model.parallelism.tensor": (1,),
    "model.parallelism.pipeline": (1,),
    "model.parallelism.data": (-1,),
    "model.parallelism.zero_stage": (0,),
    "model.transformer": ({},),
    "model.model_datatype": ("uint8", "int8"),
    "model.optimizer_datatype": ("uint8", "int8"),
}
# These matter only together with one that is refused.
_DORMANT = ("profiling.profiler", "profiling.iostat_devices", "model.type")
_NO_EFFECT = {
    "dataset.record_element_bytes": "the size follows from record_element_type",
    "dataset.parquet.generation_batch_size": "a row group is written at a time",
    "reader.computation_threads": "records are parsed by the read_threads",
    "reader.pin_memory": "no batch goes to a device",
    "reader.file_access": "it has none in DLIO either",
}
_KNOWN = (*_FIELDS, *_REFUSED, *_NOT_PLAIN, *_DORMANT, *_NO_EFFECT)
_SECTIONS = {key[:at] for key in _KNOWN for at, letter in enumerate(key) if letter == "."}
_COMPRESSIONS = {
    "npz": ("zip",),
    "hdf5": ("gzip", "lzf"),
    "csv": ("gzip", "bz2", "zip", "xz"),
    "parquet": ("gzip",),
}


def settings_of(workload: Workload) -> tuple[Settings, list[str]]:
    """Return the settings, and the warnings about them."""
    warnings, given, spelt = list[str](), dict[str, Any](), dict[str, str]()

    def precedence(entry: tuple[Path, Any]) -> tuple[int, bool, bool]:
        return workload.overridden(entry[0]), _spelling(entry[0]) not in _OLD, entry[0][0] == "data_reader"

    for path, value in sorted(_leaves(workload.tree, ()), key=precedence):
        key, written = _spelling(path), ".".join(path)
        if key not in _KNOWN:
            if key in _SECTIONS:
                raise TypeError(f"{written} must be a section of keys, not {value!r:.80}")
            warnings.append(f"the key {written} is not known, and has no effect; the nearest is {_nearest(key)}")
            continue
        name = _FIELDS[key].name if key in _FIELDS else key
        value = _FIELDS[key].metadata["check"](written, value) if key in _FIELDS else value
        if given.get(name, value) != value and not workload.overridden(path):
            warnings.append(f"{spelt[name]} and {written} are one setting, and differ; {written} is used")
        given[name], spelt[name] = value, written
        if key in _NO_EFFECT:
            warnings.append(f"{written} has no effect here, as {_NO_EFFECT[key]}")
    settings = Settings(**{name: value for name, value in given.items() if "." not in name})
    if settings.generate_data and "do_train" not in given and _OLD & set(spelt.values()):
        warnings.append("workflow.train is not set, so as in DLIO 2.0.0 the data is only generated")
        settings = replace(settings, do_train=False)
    _refuse(settings, given)
    if settings.transfer_size and settings.has_plugin:
        warnings.append("reader.transfer_size is left to the plugin, which has it as _args.transfer_size")
    return replace(
        settings,
        data_loader=given.get("data_loader", settings.framework),
        preprocess_time=settings.preprocess_time.spread("reader.preprocess_time_stdev", settings.preprocess_time_stdev),
        computation_time=settings.computation_time.spread(
            "train.computation_time_stdev", settings.computation_time_stdev
        ),
        eval_time=settings.eval_time.spread("evaluation.eval_time_stdev", settings.eval_time_stdev),
    ), warnings


def _spelling(path: Path) -> str:
    return ".".join(("reader", *path[1:]) if path[0] == "data_reader" else path)


def _leaves(tree: Mapping[Any, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in tree.items():
        path = (*above, str(name))
        if isinstance(value, Mapping) and (_spelling(path) in _SECTIONS or (value and _spelling(path) not in _KNOWN)):
            yield from _leaves(value, path)
        elif value is not None:
            yield path, value


def _nearest(key: str) -> str:
    """A key in the wrong section is as likely as a slip of the hand."""
    section, _, last = key.rpartition(".")
    same = [known for known in _KNOWN if known.rpartition(".")[2] == last]
    longer = [known for known in _KNOWN if known.startswith(f"{key}_") and section]
    return str(difflib.get_close_matches(key[:200], longer or same or _KNOWN, 1, 0)[0])


def _refuse(settings: Settings, given: Mapping[str, Any]) -> None:
    plain = "it writes plain checkpoints, of sizes in bytes; leave the key out, or set workflow.checkpoint=False"
    for key, harmless in (_REFUSED | (_NOT_PLAIN if settings.do_checkpoint else {})).items():
        if key in given and given[key] not in harmless:
            raise ValueError(f"Stoker cannot honour {key}: {plain if key in _NOT_PLAIN else 'leave the key out'}")
    if settings.do_checkpoint and given.get("model.type") == "transformer":
        raise ValueError(f"Stoker cannot honour model.type=transformer: {plain}")
    for broken, message in _rules(settings):
        if broken:
            raise ValueError(message)


def _rules(s: Settings) -> Iterator[tuple[object, str]]:
    cannot, reads = "Stoker cannot honour", s.do_train or s.do_eval
    yield (
        not (s.generate_data or reads or s.do_checkpoint),
        "the workload does nothing; set workflow.train or workflow.generate_data to True",
    )
    yield (
        s.storage_type in ("s3", "aistore"),
        f"{cannot} storage.storage_type={s.storage_type}: it measures file systems only; mount the store",
    )
    yield (
        s.data_loader in ("dali", "native_dali") and not s.data_loader_classname,
        f"{cannot} reader.data_loader={s.data_loader}: it reads with its own loader; set pytorch for reads by index, "
        "or tensorflow for reads in the order of the files",
    )
    yield (
        s.data_loader == "custom" and not s.data_loader_classname,
        "reader.data_loader=custom needs reader.data_loader_classname",
    )
    yield (
        s.data_loader_classname and not s.data_loader_sampler,
        "reader.data_loader_classname needs reader.data_loader_sampler; set it to index or iterative",
    )
    yield (
        s.data_loader_classname and s.multiprocessing_context != "fork",
        f"{cannot} reader.multiprocessing_context={s.multiprocessing_context} in a custom data loader, whose workers "
        "inherit DLIO's names; set it to fork",
    )
    yield (
        s.read_type == "memory" and not s.has_plugin,
        f"{cannot} reader.read_type=memory without a plugin: its own readers always go to the files; set on_demand",
    )
    yield s.odirect and s.has_plugin, f"{cannot} reader.odirect: a plugin opens its own files; use --cold"
    yield s.total_training_steps == 0, "train.total_training_steps must be above 0, or -1 for whole epochs"
    yield (
        s.do_checkpoint and s.steps_between_checkpoints == 0,
        "checkpoint.steps_between_checkpoints must be above 0, or -1 to go by epochs",
    )
    yield (
        s.do_checkpoint and not (s.do_train or s.generate_data) and s.num_checkpoints_write < 1,
        "checkpoints without training need checkpoint.num_checkpoints_write; set it, or set workflow.train=True",
    )
    yield (
        s.do_checkpoint and s.do_train and s.num_checkpoints_write > 0,
        "checkpoint.num_checkpoints_write is for a run without training; leave it out, or set workflow.train=False",
    )
    yield (
        s.record_dims and s.record_length_stdev,
        "dataset.record_dims gives every sample one shape, so record_length_bytes_stdev must be 0",
    )
    if not s.generate_data:
        return
    possible = ("none", *_COMPRESSIONS.get(s.format, ()))
    yield (
        s.compression not in possible,
        f"{cannot} dataset.compression={s.compression} for {s.format}; choose from {listing(possible)}",
    )
    yield (
        s.format in ("jpeg", "png") and (len(s.record_dims) > 2 or s.record_element_type != "uint8"),
        f"{s.format} files are 8-bit grey images; give at most two record_dims, and no record_element_type",
    )
    yield (
        s.format != "hdf5" and (s.enable_chunking or s.chunk_dims or s.max_shape or s.num_dset_per_record > 1),
        f"{cannot} dataset.hdf5 or dataset.enable_chunking for {s.format}; leave it out, or set the format hdf5",
    )
    yield s.enable_chunking and not (s.chunk_size or s.chunk_dims), "dataset.enable_chunking needs dataset.chunk_size"
    yield (
        s.num_dset_per_record > 1 and (not s.record_dims or s.record_dims[0] % s.num_dset_per_record),
        "dataset.hdf5.num_dset_per_record must divide the first of dataset.record_dims",
    )
