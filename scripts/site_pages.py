"""MkDocs hooks for the pages that are not files in docs/: the README, the examples and the API reference."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "LICENSE": "licence.md"}
_LISTED = re.findall(r'^    "(\w+)",$', (ROOT / "src/stoker/__init__.py").read_text(), re.MULTILINE)
# The functions come first. `open` and `zip` are public, though `__all__` leaves them out.
_NAMES = ["open", *filter(str.islower, _LISTED), "zip", *(name for name in _LISTED if not name.islower())]
# Each page of the reference, and what it shows.
REFERENCE = {
    "stoker": [f"stoker.{name}" for name in _NAMES],
    **{
        f"stoker.{name}": [f"stoker.{name}"]
        for name in ("audio", "formats", "images", "ray", "readers", "testing", "compat.torch")
    },
    "stoker.compat.mindspore": ["stoker.compat.mindspore", "stoker.compat.mindspore.config"],
    "stoker.trainers": [f"stoker.trainers.{name}" for name in ("lightning", "accelerate", "transformers", "keras")],
}


def on_config(config):
    """Give the site the sections of the README's index, with their pages in its order."""
    index = (ROOT / "README.md").read_text().partition("## Manual")[2]
    sections = {
        title: [{name.replace("`", ""): page} for name, page in re.findall(r"\[([^]]+)\]\(docs/([^)#]+)\)", text)]
        for title, text in re.findall(r"### (.+)\n([^#]+)", index)
    }
    about = [*sections.pop("About"), {"Changes": "changelog.md"}, {"Licence": "licence.md"}]
    config.nav = [
        {"Start here": [{"Stoker": "index.md"}, *sections.pop("Start here")]},
        {"Guides": [*sections.pop("Guides"), {"Examples": "examples.md"}]},
        {"Reference": [{title: pages} for title, pages in sections.items()]},
        {"API": [{name: f"reference/{name}.md"} for name in REFERENCE]},
        {"About": about},
    ]


def on_files(files, config):
    pages = {page: (ROOT / name).read_text() for name, page in OUTSIDE.items()}
    pages["examples.md"] = "# Examples\n" + "".join(
        f"\n## {path.name} {{#{path.stem}}}\n\n```python\n{path.read_text()}```\n"
        for path in sorted(ROOT.glob("examples/**/*.py"))
    )
    for name, parts in REFERENCE.items():
        pages[f"reference/{name}.md"] = f"# {name}\n" + "".join(f"\n::: {part}\n" for part in parts)
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown, **_):
    """Links are written for a checkout, in which the README is one folder above the manual."""

    def moved(match):
        target = match[1].removeprefix("../").removeprefix("docs/")
        if target.partition("/")[0] == "examples":
            return "](examples.md" + (f"#{Path(target).stem}" if target.endswith(".py") else "")
        return f"]({OUTSIDE.get(target, target)}"

    return re.sub(r"\]\(([^)#:]+)(?=[)#])", moved, markdown)
