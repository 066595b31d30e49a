"""What scripts/compare-mindspore runs, in an environment that has both MindSpore and Stoker.

Each case is an expression in which `ds` is one library's module. Its value, or the type of its error, is compared.
"""

import faulthandler
import re
import sys
import warnings
from importlib.util import module_from_spec, spec_from_file_location
from itertools import islice
from pathlib import Path

import mindspore
import mindspore.dataset
import numpy as np

sys.modules["stoker._kernels"] = module_from_spec(spec := spec_from_file_location("stoker._kernels", sys.argv[1]))
spec.loader.exec_module(sys.modules["stoker._kernels"])

import stoker.compat.mindspore  # noqa: E402

PATIENCE_SECONDS = 20

HELPERS = """
def slices(*given, **options):
    return ds.NumpySlicesDataset(*given, **{"shuffle": False} | options)
def ten(**options):
    return slices({"a": np.arange(10), "b": np.arange(10) / 2, "c": np.arange(20).reshape(10, 2)}, **options)
def made(rows, names=("a",), **options):
    return ds.GeneratorDataset(lambda: iter(rows), list(names), **options)
def uneven():
    return made([(np.arange(1, n + 1), np.ones((n % 2 + 1, 2))) for n in (1, 5, 2, 7, 3, 4, 1)], "ab")
def loops(iterator, count):
    return [list(iterator) for _ in range(count)]
def column(data):
    return [row[0].tolist() for row in data.create_tuple_iterator(num_epochs=1, output_numpy=True)]
def facts(data):
    return [len(data), data.get_col_names(), data.output_shapes(), list(map(str, data.output_types())),
            data.get_batch_size(), data.get_repeat_count()]
def after_break(iterator):
    return [list(islice(iterator, 3)), list(iterator), list(iterator)]
def replays():
    ds.config.set_seed(3)
    data = ten(shuffle=True)
    first, second = (str(loops(data.create_tuple_iterator(None, 2, True), 2)) for _ in range(2))
    return first == second, column(data) == column(data), column(data) == sorted(column(data))
def metric(name, *batches):
    it = getattr(train, name)()
    it.clear()
    for batch in batches:
        it.update(*map(np.array, batch))
    return round(float(it.eval()), 6)
"""

