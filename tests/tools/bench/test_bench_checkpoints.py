import json
import resource
from dataclasses import replace
from pathlib import Path

import pytest

import stoker
from stoker.tools.bench import shards, workload
from stoker.tools.bench.checkpoints import Checkpoints
from stoker.tools.bench.checks import settings_of
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings

SMALL = {"workflow__generate_data": False, "checkpoint__time_between_checkpoints": 0}


def llama(size, *overrides):
    settings, warnings = settings_of(workload.load([f"workload=llama3_{size}", *overrides], None))
    assert not warnings
    return settings


def all_files(settings, ranks):
    return [file for rank in range(ranks) for file in shards.files_of(settings, rank, ranks).items()]


@pytest.mark.parametrize(("size", "ranks", "gib"), [("8b", 8, 105), ("70b", 64, 912), ("405b", 512, 5290)])
def test_the_language_models_have_mlperfs_sizes(size, ranks, gib):
    files = all_files(llama(size), ranks)
    assert sum(size for _, size in files) / 2**30 == pytest.approx(gib, rel=0.05 if size == "405b" else 0.005)
    assert len(dict(files)) == len(files)


def test_llama_3_has_its_published_number_of_parameters():
    assert shards.parameters(llama("8b")) == 8_030_261_248


@pytest.mark.parametrize(("tensor", "pipeline", "zero"), [(1, 1, 0), (2, 3, 0), (2, 1, 1), (1, 3, 2), (2, 1, 3)])
def test_any_sharding_writes_the_model_once(tensor, pipeline, zero):
    settings = replace(llama("8b"), tensor_parallelism=tensor, pipeline_parallelism=pipeline, zero_stage=zero)
    files = all_files(settings, 12)
    for kind, width in (("model_states", 2), ("optim_states", 12)):
        written = sum(size for name, size in files if name.endswith(f"{kind}.pt"))
        assert written == pytest.approx(width * 8_030_261_248, rel=1e-4)
    assert len(dict(files)) == len(files)


def test_the_names_are_dlios():
    settings = replace(llama("8b"), num_layers=3, pipeline_parallelism=2, zero_stage=1)
    layers = [f"layer_{layer}-model_1_model_states.pt" for layer in (3, 4, 5)]
    assert list(shards.files_of(settings, 1, 4)) == [*layers, "zero_pp_rank_0_mp_rank_1_optim_states.pt"]
    assert list(shards.files_of(settings, 3, 4)) == ["zero_pp_rank_1_mp_rank_1_optim_states.pt"]


def test_a_subset_writes_its_part_of_the_whole_job():
    whole = "++workload.model.parallelism.data=8"
    assert all_files(llama("70b", whole, "++workload.checkpoint.mode=subset"), 2) == all_files(llama("70b"), 64)[:4]
    with pytest.raises(ValueError, match="pass --ranks 64, or .*subset"):
        all_files(llama("70b", whole), 2)
    with pytest.raises(ValueError, match="a multiple of 8"):
        all_files(llama("70b"), 2)


def test_ranks_write_shards_and_read_them_back(run, capsys):
    keys = SMALL | {"checkpoint__num_checkpoints_write": 2, "checkpoint__num_checkpoints_read": 2}
    metric = run("workload=llama3_8b", options={"ranks": 2, "scale": 1e-5}, **keys)["metric"]
    files = list(Path("checkpoints/llama3_8b/global_epoch1_step2").iterdir())
    assert len(files) == 4 and sum(file.stat().st_size for file in files) == metric["checkpoint_size_GB"] * 2**30
    assert metric["checkpoint_size_GB"] == pytest.approx(105e-5, rel=0.01)
    assert metric["load_checkpoint_io_mean_GB_per_second"] > 0 and "Checkpoint load duration" in capsys.readouterr().out
    assert {"save_ckpt2", "load_ckpt2"} < json.loads(Path("out/1_per_epoch_stats.json").read_text())["1"].keys()


def test_an_earlier_runs_checkpoints_are_read_from_the_disk(run):
    def go(write, read, scale=1e-5, **keys):
        counts = {"checkpoint__num_checkpoints_write": write, "checkpoint__num_checkpoints_read": read}
        return run("workload=llama3_8b", options={"scale": scale}, **SMALL, **counts, **keys)

    assert "fsync=True" in go(1, 0, checkpoint__fsync=False)["verdict"]["advice"][0]
    with pytest.raises(FileNotFoundError, match="step2.* is not there; write it first"):
        go(0, 2)
    with pytest.raises(stoker.DataError, match="the workload gives it"):
        go(0, 1, scale=2e-5)
    before, summary = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, go(0, 1)
    if summary["verdict"]["outcome"] == "inconclusive":
        pytest.skip("the temporary folder is in memory")
    fetched = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512
    assert fetched >= summary["metric"]["checkpoint_size_GB"] * 2**30


def test_a_shifted_rank_reads_anothers_files(words):
    settings = Settings(checkpoint_type="all_ranks", do_train=False, num_checkpoints_write=1)
    ranks = [type("Rank", (Ranks,), {"rank": rank, "size": 2})() for rank in range(2)]
    both = [Checkpoints(settings, rank, 1) for rank in ranks]
    assert [one.write(1, 1) for one in both] == [10240] * 2
    assert [Path(file.path).name for one in both for file in one.find(1)] == ["model_states-1.pb", "model_states-0.pb"]
