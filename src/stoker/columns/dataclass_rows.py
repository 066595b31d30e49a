"""Taking a dataclass apart into its fields, and making one from them."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def has_fields(value: Any) -> bool:
    """Say whether a value is an instance of a dataclass that has fields, and is no container of another kind."""
    fields = getattr(type(value), "__dataclass_fields__", None)
    return bool(fields) and not isinstance(value, Mapping | tuple | list)


def fields_of(record: Any) -> dict[str, Any]:
    """Return the value of each field of a dataclass, uncopied."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def with_fields(kind: type, values: Mapping[str, Any]) -> Any:
    """Return an instance of a dataclass, even a frozen one. Its `__post_init__` is meant for a row, and is not run."""
    record: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record
