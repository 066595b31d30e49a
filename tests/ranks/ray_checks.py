"""On a real local cluster. test_ray.py runs these in a process of their own, as Ray leaves threads and handlers."""

import os
import signal
import threading
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import Loader, Packed, Shuffle
from stoker.ray import Workers
from tests.doubles import Blocks, Documents, Items, ids, noisy, plain, rows
from tests.ray_cluster import local_ray
from tests.views.test_patches import corners_of, saved, volume

pytestmark = pytest.mark.filterwarnings("default", "ignore:a shuffle window")


@pytest.fixture(scope="module", autouse=True)
def ray():
    with local_ray(2) as ray:
        yield ray


@pytest.fixture
def table(tmp_path):
    columns = {
        "id": range(3000),
        "text": list(map(str, range(3000))),
        "run": [[row] * (row % 4) for row in range(3000)],
    }
    pq.write_table(pa.table(columns), tmp_path / "table.parquet", row_group_size=50)
    return stoker.open(tmp_path / "table.parquet")


@pytest.mark.parametrize("shuffle", [False, True, Shuffle("40KiB", lanes=2)])
def test_batches_and_states_are_those_of_local_workers(table, shuffle):
    data, options = table.map_rows(noisy, random=True), {"shuffle": shuffle, "epochs": 2, "rank": 1, "world_size": 2}
    local = Loader(data, 64, **options)
    batches, states = zip(*((batch, local.state_dict()) for batch in local), strict=True)
    with Loader(data, 64, workers=Workers(2), **options) as loader:
        assert plain(islice(loader, 9)) == plain(batches[:9]) and loader.state_dict() == states[8]
        loader.load_state_dict(states[20])
        assert plain(rest := list(loader)) == plain(batches[21:]) and rest[0]["run"].flags.writeable


def test_reading_is_done_on_the_cluster_and_each_block_is_decoded_once():
    source = Blocks([20] * 200)
    with Loader(source, 32, shuffle=Shuffle(100_000), workers=Workers(2), output="torch") as loader:
        assert sorted(ids(loader)) == list(range(4000))
        assert not source.reads and loader.stats().decoded_bytes == pytest.approx(400_000, rel=0.3)


def test_blocks_that_go_through_the_disk_are_decoded_once_too():
    data, shuffle = stoker.Dataset(Blocks([4000] * 5)).map(dict), Shuffle("1MiB")
    with Loader(data, 500, shuffle=shuffle, workers=Workers(2)) as loader:
        assert plain(loader) == plain(Loader(data, 500, shuffle=shuffle))
        assert loader.stats().decoded_bytes == 2_000_000


def test_mixes_packing_streams_and_bad_rows():
    weighted = stoker.Dataset(Documents(np.arange(200) % 9 + 1, 5)).resample(np.arange(200) % 3)
    for data, size in (
        (stoker.mix([weighted, Documents([3, 8] * 9, 4, 500)], [3, 2]), Packed("tokens", 16, 2)),
        (stoker.from_iterable(partial(rows, 30)).map_rows(noisy, random=True), 4),
        (Blocks([10] * 30, bad=[17]), 8),
    ):
        options = {"shuffle": Shuffle(6000), "epochs": 2, "skip_errors": 1}
        with Loader(data, size, workers=Workers(2), **options) as loader:
            assert plain(loader) == plain(Loader(data, size, **options))
    with pytest.raises(KeyError, match=r"(?s)row 5 of Items.*in Ray's worker"):
        list(Loader(Items(9, bad=[5]), 2, workers=Workers(1)))


def test_a_flow_gives_the_batches_and_states_of_local_workers(table):
    parts = {"odd": table.filter(lambda batch: batch["id"] % 2 == 1), "first": table.take(slice(200)).stream()}
    data = stoker.mix(parts, {"odd": 3, "first": 1}, by="run").select("id", "run")
    options = {"shuffle": Shuffle("40KiB"), "epochs": None, "rank": 1, "world_size": 2}
    local = Loader(data, Packed("run", 8, 16), **options)
    batches, states = zip(*((batch, local.state_dict()) for batch in islice(local, 40)), strict=True)
    with Loader(data, Packed("run", 8, 16), workers=Workers(2), **options) as loader:
        assert plain(islice(loader, 9)) == plain(batches[:9]) and loader.state_dict() == states[8]
        loader.load_state_dict(states[20])
        assert plain(islice(loader, 19)) == plain(batches[21:])


def test_killing_a_worker_changes_no_batch(table, tmp_path):
    def fatal(batch):
        for row in {700, 1900} & set(batch["id"].tolist()):
            if not (mark := Path(tmp_path, f"killed-{row}")).exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with Loader(table.map(fatal), 64, shuffle=Shuffle("40KiB"), workers=Workers(2)) as loader:
        assert plain(loader) == plain(Loader(table, 64, shuffle=Shuffle("40KiB")))
    assert len(list(tmp_path.glob("killed-*"))) == 2
    with pytest.raises(stoker.WorkerError, match="each Ray worker that ran it"):
        list(Loader(table.map(lambda batch: os._exit(1)), 3000, workers=Workers(1, max_retries=1)))


def test_a_task_that_no_node_can_run_times_out_and_leaves_no_thread():
    loader = Loader(Items(4), 2, workers=Workers(1, resources={"absent": 1}), timeout=0.5)
    with loader, pytest.raises(TimeoutError, match="a task in Ray"):
        list(loader)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stoker")]


def test_ray_is_not_called_once_it_has_been_shut_down(ray, monkeypatch):
    """Ray itself stays up, as a call would otherwise start a cluster with its default settings."""
    with Loader(Items(400), 2, workers=Workers(1), prefetch=2) as loader:
        next(batches := iter(loader))
        monkeypatch.setattr(ray, "init", lambda: None)
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
        with pytest.raises(stoker.WorkerError, match="Ray was shut down"):
            list(batches)


def test_ray_train_gives_the_ranks(tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def work():
        assert "RANK" not in os.environ
        loader = Loader(range(8), 2)
        Path(tmp_path, f"rank-{loader.rank}").write_text(str([batch.tolist() for batch in loader]))

    config = RunConfig(storage_path=str(tmp_path))
    DataParallelTrainer(work, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
    assert [Path(tmp_path, f"rank-{rank}").read_text() for rank in range(2)] == ["[[0, 1], [4, 5]]", "[[2, 3], [6, 7]]"]
    assert Loader(range(8), 2).world_size == 1


@pytest.mark.parametrize("shuffle", [True, Shuffle("1MiB")])
def test_patches_are_put_together_from_tiles_on_the_cluster(tmp_path, shuffle):
    arrays = {"x": volume((40, 128, 128))}
    data = stoker.open(saved("zarr", tmp_path / "a", arrays, (8, 32, 32))).patches((6, 20, 20), count=100).map(dict)
    with Loader(data, 10, shuffle=shuffle, workers=Workers(2)) as loader:
        here = corners_of(Loader(data, 10, shuffle=shuffle), arrays, (6, 20, 20))
        assert corners_of(loader, arrays, (6, 20, 20)) == here
