"""Noticing a split that would be left out because its files are in another format."""

from collections.abc import Sequence

from stoker.sources.finding.split_names import WORD, WORDS, words_in
from stoker.sources.finding.splits import ALL


def other_split(
    folder: str, chosen: Sequence[str], others: Sequence[str], wanted: str | None, notes: bool
) -> str | None:
    """Return one of `others` that is named after a split which `chosen` lack, and which may be the one wanted.

    With `notes`, a file such as `eval_results.json` counts only if it is named like a chosen file but for the split.
    """
    theirs = {file: splits for file in others if (splits := _splits_of(file[len(folder) :]))}
    ours = set().union(*(_splits_of(file[len(folder) :]) for file in chosen)) if theirs else set()
    if not ours:
        return None
    lacking = set().union(*theirs.values()) - ours
    if isinstance(wanted, str) and wanted != ALL:
        lacking &= _splits_of(wanted)
    forms = set(map(_form, chosen)) if notes and lacking else None
    files = (file for file, splits in theirs.items() if splits & lacking)
    return next((file for file in files if forms is None or _form(file) in forms), None)


def _splits_of(path: str) -> set[str]:
    """Return the splits that the names in a path speak of, each under the first of its synonyms."""
    return {WORDS.get(word, (word,))[0] for name in path.split("/") for word in words_in(name)}


def _form(path: str) -> tuple[str, ...]:
    """Return the names in a file's path, without split words and without its extensions."""
    *folders, name = (WORD.sub("", name) for name in path.split("/"))
    return *folders, name.partition(".")[0]
