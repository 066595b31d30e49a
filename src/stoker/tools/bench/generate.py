"""Writing a workload's dataset, and deleting it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice

from stoker.messages import counted
from stoker.runner.ordered import map_in_order
from stoker.tools.bench import layout, writers
from stoker.tools.bench.display import Display
from stoker.tools.bench.ledger import ledger_for
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings

# Ranks meet after each has written about this much, so that none waits long for another.
_ROUND_BYTES, _FEWEST_FILES, _ROUND_FILES = 256 << 20, 16, 256


def _files(settings: Settings) -> Iterator[list[str]]:
    """Yield the path of each file, followed by those of its indexes."""
    for split in (settings.train, settings.valid):
        for number in range(split.files):
            path = layout.path_of(settings, split, number)
            yield [path, *layout.indexes_of(settings, split, path)]


def generate(settings: Settings, ranks: Ranks, display: Display) -> None:
    """Write the dataset. File i is written by rank i modulo the ranks."""
    ledger, count = ledger_for(settings, settings.root), settings.num_files_train + settings.num_files_eval
    if count > 1 << 20:  # so many that listing them would delay the refusal
        ledger.require_room(count * 4096, "the dataset")
    shapes = layout.shapes_of(settings)
    own = list(islice(enumerate(_files(settings)), ranks.rank, None, ranks.size))
    freed = ledger.require_own((path for _, paths in own for path in paths), "dataset.data_folder")
    sizes = [writers.most_bytes(settings, shapes[number]) for number, _ in own]
    # A file is replaced only once the new one is whole.
    spare = min(freed, max(sizes, default=0) * ledger.writers)
    needed, total = map(sum, zip(*ranks.gather((sum(sizes) - freed + spare, sum(sizes))), strict=True))
    ledger.require_room(needed, "the dataset")
    ranks.barrier()
    for split in (settings.train, settings.valid):
        ledger.make_folder(f"{settings.root}/{split.name}")
        for number in range(split.subfolders if split.subfolders > 1 else 0):
            ledger.make_folder(f"{settings.root}/{split.name}/{number:0{len(str(split.subfolders))}}")

    def write(file: tuple[int, list[str]]) -> None:
        number, paths = file
        with ExitStack() as stack:
            unfinished = [stack.enter_context(ledger.writing(path)) for path in paths]
            writers.write(settings, number, shapes[number], unfinished)

    each = min(max(_ROUND_BYTES * count // max(total, 1), _FEWEST_FILES), _ROUND_FILES)
    with display.task("Generating", count) as advance:
        for start in range(0, -(-count // ranks.size), each):
            with closing(map_in_order(write, own[start : start + each], ledger.writers)) as written:
                for _ in written:
                    advance(ranks.size)
            ranks.barrier()
    display.say(f"Generated {counted(count, f'{settings.format} file')} in {settings.root}")


def delete(settings: Settings, ranks: Ranks, display: Display) -> None:
    """Each rank deletes its own files, as it may be the only one to have notes on them."""
    ledger = ledger_for(settings, settings.root)
    own = islice(_files(settings), ranks.rank, None, ranks.size)
    left = sum(ranks.gather(ledger.delete(path for paths in own for path in paths)))
    ledger.delete(())
    if left:
        display.warn(
            f"keep_files is False, but Stoker did not write {counted(left, 'file')} in {settings.root}, and leaves them"
        )
