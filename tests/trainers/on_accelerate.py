"""Checks that run on each rank."""

from functools import partial
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration

import stoker
from stoker.compat.torch import DataLoader
from stoker.trainers.accelerate import prepare
from tests.trainers import support
from tests.trainers.support import EPOCHS, RANK, RANKS, barrier, plain_loop, shuffled


def train(loader, folder=None, resume=None, sets_epoch=False):
    """Returns each step's rows, its place, whether it updated, and the weights at the end."""
    accelerator, steps = Accelerator(cpu=support.ON_CPU, gradient_accumulation_steps=2), []
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.05, momentum=0.5))
    batches = prepare(accelerator, loader)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(batches.epoch, EPOCHS):
        if sets_epoch:
            batches.set_epoch(epoch)
        for number, batch in enumerate(batches, batches.step):
            with accelerator.accumulate(model):
                accelerator.backward((model(batch["x"]) - batch["y"]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            steps.append((batch["row"].tolist(), epoch, number, accelerator.sync_gradients))
            if folder and accelerator.sync_gradients:
                accelerator.save_state(folder / str(len(steps)))
    barrier()
    return steps, layer.weight


def resume_from_each(folder, make):
    whole, weights = train(make(), folder)
    assert [step[0] for step in whole] == plain_loop(make())
    count = len(whole) // EPOCHS
    # A short last group is not left over for the next epoch.
    places = [(epoch, step, step % 2 == 1 or step == count - 1) for epoch in range(EPOCHS) for step in range(count)]
    assert [step[1:] for step in whole] == places
    for path in sorted(folder.iterdir()):
        steps, resumed = train(make(), resume=path, sets_epoch=int(path.name) % 3 == 0)
        assert steps == whole[int(path.name) :], path.name
        assert torch.equal(resumed, weights), path.name


def check_resume_at_every_update(folder):
    resume_from_each(folder, shuffled)


def check_resume_a_stream(folder):
    for count in (51, 24):
        resume_from_each(folder / str(count), partial(shuffled, support.stream(count)))


def check_resume_a_flow_whose_ranks_have_unequal_steps(folder):
    make = partial(stoker.Loader, support.flow(), 4)
    whole, weights = train(make(), folder)
    assert [step[0] for step in whole] == support.line_of(make(), len(whole))
    assert [step[1:3] for step in whole] == [(0, 0), (0, 1), *((1, step) for step in range(6)), (2, 0), (2, 1)]
    for path in sorted(folder.iterdir()):
        steps, resumed = train(make(), resume=path, sets_epoch=int(path.name) % 4 == 0)
        assert steps == whole[int(path.name) :] and torch.equal(resumed, weights), path.name


def check_a_flow_loses_no_row_to_a_look_a_break_or_a_save_on_one_rank(folder):
    accelerator, make = Accelerator(cpu=support.ON_CPU), partial(shuffled, support.flow(200))
    batches, seen = prepare(accelerator, make()), []
    next(iter(batches))
    for _ in range(2):
        seen += [batch["row"].tolist() for batch in islice(batches, 3)]
    assert seen == support.line_of(make(), 6) and batches.step == 6
    if accelerator.is_main_process:
        accelerator.save_state(folder / "main")
    barrier()
    dcp.save({"loader": batches}, checkpoint_id=folder / "distributed")
    dcp.load({"loader": (other := prepare(accelerator, make()))}, checkpoint_id=folder / "distributed")
    rest = plain_loop(other, 1)
    (again := prepare(accelerator, make())).load_state_dict(torch.load(folder / "main" / "custom_checkpoint_0.pkl"))
    assert plain_loop(again, 1) == rest and seen + rest == support.line_of(make(), 6 + len(rest))


def check_gathering_from_a_flow_gives_each_row_once_or_is_refused(folder):
    accelerator, rows, ends = Accelerator(cpu=support.ON_CPU), [], []
    for batch in (batches := prepare(accelerator, stoker.Loader(support.flow(), 4), checkpoint=False)):
        rows += accelerator.gather_for_metrics(batch["row"]).tolist()
        ends.append(batches.end_of_dataloader)
    assert sorted(rows) == list(filter(support.is_kept, range(support.ROWS))) and ends == [False] * 5 + [True]
    with pytest.raises(ValueError, match="pass checkpoint=False"):
        for batch in prepare(accelerator, stoker.Loader(support.flow(), 4)):
            accelerator.gather_for_metrics(batch["row"])


def check_nothing_is_read_twice(folder):
    train(shuffled(support.Watched()), folder)
    steps, _ = train(shuffled(data := support.Watched()), resume=folder / "9")
    assert data.read == [row for step in steps for row in step[0]]


def check_a_break_ends_the_epoch(folder):
    accelerator = Accelerator(cpu=support.ON_CPU)
    for data in (support.table(), support.stream()):
        batches = prepare(accelerator, shuffled(data))
        for _ in batches:
            if batches.step == 3:
                break
        assert not accelerator.gradient_state.in_dataloader
        places = [(batches.epoch, batches.step, batches.end_of_dataloader) for _ in batches]
        assert places == [*((1, step, False) for step in range(1, 7)), (2, 0, True)]


def check_gathering_gives_each_row_once_in_order(folder):
    accelerator = Accelerator(cpu=support.ON_CPU)
    for loader in support.evaluations():
        parts, names = [], []
        for batch in prepare(accelerator, loader, checkpoint=False):
            parts.append(accelerator.gather_for_metrics({"row": batch["row"], "x": (batch["x"],)}))
            names += accelerator.gather_for_metrics([str(row) for row in batch["row"].tolist()])
        whole = loader.dataset[:]
        assert torch.cat([part["row"] for part in parts]).tolist() == whole["row"].tolist() == list(map(int, names))
        assert torch.cat([part["x"][0] for part in parts]).tolist() == whole["x"].tolist()
    assert accelerator.gather_for_metrics(torch.tensor([RANK])).tolist() == list(range(RANKS))


def check_gathering_sequences_of_unequal_widths(folder):
    accelerator, data = Accelerator(cpu=support.ON_CPU), stoker.from_arrays({"ids": [[1], [2, 3], [4, 5, 6]]})
    batches, rows = prepare(accelerator, stoker.Loader(data, 1)), []
    for batch in batches:
        if batches.step == 1:
            with pytest.raises(ValueError, match="pad_across_processes"):
                accelerator.gather_for_metrics(batch["ids"])
        rows += accelerator.gather_for_metrics(accelerator.pad_across_processes(batch["ids"], dim=1)).tolist()
    assert rows == [[1, 0], [2, 3], [4, 5, 6]]


def check_a_look_at_one_batch_keeps_the_count_of_steps(folder):
    for data in (support.table(), support.stream()):
        batches = prepare(Accelerator(cpu=support.ON_CPU), shuffled(data))
        next(iter(batches))
        steps = [(batch["row"].tolist(), batches.step) for batch in batches]
        assert steps == list(zip(plain_loop(shuffled(data), 1), [1, 2, 3, 4, 5, 6, 0], strict=True))


def check_states_survive_a_distributed_checkpoint(folder):
    accelerator = Accelerator(cpu=support.ON_CPU)
    makers = [
        lambda: prepare(accelerator, shuffled()),
        lambda: prepare(accelerator, shuffled(support.stream())),
        lambda: accelerator.prepare(DataLoader(support.table(), 4, shuffle=True)),
        lambda: DataLoader(support.table(), 4, sampler=torch.utils.data.DistributedSampler(support.table())),
    ]
    for number, make in enumerate(makers):
        first, second = make(), make()
        list(islice(loop := iter(first), 3))
        dcp.save({"loader": first}, checkpoint_id=folder / str(number))
        dcp.load({"loader": second}, checkpoint_id=folder / str(number))
        assert plain_loop(loop, 1) == plain_loop(second, 1) != [], number


def check_deepspeeds_tensor_parallel_ranks_get_the_same_rows_and_count_once(folder):
    accelerator = Accelerator(cpu=support.ON_CPU)
    plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": RANKS}})
    with mock.patch.object(type(accelerator.state), "deepspeed_plugin", plugin):
        for options in ({}, {"rank": 0, "world_size": 1}):
            batches = prepare(accelerator, shuffled(**options))
            rows = [(batch["row"].tolist(), accelerator.gather_for_metrics(batch["row"]).tolist()) for batch in batches]
            assert rows == [(batch, batch) for batch in plain_loop(shuffled(world_size=1), 1)]
        with pytest.raises(ValueError, match="rows would be lost or repeated"):
            prepare(accelerator, shuffled(rank=RANK, world_size=RANKS))


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"row": row} for row in range(20))


