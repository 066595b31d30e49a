import resource
from pathlib import Path

import h5py
import numpy as np
import pandas
import pyarrow.parquet
import pytest
from PIL import Image

import stoker
from stoker.tools.bench import layout, workload
from stoker.tools.bench.checks import settings_of
from stoker.tools.bench.feeds import OwnFeed
from stoker.tools.bench.order import Share
from stoker.tools.bench.scale import scaled
from stoker.tools.bench.settings import FORMATS, Settings


def samples_in(path, format, count, compression):
    """By each format's own library."""
    if format in ("npy", "npz"):
        with open(path, "rb") as file:
            return np.moveaxis(np.load(file)["x"] if format == "npz" else np.load(file), -1, 0)
    if format == "hdf5":
        with h5py.File(path) as file:
            return file["records"][:]
    if format == "csv":
        return pandas.read_csv(path, index_col=0, compression=None if compression == "none" else compression).values
    if format == "tfrecord":
        return [np.frombuffer(image, np.uint8) for image in stoker.open(path)[:]["image"]]
    if format == "parquet":
        return pyarrow.parquet.read_table(path)["data"].to_pylist()
    if format in ("jpeg", "png"):
        return [np.asarray(Image.open(path))] * count
    offsets, sizes = (np.fromfile(f"{path}.{kind}.idx", np.int64) for kind in ("off", "sz"))
    return [np.fromfile(path, np.uint8, size, offset=offset) for offset, size in zip(offsets, sizes, strict=True)]


PACKED = [("npz", "zip"), ("hdf5", "gzip"), ("csv", "gzip"), ("csv", "zip")]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("format", "compression"), [(one, "none") for one in FORMATS[:-1]] + PACKED)
def test_batches_hold_each_generated_sample_once(run, words, format, compression, count):
    keys = {"dataset__format": format, "dataset__compression": compression, "dataset__num_samples_per_file": count}
    keys |= {"reader__sample_shuffle": "seed", "reader__file_shuffle": "seed", "reader__read_threads": 2}
    summary = run(**keys)
    settings, _ = settings_of(workload.load(words(**keys), None))
    paths, _ = layout.discover(settings, settings.train)
    assert paths[3].endswith(f"data/train/1/img_3_of_8.{format}")
    expected = [
        np.asarray(one, np.uint8).tobytes() for path in paths for one in samples_in(path, format, count, compression)
    ]
    delivered = []
    for rank in range(2):
        feed = OwnFeed(Share(settings, settings.train, paths, rank, 2), 60)
        delivered += [row.tobytes() for fetched in feed.batches(1) for row in fetched.batch]
        feed.close()
    assert sorted(delivered) == sorted(expected) and len(expected) == 8 * count
    if format not in ("jpeg", "png"):
        assert 0 < summary["bytes_read"] <= sum(Path(path).stat().st_size for path in paths)
    if compression == "none" and format not in ("csv", "jpeg", "png", "parquet"):
        assert summary["bytes_read"] == 8 * count * 1024


@pytest.mark.parametrize("sampler", ["index", "iterative"])
def test_ranks_keep_their_samples_and_shuffle_them_anew(sampler):
    settings = Settings(
        num_samples_per_file=7, file_shuffle="seed", sample_shuffle="seed", data_loader_sampler=sampler, shuffle_size=5
    )
    for rank in range(3):
        share = Share(settings, settings.train, [], rank, 3)
        first, second = (share.at(epoch, np.arange(18)).tolist() for epoch in (1, 2))
        assert first != second and sorted(first) == sorted(second) == list(share.samples)


@pytest.mark.parametrize("format", ["npz", "hdf5", "tfrecord", "csv", "indexed_binary", "parquet"])
def test_too_few_samples_and_cut_files_are_errors(run, format):
    run(dataset__format=format, dataset__num_samples_per_file=2)
    again = {"dataset__format": format, "workflow__generate_data": False}
    with pytest.raises(stoker.DataError, match="img_0_of_8.* has 2 samples"):
        run(dataset__num_samples_per_file=4, **again)
    (path := Path(f"data/train/0/img_0_of_8.{format}")).write_bytes(path.read_bytes()[:300])
    with pytest.raises(stoker.DataError, match="img_0_of_8"):
        run(dataset__num_samples_per_file=2, **again)


