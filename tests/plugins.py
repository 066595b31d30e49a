"""Laying a package out as an installer does, in a folder to put on `sys.path`."""

import shutil
import tomllib
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "column_folder"


def register(site, name, formats):
    (info := site / f"{name}-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    lines = (f"{format} = {target}\n" for format, target in formats.items())
    (info / "entry_points.txt").write_text("".join(["[stoker.formats]\n", *lines]))
    return site


def install_example(site):
    """With the entry points that its own pyproject.toml declares."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    register(site, "column_folder", project["entry-points"]["stoker.formats"])
    shutil.copy(EXAMPLE / "column_folder.py", site)
    return site
