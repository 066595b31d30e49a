"""Values as MindSpore has them: every item of a row is an array, or a dict that is passed through."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import Array, is_tensor, tensor_to_array
from stoker.columns.ragged import Ragged

Row: TypeAlias = list[Any]


class PadRule(NamedTuple):
    """A shape of None, or an axis of None, is that of the longest row."""

    shape: tuple[int | None, ...] | None = None
    value: Any = None


def require_columns(call: str, wanted: Iterable[str], present: Collection[str]) -> None:
    try:
        arguments.require_columns(wanted, present)
    except ValueError as error:
        raise RuntimeError(f"{call}: {error}") from None


def failure(where: str, error: Exception) -> RuntimeError:
    """Return the RuntimeError with which MindSpore reports whatever the user's code raises."""
    return RuntimeError(f"{where} raised {type(error).__name__}: {error}")


def called(operation: str, function: Callable[..., Any], *values: Any) -> Any:
    try:
        return function(*values)
    except Exception as error:
        raise failure(f"{operation}({messages.name_of(function)})", error) from error


def as_value(item: Any, name: str) -> Any:
    """Return an item as a new array, as the user's code may use its array again and later steps may write to it."""
    if isinstance(item, dict):
        return item
    if type(item) is not np.ndarray:
        item = tensor_to_array(item) if is_tensor(item) else item.asnumpy() if hasattr(item, "asnumpy") else item
    try:
        array = np.array(item, order="C")
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.hasobject:
        raise TypeError(
            f"column {name!r} was given {item!r:.80}, which makes no array of numbers or strings; "
            "give numbers, strings, evenly nested lists of them, arrays or a dict"
        )
    return array


def as_row(items: Sequence[Any], names: Sequence[str], builder: str, argument: str) -> Row:
    if len(items) != len(names):
        raise RuntimeError(
            f"{builder} gave {messages.counted(len(items), 'item')} for {messages.counted(len(names), 'column')} "
            f"({messages.listing(map(repr, names))}); give a tuple with one item a column, or change {argument}"
        )
    return list(map(as_value, items, names))


def pad_rules(pad_info: Any, names: Sequence[str]) -> dict[str, PadRule]:
    """Return the rule for each column that is padded. None pads none, and an empty dict all."""
    if pad_info is None:
        return {}
    if not isinstance(pad_info, Mapping):
        raise TypeError(f'pad_info must be a dict such as {{"ids": ([128], 0)}}, not {pad_info!r}')
    require_columns("pad_info", pad_info, names)
    rules = {}
    for name, given in pad_info.items():
        if given is not None and not (isinstance(given, tuple | list) and len(given) == 2):
            raise ValueError(f"pad_info[{name!r}] must be (shape, value), not {given!r}")
        shape, value = given or (None, None)
        if not isinstance(shape, list | tuple | None):
            raise TypeError(f"the shape in pad_info[{name!r}] must be a list or None, not {shape!r}")
        if shape is not None:
            shape = tuple(
                None if axis in (None, -1) else arguments.integer("each axis in pad_info", axis, 1) for axis in shape
            )
        rules[name] = PadRule(shape or None, value)
    return rules or dict.fromkeys(names, PadRule())


def stacked(name: str, items: Sequence[Any], rule: PadRule | None = None) -> Any:
    """Return one column of a batch, from that of each row."""
    first = items[0]
    if isinstance(first, dict):
        if not all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
            raise RuntimeError(f"batch: the dicts in column {name!r} differ in their keys; give each the same ones")
        return {part: _stacked_part(f"{name}.{part}", [item[part] for item in items]) for part in first}
    if not all(isinstance(item, np.ndarray) for item in items):
        return np.fromiter(items, object, len(items))
    dtypes, shapes = {item.dtype for item in items if item.size} or {first.dtype}, {item.shape for item in items}
    if len({dtype.kind if dtype.kind in "SU" else dtype for dtype in dtypes}) > 1:
        found = " and ".join(sorted(map(str, dtypes)))
        raise RuntimeError(f"batch: column {name!r} holds both {found}; give every row the same dtype")
    if len(shapes) > 1 and (rule is None or len(set(map(len, shapes))) > 1):
        raise _uneven(name, shapes)
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    if rule is None or not first.ndim:
        return np.array(items, dtype)
    out = _blank(name, len(items), tuple(map(max, zip(*shapes, strict=True))), dtype, rule)
    for place, item in zip(out, items, strict=True):
        _put(place, item)
    return out


def _stacked_part(name: str, items: list[Any]) -> Any:
    try:
        return stacked(name, [as_value(item, name) for item in items])
    except (TypeError, RuntimeError):
        return items


def evened(name: str, column: Any, rule: PadRule | None) -> Any:
    """Return one column of a batch, from a Stoker column."""
    if isinstance(column, list):
        return np.array(column) if set(map(type, column)) == {str} else stacked(name, column, rule)
    if isinstance(column, Ragged):
        lengths, values = np.unique(column.lengths), column.values[column.offsets[0] : column.offsets[-1]]
        if len(lengths) > 1:
            raise _uneven(name, {(length, *values.shape[1:]) for length in lengths.tolist()})
        column = values.reshape(len(column), lengths[0], *values.shape[1:])
    if rule is None or rule.shape is None or column.ndim == 1:
        return column
    out = _blank(name, len(column), column.shape[1:], column.dtype, rule)
    _put(out, column)
    return out


def rows_of(column: Any) -> Sequence[Any]:
    """Return a column's rows. Those of a flat array are arrays too, with no axes."""
    if isinstance(column, list):
        return [np.array(item) if isinstance(item, str) else item for item in column]
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return [column[row, ...] for row in range(len(column))]
    return list(column)


def _uneven(name: str, shapes: Iterable[tuple[int, ...]]) -> RuntimeError:
    return RuntimeError(
        f"batch: the rows of column {name!r} differ in shape: {messages.listing(sorted(shapes), 4)}; "
        "use padded_batch, and name the column in pad_info or pass pad_info={}"
    )


def _blank(name: str, rows: int, longest: tuple[int, ...], dtype: np.dtype[Any], rule: PadRule) -> Array:
    wanted = rule.shape or (None,) * len(longest)
    if len(wanted) != len(longest):
        raise RuntimeError(f"pad_info gives {name!r} the shape {list(wanted)}, and its rows have {len(longest)} axes")
    shape = (rows, *(most if axis is None else axis for axis, most in zip(wanted, longest, strict=True)))
    if rule.value is None:
        return np.zeros(shape, dtype)
    value = np.array(rule.value)
    if (value.dtype.kind in "SU") != (dtype.kind in "SU") or (dtype.kind in "biu" and value.astype(dtype) != value):
        raise RuntimeError(f"pad_info pads {name!r} with {rule.value!r}, which {dtype} cannot hold; choose another")
    return np.full(shape, value, np.promote_types(dtype, value.dtype) if dtype.kind in "SU" else dtype)


def _put(out: Array, source: Array) -> None:
    common = tuple(map(slice, map(min, out.shape, source.shape)))
    out[common] = source[common]
