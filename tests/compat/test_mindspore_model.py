import re
import threading

import numpy as np
import pytest
import torch

import stoker
import stoker.compat.mindspore as ds

X = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
PAIRS = list(zip(X, Y, strict=True))
SOURCES = {
    "arrays": lambda: ds.NumpySlicesDataset((X, Y)).batch(10),
    "object": lambda: ds.GeneratorDataset(PAIRS, ["x", "y"]).batch(10),
    "generator": lambda: ds.GeneratorDataset(lambda: iter(PAIRS), ["x", "y"]).shuffle(9).batch(10),
    "loader": lambda: stoker.Loader(stoker.from_arrays((X, Y)), 10, shuffle=True),
    "loader of an object": lambda: stoker.Loader(PAIRS, 10, shuffle=True, output="torch"),
    "loader of a stream": lambda: stoker.Loader(stoker.from_iterable(lambda: iter(PAIRS)), 10, shuffle=True),
    "loader of a flow": lambda: stoker.Loader(stoker.from_arrays({"x": X, "y": Y}).stream(), 10, shuffle=True),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
each_mode = pytest.mark.parametrize("sink", [True, False])


def classifier(**options):
    torch.manual_seed(0)
    net = torch.nn.Linear(3, 2)
    return ds.Model(net, torch.nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.5), **options)


def fed(data, epoch, **options):
    seen = []
    ds.Model(lambda x, y: seen.append(x.tolist())).train(epoch, data, **options)
    return seen


@each_mode
def test_the_network_is_called_on_each_row_in_turn(sink):
    rows, seen = np.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], np.float16), []
    dataset = ds.NumpySlicesDataset(rows, column_names=["data"], shuffle=False)
    ds.Model(seen.append).train(epoch=1, train_dataset=dataset, dataset_sink_mode=sink)
    assert [row.tolist() for row in seen] == rows.tolist() and seen[0].dtype == torch.float16


