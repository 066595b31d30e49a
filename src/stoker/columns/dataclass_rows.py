"""Taking a dataclass apart into its fields, and making one from them."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any


def has_fields(value: Any) -> bool:
    """Say whether a value is a record: an instance of a dataclass that has fields, and is no array or container."""
    kind = type(value)
    return bool(getattr(kind, "__dataclass_fields__", None)) and not _is_container(kind)


def _is_container(kind: type) -> bool:
    """Say whether a class's fields are only how it keeps its items, as those of `zarr.Array` are."""
    is_array = any(hasattr(kind, name) for name in ("__array__", "__array_interface__", "__dlpack__"))
    return is_array or issubclass(kind, Collection) or (hasattr(kind, "__len__") and hasattr(kind, "__getitem__"))


def fields_of(record: Any) -> dict[str, Any]:
    """Return the value of each field of a dataclass, uncopied."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def with_fields(kind: type, values: Mapping[str, Any]) -> Any:
    """Return an instance of a dataclass, even a frozen one. Its `__post_init__` is meant for a row, and is not run."""
    record: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record
