"""From a workload's keys to its settings. What cannot be honoured is refused, and what is not known is reported."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import chain
from typing import Any

from stoker.messages import listing
from stoker.storage.remote.urls import is_url
from stoker.tools.bench import stores
from stoker.tools.bench.settings import FORMATS, Settings
from stoker.tools.bench.workload import Path, Workload

_FIELDS = {key: one for one in fields(Settings) for key in one.metadata.get("keys", ())}
_OLD = {key for one in fields(Settings) for key in one.metadata.get("keys", ())[1:]}

# Keys of DLIO's for what Stoker does not do, with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "workflow.profiling": (False,),
    "dataset.parquet.partition_by": (),
    "dataset.parquet.use_s3dlio_gen": (False,),
}
# The same, if checkpoints are on.
_REFUSED_IN_CHECKPOINTS: dict[str, tuple[Any, ...]] = {
    "checkpoint.checkpoint_mechanism_classname": (),
    "checkpoint.ksm": ({},),
}
# These matter only together with one that is refused.
_DORMANT = ("profiling.profiler", "profiling.iostat_devices")
_NO_EFFECT = {
    "dataset.record_element_bytes": "the size follows from record_element_type",
    "dataset.parquet.generation_batch_size": "a row group is written at a time",
    "reader.computation_threads": "records are parsed by the read_threads",
    "reader.pin_memory": "no batch goes to a device",
    "reader.file_access": "it has none in DLIO either",
}
_KNOWN = (*_FIELDS, *_REFUSED, *_REFUSED_IN_CHECKPOINTS, *_DORMANT, *_NO_EFFECT)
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
    settings = Settings(stated=frozenset(given), **{name: value for name, value in given.items() if "." not in name})
    if settings.generate_data and "do_train" not in given and _OLD & set(spelt.values()):
        warnings.append("workflow.train is not set, so as in DLIO 2.0.0 the data is only generated")
        settings = replace(settings, do_train=False)
    _refuse(settings, given)
    if settings.storage_options and not (is_url(settings.root) or is_url(settings.checkpoint_root)):
        raise ValueError(
            "storage.storage_options is for an object store, and the folders are local; set storage.storage_root to "
            "an address such as s3://bucket, or leave the options out"
        )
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
    for key, harmless in (_REFUSED | (_REFUSED_IN_CHECKPOINTS if settings.do_checkpoint else {})).items():
        if key in given and given[key] not in harmless:
            raise ValueError(f"Stoker cannot honour {key}: leave the key out")
    for broken, message in chain(_rules(settings), _checkpoint_rules(settings) if settings.do_checkpoint else ()):
        if broken:
            raise ValueError(message)
    for root in filter(is_url, (settings.root, settings.checkpoint_root)):
        stores.check_address("storage.storage_root", root)


def _checkpoint_rules(s: Settings) -> Iterator[tuple[object, str]]:
    yield (
        s.steps_between_checkpoints == 0,
        "checkpoint.steps_between_checkpoints must be above 0, or -1 to go by epochs",
    )
    count = max(s.num_checkpoints_write, s.num_checkpoints_read)
    yield (
        not (s.do_train or s.generate_data) and count < 1,
        "checkpoints without training need checkpoint.num_checkpoints_write or num_checkpoints_read; set one, or set "
        "workflow.train=True",
    )
    yield (
        s.do_train and count > 0,
        "checkpoint.num_checkpoints_write and num_checkpoints_read are for a run without training; leave them out, or "
        "set workflow.train=False",
    )
    yield (
        s.num_checkpoints_read > s.num_checkpoints_write > 0,
        "checkpoint.num_checkpoints_read is above num_checkpoints_write; read no more than are written, or write 0 to "
        "read those of an earlier run",
    )
    yield (
        s.is_transformer and ("num_layers" not in s.stated or s.num_layers < 1),
        "a transformer's checkpoint needs model.num_layers; set it",
    )
    yield (
        s.zero_stage == 3 and s.pipeline_parallelism > 1,
        "model.parallelism.zero_stage=3 cannot go with a pipeline; set zero_stage to 1, or pipeline to 1",
    )
    yield (
        s.checkpoint_mode == "subset" and s.data_parallelism < 1,
        "checkpoint.mode=subset needs model.parallelism.data, the number of replicas in the whole job; set it",
    )


def _rules(s: Settings) -> Iterator[tuple[object, str]]:
    cannot, reads = "Stoker cannot honour", s.do_train or s.do_eval
    yield (
        not (s.generate_data or reads or s.do_checkpoint),
        "the workload does nothing; set workflow.train or workflow.generate_data to True",
    )
    yield (
        s.storage_type == "aistore",
        f"{cannot} storage.storage_type=aistore; set it to s3, with the store's S3 address in "
        "storage.storage_options.endpoint_url",
    )
    yield (
        s.storage_type == "s3" and "storage_root" not in s.stated and "://" not in s.data_folder,
        "storage.storage_type=s3 needs a bucket; name it in storage.storage_root",
    )
    yield (
        (is_url(s.root) or (s.do_checkpoint and is_url(s.checkpoint_root) and not reads))
        and (s.odirect or (s.transfer_size and not s.has_plugin)),
        f"{cannot} reader.odirect or reader.transfer_size on an object store; leave them out",
    )
    yield (
        s.format not in FORMATS and not s.has_plugin,
        f"dataset.format is {s.format!r:.80}; choose from {listing(FORMATS, 20)}, or name a reader for a format of "
        "your own in reader.reader_classname",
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
        s.record_dims and s.record_length_stdev,
        "dataset.record_dims gives every sample one shape, so record_length_bytes_stdev must be 0",
    )
    if not s.generate_data:
        return
    yield (
        s.format not in FORMATS,
        f"Stoker cannot generate {s.format} files; put your own in {s.root}/train, and leave out generate_data",
    )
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