def check_the_drop_in_resumes_after_prepare(folder):
    def run(place, data, options, config, resume=0):
        accelerator = Accelerator(cpu=support.ON_CPU, dataloader_config=DataLoaderConfiguration(**config))
        torch.manual_seed(0 if config else RANK)
        accelerator.register_for_checkpointing(loader := DataLoader(data, 4, **options))
        prepared, seen = accelerator.prepare(loader), []
        if resume:
            accelerator.load_state(place / str(resume))
        for _ in range(prepared.iteration, EPOCHS):
            for batch in prepared:
                seen.append(batch["row"].tolist())
                if not resume:
                    accelerator.save_state(place / str(len(seen)))
        barrier()
        return seen

    drawn = support.table(20).map_rows(lambda row, random: {"row": random.integers(1 << 30)}, random=True)
    for number, case in enumerate(
        [
            (drawn, {"shuffle": True}, {}),
            (support.table(20), {"shuffle": True}, {"use_seedable_sampler": True}),
            (Streamed(), {}, {}),
            (Streamed(), {}, {"dispatch_batches": False}),
        ]
    ):
        whole = run(folder / str(number), *case)
        for step in range(1, 8):
            assert run(folder / str(number), *case, step) == whole[step:], (number, step)


def check_sharding_twice_is_refused(folder):
    for option in ("split_batches", "dispatch_batches"):
        with pytest.raises(ValueError, match=f"{option}=True would shard the loader a second time"):
            prepare(
                Accelerator(cpu=support.ON_CPU, dataloader_config=DataLoaderConfiguration(**{option: True})), shuffled()
            )
    accelerator = Accelerator(cpu=support.ON_CPU)
    batches = prepare(accelerator, shuffled())
    assert accelerator.prepare(batches) is batches is accelerator.prepare_data_loader(batches)
    with pytest.raises(TypeError, match="shard them a second time"):
        list(accelerator.prepare(torch.utils.data.DataLoader(batches, 2)))
    with pytest.raises(ValueError, match="rows would be lost or repeated"):
        prepare(Accelerator(cpu=support.ON_CPU), shuffled(rank=0, world_size=1))


if __name__ == "__main__":
    support.main(globals())