SAME = """
slices([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], column_names=["data"])
list(slices([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], column_names=["data"]))
list(ten().batch(4).create_dict_iterator(num_epochs=1))
list(ten().create_tuple_iterator(["c", "a"], num_epochs=1, do_copy=True))
list(slices((["a", "bc"], [True, False], [1.5, 2.0])))
slices(([1, 2], [3.0, 4.0]))
slices({"x": [1, 2], "y": [3, 4]}, ["y", "z"])
slices([[1, 2], [3, 4]], ["a", "b"])
slices(([1, 2], [3]))
slices([])
ten(num_samples=3)
ten(num_samples=30)
[column(ten(num_shards=4, shard_id=shard)) for shard in range(4)]
ten(num_shards=4, shard_id=3, num_samples=2)
sorted(sum((column(ten(shuffle=True, num_shards=5, shard_id=shard)) for shard in range(5)), []))
ten(num_shards=4, shard_id=4)
ten(shuffle=None, sampler=[3, 1, 3])
ten(shuffle=None, sampler=ds.SequentialSampler(2, 3))
ten(shuffle=None, sampler=ds.DistributedSampler(3, 1, False))
sorted(column(ten(shuffle=None, sampler=ds.SubsetRandomSampler([5, 2, 7]))))
column(ten(shuffle=None, sampler=ds.WeightedRandomSampler([0, 1.0] + [0] * 8, 3)))
replays()
ds.GeneratorDataset([(1, 2.0), (3, 4.0)], ["a", "b"], shuffle=False)
ds.GeneratorDataset([(1, 2.0), (3, 4.0)])
ds.GeneratorDataset([(n, n) for n in range(6)], ["a", "b"], batch_sampler=[[0, 2], [1, 5, 3]])
loops(ds.GeneratorDataset((n for n in range(3)), "a").create_tuple_iterator(None, 2, True), 2)
made(["x", "yz"]).batch(2)
made([{"k": 1}, {"k": 2}]).batch(2)
made([1, 2, 3], num_samples=2)
made([1, 2], num_shards=2, shard_id=0)
made([(1, 2)])
made([[1, 2]], "ab")
made([1, 2], column_types=[mindspore.int64])
made([1, 2], column_types=[mindspore.float32])
made([1, 2.5]).batch(2)
loops(ten().create_tuple_iterator(["a"], 2, True), 2)
loops(ten().create_tuple_iterator(["a"], 2, True), 3)
after_break(ten().create_tuple_iterator(["a"], -1, True))
ten().create_tuple_iterator(num_epochs=0)
ten().create_tuple_iterator(num_epochs=-2)
list(ten().create_tuple_iterator(["z"]))
ten().batch(4)
ten().batch(4, True)
ten().batch(2).batch(2)
ten().batch(lambda info: info.get_batch_num() + 1)
ten().batch(4, per_batch_map=lambda b, info: ([x + info.get_batch_num() for x in b],), input_columns=["b"])
ten().batch(4, per_batch_map=lambda c, a, info: (a,), input_columns=["c", "a"], output_columns=["p"])
ten().batch(4, per_batch_map=lambda c, a, info: (c, a), input_columns=["c", "a"], output_columns=["p", "q"])
ten().batch(4, per_batch_map=lambda a, b, c, info: (c, b, a))
ten().batch(0)
slices([[1], [2, 3]]).padded_batch(2, pad_info={})
uneven().batch(2)
uneven().padded_batch(2)
uneven().padded_batch(3, pad_info={})
uneven().padded_batch(3, True, pad_info={"a": ([4], -1), "b": ([None, 3], 9)})
uneven().padded_batch(2, pad_info={"a": (None, 7), "b": None})
uneven().padded_batch(2, pad_info={"a": (None, 7)})
ten().padded_batch(4, pad_info={"c": ([3], 5)})
uneven().bucket_batch_by_length(["a"], [3, 6], [2, 2, 2])
uneven().bucket_batch_by_length(["a"], [3, 6], [2, 2, 2], drop_remainder=True)
uneven().bucket_batch_by_length(["b", "a"], [2], [3, 2], lambda b, a: len(b))
uneven().project("a").bucket_batch_by_length(["a"], [4, 9], [2, 2, 2], None, {"a": ([None], -1)}, True)
uneven().project("a").bucket_batch_by_length(["a"], [4, 9], [2, 2, 2], None, {"a": (None, -1)}, True)
uneven().project("a").bucket_batch_by_length(["a"], [4], [2, 2], None, {"a": ([None], -1)}, True)
uneven().bucket_batch_by_length(["a"], [3, 6], [2, 2])
ten().map(lambda a: a + 1)
ten().map([lambda b: (b, b), lambda p, q: p + q], "b")
ten().map(lambda b: (b, -b), "b", ["p", "q"])
ten().map(lambda c, a: (c, a), ["c", "a"], ["p", "q"])
ten().map(lambda c, a: c * a, ["c", "a"], ["p"])
ten().map(lambda a: [a, a])
ten().map(lambda a: (a, a))
ten().map(lambda a: 1 // 0)
ten().map(lambda a: a, "z")
ten().filter(lambda a, b, c: a % 3 == 0)
facts(ten().filter(lambda b: b > 1, ["b"]).batch(3))
sorted(column(ten().shuffle(4)))
ten().shuffle(1)
ten().repeat(2).batch(4)
ten().batch(4).repeat(2)
ten().repeat(5).take(23).skip(18)
ten().repeat(0)
ten().take(0)
ten().skip(3).take(40)
ten().skip(30)
[column(part) for part in ten().split([3, 7], False)]
[column(part) for part in ten().split([0.25, 0.25, 0.5], False)]
[column(part) for part in ten().split([0.35, 0.35, 0.3], False)]
ten().split([0.01, 0.99])
ten().split([3, 3])
ten().split([0.3, 0.3])
ten(num_shards=2, shard_id=0).split([2, 3])
ten().zip(made([7, 8], "z"))
ds.zip((ten(), slices([7, 8])))
ten().zip(ten())
(ten().take(2) + ten().skip(7)).batch(2)
made([1]).concat([made([2]), made([3])])
made([1]) + made([2.0])
made([1]) + made([np.ones(2, int)])
made([1]) + made([2], "b")
ten().project(["c", "a"])
ten().project(["z"])
ten().rename(["a", "c"], ["x", "y"])
ten().rename("a", "b")
facts(ten())
facts(ten().batch(4).repeat(3))
facts(ten().repeat().batch(3))
facts(uneven().repeat(2))
metric("Accuracy", ([[0.1, 0.9], [0.8, 0.2]], [1, 1]), ([[0.3, 0.7]], [1]))
metric("MAE", ([[1.0, 2.0], [3.0, 5.0]], [[0.0, 0.0], [1.0, 1.0]]))
metric("MSE", ([[1.0, 2.0], [3.0, 5.0]], [[0.0, 0.0], [1.0, 1.0]]))
metric("Loss", (1.0,), (4.0,))
"""