def test_only_stokers_own_files_are_replaced_or_deleted(run):
    run()
    run(dataset__record_length_bytes=2048)
    (mine := Path("data/train/0/img_0_of_8.npz")).write_bytes(content := mine.read_bytes())
    with pytest.raises(FileExistsError, match="Stoker did not write it"):
        run()
    run(workflow__generate_data=False, dataset__keep_files=False)
    assert [path for path in Path("data").rglob("*") if path.is_file()] == [mine] and mine.read_bytes() == content


def test_free_space_is_checked_before_anything_is_written(run):
    with pytest.raises(OSError, match="free space"):
        run(dataset__record_length_bytes=1e15)
    assert not Path("data").exists()


@pytest.mark.parametrize("way", [{"options": {"cold": True}}, {"reader__odirect": True}])
def test_cold_reads_reach_the_disk_in_each_epoch(run, way):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    try:
        summary = run(train__epochs=3, dataset__record_length_bytes=1 << 18, **way)
    except ValueError as error:
        assert "honour" in str(error)
        pytest.skip("the temporary folder is in memory")
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512 >= summary["bytes_read"] == 24 << 18


@pytest.mark.parametrize(("name", "side"), [("unet3d", 12107), ("resnet50_a100", 338), ("cosmoflow_v100", 1681)])
def test_scaling_shrinks_the_data_and_keeps_the_demand(name, side):
    full, warnings = settings_of(workload.load([f"workload={name}"], None))
    small = scaled(full, 0.001)
    sizes = [one.num_files_train * one.num_samples_per_file * one.record_length for one in (small, full)]
    demands = [one.record_length / one.computation_time.written() for one in (small, full)]
    assert not warnings and full.sample_bytes == side**2 and small.steps(small.train, 1) >= 16
    assert sizes[0] / sizes[1] == pytest.approx(0.001, rel=0.15) and demands[0] == pytest.approx(demands[1])


def test_both_spellings_and_the_nearest_key(words):
    Path("old.yaml").write_text(
        "model: m\ndataset: {record_length: 1e2, data_folder: '${workload.model}/d'}\n"
        "data_reader: {file_shuffle: off, batch_sise: 2}\ncheckpoint: {model_size: 5}\n"
    )
    settings, warnings = settings_of(workload.load(["workload=old.yaml"], None))
    assert (settings.model, settings.record_length, settings.data_folder, settings.model_size) == ("m", 100, "m/d", 5)
    assert len(warnings) == 1 and warnings[0].endswith("the nearest is reader.batch_size")
    assert settings_of(workload.load(["++workload.dataset.record_length=9"], None))[0].record_length == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: !!python/object/apply:os.getcwd []", "not plain YAML"),
        ("model: ${oc.decode:1}", "cannot honour"),
        ("a: &a [*a]", "too large or too deep"),
        ("storage: {storage_type: s3}", "needs a bucket"),
        ("storage: {storage_type: aistore}", "cannot honour storage.storage_type"),
        ("storage: {storage_root: 'https://host/data'}", "must be a folder, or s3://"),
        ("storage: {storage_options: {region: r}}", "the folders are local"),
        ("storage: {storage_root: 's3://b', storage_options: {disk_cache: 1GiB}}", "would measure the local disk"),
        ("storage: {storage_root: 's3://b'}\nreader: {odirect: True}", "on an object store"),
        ("dataset: {format: frm}", "name a reader for a format of your own"),
        ("workflow: {profiling: True}", "cannot honour workflow.profiling"),
        ("workflow: {checkpoint: True}\nmodel: {parallelism: {zero_stage: 3, pipeline: 2}}", "cannot go with a"),
        ("workflow: {checkpoint: True}\nmodel: {type: transformer}", "needs model.num_layers"),
        ("workflow: {checkpoint: True}\ncheckpoint: {num_checkpoints_read: 1}", "a run without training"),
        ("reader: {batch_size: 0}", "reader.batch_size must be at least 1"),
    ],
)
def test_bad_workloads_are_refused(words, text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        settings_of(workload.load(["workload=bad.yaml"], None))
