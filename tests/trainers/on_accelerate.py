"""Checks that run on each rank."""

from functools import partial

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration

import stoker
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
