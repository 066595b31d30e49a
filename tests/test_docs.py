"""Every Python block of the manual runs, as does every example."""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = ["torch", "jax", "pyarrow", "pandas", "scipy", "h5py", "zarr", "xarray", "PIL", "soundfile", "obstore", "yaml"]


def code_of(page):
    """The page's Python, on the lines that it has there."""
    return re.sub(
        r"```python\n(.*?)```|[^\n]", lambda m: f"\n{m[1]}" if m[1] else "", page.read_text(), flags=re.DOTALL
    )


def run(script, folder, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_the_pages_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(code_of(page))
    (tmp_path / "empty").mkdir()
    run(script, tmp_path / "empty")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)):
        assert (page.parent / target).exists(), target
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_tutorial_prints_what_it_says_with_no_extra(tmp_path):
    code = code_of(ROOT / "docs" / "tutorial.md")
    # Importing a name whose entry in sys.modules is None fails, as it does where the package is absent.
    (script := tmp_path / "page.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})){code}")
    assert run(script, tmp_path).splitlines() == re.findall(r"^print\(.*\)    # (.*)", code, re.MULTILINE)


def test_the_readme_quotes_the_fastest_other_loader_and_lists_each_loss(tmp_path):
    (readme := tmp_path / "README.md").write_text(PAGES[0].read_text())
    # Importing the benchmarks moves the cache folder, so that is done in another process.
    code = """
        import collections, pathlib, sys
        from benchmarks import harness, headlines
        speeds = {"Stoker": 60, "Grain, 2 threads": 30, "PyTorch": 10, "hand loop (take)": 80, "limit: a copy": 900}
        figures = collections.defaultdict(list, rows=harness.speeds_as_figures(speeds))
        headlines.write(pathlib.Path(sys.argv[1]), figures)
    """
    run("-c", ROOT, textwrap.dedent(code), readme)
    assert re.findall(r"performance.md#\w+\) (.*)", readme.read_text()) == [
        "| 60 rows/s | Grain | 30 rows/s | 2× |",
        "| a hand-written NumPy loop | 0.75× |",
    ]
    assert readme.read_text().partition("## Manual")[2] == PAGES[0].read_text().partition("## Manual")[2]


def test_the_classifier_learns_from_a_sql_table(tmp_path):
    assert float(re.search(r"accuracy (\S+)", run(ROOT / "examples" / "sql_classifier.py", tmp_path))[1]) > 0.9


def test_the_forecaster_beats_repeating_the_last_value(tmp_path):
    printed = run(ROOT / "examples" / "zarr_forecaster.py", tmp_path)
    model, baseline = map(float, re.search(r"error (\S+), against (\S+) ", printed).groups())
    assert model < baseline / 2


def test_the_gpts_loss_falls_and_is_the_same_when_it_is_stopped_and_resumed(tmp_path):
    script = ROOT / "examples" / "tiny_gpt.py"
    whole = run(script, tmp_path, "whole", "60")
    losses = list(map(float, re.findall(r"loss (\S+)", whole)))
    assert len(losses) == 60 and losses[-1] < losses[0] / 5
    assert run(script, tmp_path, "broken", "31") + run(script, tmp_path, "broken", "60") == whole


def test_the_lstm_learns_from_padded_batches(tmp_path):
    assert float(re.search(r"accuracy (\S+)", run(ROOT / "examples" / "lstm_classifier.py", tmp_path))[1]) > 0.95
