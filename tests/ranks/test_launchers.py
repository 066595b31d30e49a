"""Finding ranks in a launcher's environment."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stoker import Loader, TokenReader
from stoker.runner.cpus import usable_cpus

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "8",
}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, (5, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (0, 2)),
        (MPIRUN, (2, 3)),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, (1, 4)),
        (SRUN | MPIRUN, (2, 3)),
        (SRUN | MPIRUN | {"RANK": "9", "WORLD_SIZE": "12"}, (9, 12)),
        # A batch script, and the shell of salloc, run alone.
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 1)),
        (SRUN | {"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"}, (0, 1)),
    ],
)
def test_the_innermost_launcher_says_which_rank_this_is(environment, variables, place):
    loader = Loader(range(100), 2)
    environment(variables)
    assert (loader.rank, loader.world_size) == place
    assert Loader(range(100), 2, world_size=1).rank == 0


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_RANK": "1"},
        {"PMI_SIZE": "4"},
        {"SLURM_PROCID": "1"},
        MPIRUN | {"OMPI_COMM_WORLD_RANK": "3"},
        {"RANK": "-1", "WORLD_SIZE": "2"},
        {"RANK": "one", "WORLD_SIZE": "2"},
    ],
)
def test_half_an_environment_or_a_rank_outside_the_world_is_an_error(environment, variables):
    environment(variables)
    with pytest.raises(ValueError, match=f"{next(iter(variables))}=.*set both"):
        len(Loader(range(100), 2))


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "share"),
    [
        ({}, 12, 12, 12),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 32, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, 32, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 16, 32, 4),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "1"}, 12, 12, 4),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "2"}, 12, 12, 6),
        ({"MPI_LOCALNRANKS": "64"}, 4, 4, 1),
    ],
)
def test_ranks_on_a_host_share_its_cpus(environment, monkeypatch, variables, own, launchers, share):
    def no_quota(path):
        raise FileNotFoundError(path)

    environment(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    monkeypatch.setattr("stoker.runner.cpus.open", no_quota, raising=False)
    assert usable_cpus() == share


def test_a_loader_that_pytorchs_workers_would_each_repeat_is_refused():
    class Wrapped(torch.utils.data.IterableDataset):
        loader = Loader(range(4), 2)

        def __iter__(self):
            return iter(self.loader)

    assert len(list(torch.utils.data.DataLoader(Wrapped(), None, num_workers=1))) == 2
    with pytest.raises(RuntimeError, match="would give all of its batches"):
        list(torch.utils.data.DataLoader(Wrapped(), None, num_workers=2))


@pytest.mark.parametrize("variables", [SRUN, MPIRUN, {"PMI_RANK": "0", "PMI_SIZE": "4"}])
def test_tasks_are_not_ranks_until_something_says_so(environment, variables, tmp_path):
    environment(variables)
    np.save(tmp_path / "tokens.npy", np.arange(100))
    loader, reader = Loader(range(100), 2), TokenReader(tmp_path / "tokens.npy", 2, 4)
    for start in (lambda: list(loader), reader.next_batch):
        with pytest.raises(ValueError, match=r"start torch.distributed .* rank=\d and world_size=\d; .* world_size=1"):
            start()
    assert len(list(Loader(range(100), 2, world_size=1))) == 50
    environment({"RANK": "1", "WORLD_SIZE": "2"})
    assert len(list(loader)) == 25 and reader.next_batch()[0][0, 0] == 8


def test_a_child_of_lightnings_launcher_is_like_its_parent_until_the_group_starts(environment):
    environment({"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"})
    assert len(Loader(range(100), 2)) == 50


def test_a_ray_tune_trial_is_one_rank(monkeypatch):
    def get_context():
        raise DeprecationWarning("use ray.tune.get_context")

    monkeypatch.setitem(sys.modules, "ray.train", SimpleNamespace(get_context=get_context))
    assert len(list(Loader(range(100), 2))) == 50