# With Stoker's answer. The manual lists each.
DIFFERENT = {
    "len(set(column(slices(np.arange(200), shuffle=True, num_samples=200))))": 200,
    "len(ten().repeat().take(23))": 23,
    "ten(shuffle=True, sampler=[1])": "RuntimeError",
    "type(next(iter(made([{'k': 1}])))[0]['k'])": int,
    "ten().batch(4, per_batch_map=lambda b, info: (b, b), input_columns=['b'], output_columns=['p', 'q'])"
    ".get_col_names()": ["p", "q", "a", "c"],
    "ten(num_shards=4)": "RuntimeError",
    "column(slices([[1], [2, 3]]).padded_batch(2, pad_info={'column_0': (None, 0.5)}))": "ValueError",
    "column(made([1]).map(lambda a: [a]).padded_batch(2, pad_info={'a': ([2], 0.5)}))": "RuntimeError",
}


def plain(value):
    if hasattr(value, "create_dict_iterator"):
        return value.get_col_names(), plain(list(value.create_tuple_iterator(num_epochs=1, output_numpy=True)))
    if isinstance(value, mindspore.Tensor):
        return "Tensor", plain(value.asnumpy())
    if isinstance(value, np.ndarray):
        return value.dtype.kind if value.dtype.kind in "SU" else value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def answers(case):
    for ds, train in ((mindspore.dataset, mindspore.train), (stoker.compat.mindspore,) * 2):
        names = {"ds": ds, "train": train, "np": np, "mindspore": mindspore, "islice": islice}
        exec(HELPERS, names)
        try:
            yield plain(eval(case, names))
        except Exception as error:
            yield type(error).__name__


def cell_is_fed():
    seen = []

    class Net(mindspore.nn.Cell):
        def construct(self, x):
            seen.append(x)
            return x

    rows = np.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], np.float16)
    data = stoker.compat.mindspore.NumpySlicesDataset(rows, column_names=["data"], shuffle=False)
    stoker.compat.mindspore.Model(Net()).train(epoch=1, train_dataset=data, dataset_sink_mode=True)
    return plain(seen) == [("Tensor", plain(row)) for row in rows]


def recipe_learns():
    page = (Path(__file__).parent.parent / "docs" / "mindspore.md").read_text()
    names = {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    return names["model"].eval(names["dataset"])["accuracy"] > 0.9 and names["loader"].epoch == 6


def main():
    warnings.simplefilter("ignore")
    cases, failures = SAME.strip().splitlines(), 0
    for case in [*cases, *DIFFERENT]:
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        theirs, ours = answers(case)
        if (ours != DIFFERENT[case] or ours == theirs) if case in DIFFERENT else ours != theirs:
            failures += 1
            print(f"{case}\n  MindSpore: {theirs!s:.400}\n  Stoker:    {ours!s:.400}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    for check in (cell_is_fed, recipe_learns):
        if not check():
            failures += 1
            print(f"{check.__name__} failed")
    print(f"MindSpore {mindspore.__version__}: {len(cases) + len(DIFFERENT) + 2} cases, {failures} not as expected")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
