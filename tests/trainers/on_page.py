"""The recipes of docs/trainers.md."""

import contextlib
import re
from pathlib import Path

from tests.support import ROOT
from tests.trainers import support


def check_each_recipe_learns_and_runs_again_from_its_checkpoint(folder):
    data, *recipes = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "trainers.md").read_text(), re.DOTALL)
    assert len(recipes) == 4
    with contextlib.chdir(folder):
        for recipe in recipes:
            for _ in range(2):
                exec(data + recipe, names := {"__name__": "recipe"})
                assert names["error"] < 0.05, recipe
        assert all(Path(name).exists() for name in ("lightning/last.ckpt", "accelerate", "hf/checkpoint-20"))


if __name__ == "__main__":
    support.main(globals())
