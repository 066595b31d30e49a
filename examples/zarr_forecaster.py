"""A forecaster on sliding windows of a Zarr store, split by time.

Needs the extras `zarr` and `torch`.
"""

import tempfile

import numpy as np
import torch
import zarr

import stoker

HISTORY, HORIZON, SENSORS = 48, 6, 4


def make_store(path, hours=30_000):
    """Made-up sensors, each with a daily and a weekly cycle."""
    generator, time = np.random.default_rng(0), np.arange(hours)[:, None]
    cycles = np.sin(2 * np.pi * time / 24 + np.arange(SENSORS)) + 0.5 * np.sin(2 * np.pi * time / 168)
    readings = (cycles + generator.normal(0, 0.1, cycles.shape)).astype(np.float32)
    zarr.open_group(path, mode="w").create_array("readings", shape=readings.shape, dtype="f4", chunks=(512, SENSORS))[
        :
    ] = readings


def past_and_future(batch):
    by_sensor = batch["readings"].transpose(0, 2, 1)
    return {"past": by_sensor[..., :HISTORY], "future": by_sensor[..., HISTORY:]}


def main(folder):
    make_store(f"{folder}/sensors.zarr")
    series = stoker.open(f"{folder}/sensors.zarr", columns=["readings"])
    # Splitting comes first, so that no window holds hours of both parts.
    train, test = (
        part.sliding(HISTORY + HORIZON).map(past_and_future) for part in series.split([0.8, 0.2], shuffle=False)
    )

    torch.manual_seed(0)
    model = torch.nn.Linear(HISTORY, HORIZON)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for past, future in stoker.Loader(train, 128, shuffle=True, epochs=2, output="torch").tuples():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(past), future).backward()
        optimizer.step()

    error = baseline = 0.0
    with torch.no_grad():
        for past, future in stoker.Loader(test, 1024, output="torch").tuples():
            error += (model(past) - future).square().mean((1, 2)).sum().item() / len(test)
            baseline += (past[..., -1:] - future).square().mean((1, 2)).sum().item() / len(test)
    print(f"squared error {error:.4f}, against {baseline:.4f} for repeating the last value")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