@each_source
def test_both_modes_train_to_the_weights_of_a_plain_loop(source, our_threads):
    models = classifier(), classifier(), classifier()
    models[0].train(3, source())
    models[1].train(3, source(), dataset_sink_mode=False)
    net = models[2].train_network
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for x in map(torch.tensor, fed(source(), 3)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
    assert all(torch.equal(model.train_network.weight, net.weight) for model in models[:2])
    assert not our_threads()


def test_a_flow_on_several_ranks_needs_a_count_of_steps_and_a_pipeline_needs_it_cached():
    flow = stoker.from_arrays({"x": X, "y": Y}).filter(lambda batch: batch["y"] == 1)
    endless = iter(stoker.Loader(flow, 4, epochs=None, rank=1, world_size=2))
    loader = stoker.Loader(flow, 4, rank=1, world_size=2)
    with pytest.raises(ValueError, match="sink_size="):
        fed(loader, 1)
    assert fed(loader, 4, sink_size=5) == [next(endless)["x"].tolist() for _ in range(20)]
    for make in (ds.StokerDataset, lambda rows: ds.GeneratorDataset(rows, ["x", "y"])):
        with pytest.raises(TypeError, match="call cache first"):
            list(make(flow))


@each_source
def test_sink_size_cuts_the_same_stream_into_other_epochs(source):
    whole = fed(source(), 3)
    assert len(whole) == 21 and whole[:7] != whole[7:14]
    assert fed(source(), 4, sink_size=5) == whole[:20]
    assert fed(source(), 3, sink_size=5, dataset_sink_mode=False) == whole
    if isinstance(source(), ds.Dataset):
        assert fed(source(), 3, initial_epoch=1) == whole[7:]
        assert fed(source(), 4, sink_size=5, initial_epoch=2) == whole[10:20]
        assert fed(source().repeat(), 3) == whole


@each_mode
@each_source
def test_batches_go_to_the_networks_device(source, sink):
    devices, net = set(), torch.nn.Linear(3, 2, device="meta")
    net.register_forward_pre_hook(lambda _, inputs: devices.add(inputs[0].device.type))
    ds.Model(net, lambda out, y: devices.add(y.device.type)).train(1, source(), dataset_sink_mode=sink)
    ds.Model(lambda x, y: devices.add(x.device.type), device="meta").train(1, source(), dataset_sink_mode=sink)
    assert devices == {"meta"}


@each_mode
@pytest.mark.parametrize("wrap", [lambda rows: ds.GeneratorDataset(rows, "x"), lambda rows: stoker.Loader(rows, 1)])
def test_only_sink_mode_loads_during_a_step_and_across_an_epochs_end(wrap, sink):
    readers, steps, next_epoch = [], [], threading.Event()

    class Rows:
        def __len__(self):
            return 3

        def __getitem__(self, row):
            readers.append(threading.current_thread())
            if len(readers) > 3:
                next_epoch.set()
            return row

    def step(_):
        steps.append(len(readers))
        assert not sink or len(steps) != 3 or next_epoch.wait(20)

    ds.Model(step).train(2, wrap(Rows()), dataset_sink_mode=sink)
    assert len(readers) == 6 and len(set(readers)) == 1 and (readers[0] is not threading.current_thread()) == sink
    assert sink or steps == [1, 2, 3, 4, 5, 6]


@each_mode
@pytest.mark.parametrize("name", ["loader", "loader of an object", "loader of a stream"])
def test_a_callback_can_save_a_loaders_state(name, sink):
    loader, states = SOURCES[name](), []

    class Save(ds.Callback):
        def step_end(self, context):
            states.append(loader.state_dict())

    whole = fed(loader, 2, callbacks=Save(), dataset_sink_mode=sink)
    assert loader.epoch == 2 and fed(loader, 1) == fed(SOURCES[name](), 3)[14:]
    resumed = SOURCES[name]()
    resumed.load_state_dict(states[2])
    assert fed(resumed, 2, dataset_sink_mode=sink) == whole[3:]


def test_a_loader_is_left_as_its_own_loop_would_leave_it():
    def order(loader):
        return [x.tolist() for x, _ in loader.tuples()]

    resumed, plain = SOURCES["loader"](), SOURCES["loader"]()
    next(iter(plain))
    resumed.load_state_dict(plain.state_dict())
    assert fed(resumed, 1, sink_size=2) == order(SOURCES["loader"]())[1:3]
    plain.set_epoch(1)
    assert order(resumed) == order(plain)
    assert isinstance(next(resumed.tuples())[0], np.ndarray)
    resumed.close()
    with pytest.raises(RuntimeError, match="closed"):
        fed(resumed, 1)


def test_hooks_come_in_order_and_a_stop_follows_the_step():
    events = []

    class Log(ds.Callback):
        def __exit__(self, *_):
            events.append("exit")

    def hook(name):
        def log(self, context):
            run = context.original_args()
            events.append(f"{name} {run.cur_epoch_num}.{run.cur_step_num}/{run.batch_num}")
            if run.cur_step_num == 3:
                context.request_stop()

        return log

    for name in ("begin", "epoch_begin", "step_end", "epoch_end", "end"):
        setattr(Log, name, hook(name))
    ds.Model(abs).train(5, ds.GeneratorDataset(lambda: iter([1, 2]), "x"), Log())
    assert ", ".join(events) == (
        "begin 0.0/2, epoch_begin 1.0/2, step_end 1.1/2, step_end 1.2/2, epoch_end 1.2/2, "
        "epoch_begin 2.2/2, step_end 2.3/2, epoch_end 2.3/2, end 2.3/2, exit"
    )


def test_fit_evaluates_prints_and_predicts(capsys):
    own = {"accuracy": ds.Accuracy(), "loss": ds.Loss(), "mine": lambda out, y: (out.argmax(1) == y).float()}
    model, valid = classifier(metrics=own, progress=True), ds.NumpySlicesDataset((X, Y), shuffle=False).batch(32)
    model.fit(4, SOURCES["arrays"](), valid, 2, [ds.LossMonitor(10), ds.TimeMonitor()])
    out, err = capsys.readouterr()
    assert re.findall(r"epoch: (\d) step: (\d), loss is", out) == [("2", "3"), ("3", "6")]
    assert re.findall(r"Eval result: epoch (\d)", out) == ["2", "4"] and out.count("Train epoch time") == 4
    assert "epoch 4/4" in err and "7/7" in err
    scores = model.predict(valid)
    assert torch.allclose(scores, model.predict(X), atol=1e-6) and not scores.requires_grad
    accuracy, loss = (scores.argmax(1).numpy() == Y).mean(), torch.nn.functional.cross_entropy(scores, torch.tensor(Y))
    assert model.eval(valid) == pytest.approx({"accuracy": accuracy, "loss": loss.item(), "mine": accuracy})
    assert accuracy > 0.9 and model.train_network.training


@pytest.mark.parametrize(
    "make",
    [
        lambda: ds.NumpySlicesDataset((X, Y)).batch(32),
        lambda: ds.NumpySlicesDataset((X, Y), shuffle=False).shuffle(9).batch(32),
        lambda: ds.GeneratorDataset(PAIRS, ["x", "y"], num_shards=2, shard_id=0).batch(32),
        lambda: ds.StokerDataset(stoker.from_arrays((X, Y))).batch(32),
        SOURCES["loader"],
    ],
)
def test_predict_refuses_rows_that_come_shuffled(make):
    with pytest.raises(ValueError, match="shuffle=False"):
        classifier().predict(make())


def test_a_look_at_a_loader_costs_the_training_no_epoch():
    next(iter(loader := SOURCES["loader"]()))
    classifier().train(2, loader)
    assert loader.epoch == 2


def test_an_eval_network_and_autocast():
    model = ds.Model(abs, eval_network=lambda x, y: (y, x[:, 0], 0), eval_indexes=[2, 1, 0], metrics={"mae"})
    assert model.eval(SOURCES["loader"]())["mae"] == pytest.approx(np.abs(X[:, 0] - Y).mean())
    assert classifier(amp_level="O1").predict(X).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda data: classifier().train(1, data.project("column_0")), ValueError, "2 columns"),
        (lambda data: classifier().train(1, data.skip(99)), ValueError, "empty"),
        (lambda data: classifier().train(1, data.filter(lambda *_: False), sink_size=3), ValueError, "empty"),
        (lambda data: classifier().train(1, data, sink_size=0), ValueError, "sink_size"),
        (lambda data: classifier().train(1, data, initial_epoch=1), ValueError, "initial_epoch"),
        (lambda data: classifier().train(1, data, ds.LossMonitor), TypeError, "instances"),
        (lambda data: classifier().train(1, PAIRS), TypeError, "stoker.Loader"),
        (lambda data: classifier().eval(data), ValueError, "metrics"),
        (lambda data: classifier(metrics={"luck"}), ValueError, "accuracy"),
        (lambda data: classifier(device="cuda:99"), ValueError, "cuda:99"),
        (lambda data: ds.Model(lambda *_: np.nan).train(1, data, ds.LossMonitor()), ValueError, "loss is nan"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_thread(attempt, error, words, our_threads):
    with pytest.raises(error, match=words):
        attempt(SOURCES["arrays"]())
    assert not our_threads()
