"""A classifier on a SQL table with categories, nulls and normalised features.

Needs the extras `sql` and `torch`.
"""

import sqlite3
import tempfile
from contextlib import closing

import numpy as np
import torch

import stoker

FEATURES = ["age", "spend", "visits"]


def make_table(path, count=20_000):
    """Made-up customers. Whether one leaves depends on all four columns."""
    generator = np.random.default_rng(0)
    age, spend = generator.integers(18, 80, count), generator.normal(900, 300, count)
    visits, plan = generator.poisson(3, count), generator.choice(["free", "pro", "team"], count)
    left = (age - 49) / 18 - (spend - 900) / 300 - visits / 2 + 3 * (plan == "free") > 0
    unknown = generator.random(count) < 0.02
    columns = [age, np.where(unknown, None, spend), np.where(visits == 0, None, visits), plan, left]
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE customers (age INTEGER, spend REAL, visits INTEGER, plan TEXT, churned INTEGER)")
        rows = zip(*(column.tolist() for column in columns), strict=True)
        database.executemany("INSERT INTO customers VALUES (?, ?, ?, ?, ?)", rows)


def mean_and_deviation(data):
    """Of each feature, leaving out what is missing. One pass, a batch at a time."""
    count = total = squares = 0
    for batch in data.select("x").batches():
        x = batch["x"].astype(np.float64)
        count, total, squares = count + np.isfinite(x).sum(0), total + np.nansum(x, 0), squares + np.nansum(x**2, 0)
    mean = total / count
    return mean.astype(np.float32), np.sqrt(squares / count - mean**2).astype(np.float32)


class Classifier(torch.nn.Module):
    def __init__(self, plans):
        super().__init__()
        self.linear, self.plan = torch.nn.Linear(len(FEATURES), 2), torch.nn.Embedding(plans, 2)

    def forward(self, x, plan):
        return self.linear(x) + self.plan(plan)


def main(folder):
    make_table(f"{folder}/shop.db")
    table = stoker.sql(f"sqlite:///{folder}/shop.db", "customers")
    # A customer with no visits on record made none. An unknown spend stays NaN until it is normalised.
    train, test = table.fill_null({"visits": 0}).stack("x", FEATURES).split([0.8, 0.2])

    # The categories and the statistics come from the training rows alone.
    plans = train.distinct("plan")
    mean, deviation = mean_and_deviation(train)

    def normalise(batch):
        return batch | {"x": (batch["x"] - mean) / deviation}

    train, test = (
        part.encode("plan", plans, unknown=len(plans)).map(normalise).fill_null({"x": 0}) for part in (train, test)
    )

    torch.manual_seed(0)
    model = Classifier(len(plans) + 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for x, plan, churned in stoker.Loader(train, 256, shuffle=True, epochs=3, output="torch").tuples(
        "x", "plan", "churned"
    ):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, plan), churned).backward()
        optimizer.step()

    batches = stoker.Loader(test, 1024, output="torch").tuples("x", "plan", "churned")
    right = sum(int((model(x, plan).argmax(1) == churned).sum()) for x, plan, churned in batches)
    print(f"accuracy {right / len(test):.3f} on {len(test):,} held-out rows")
    table.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
