"""Where each release of anndata keeps what.

| Release | A table such as `obs` | A categorical column |
|---|---|---|
| Up to 0.6 | One array of records, whose first field is the index | Codes, with their names in `uns/NAME_categories` |
| 0.7 | A group with an array for each column | Codes, with an attribute that leads to their names |
| From 0.8 | The same | A group of `codes` and `categories` |
"""

from typing import NamedTuple

from stoker.errors import DataError
from stoker.sources.anndata.tree import Element, Tree

# The column of the cells' names, whatever the file calls that.
NAMES = "obs_names"


class Address(NamedTuple):
    """An element, or one field of an array of records."""

    path: str
    field: str | None = None

    def __str__(self) -> str:
        return self.path if self.field is None else f"{self.path}/{self.field}"


def is_anndata(tree: Tree) -> bool:
    """Before 0.8 nothing marked the root, so its tables tell."""
    if (obs := tree.element("obs")) is None or (var := tree.element("var")) is None:
        return False
    if encoding := required(tree, "").encoding:
        return encoding == "anndata"
    return "_index" in obs.attributes or bool(obs.fields and var.fields and tree.element("X"))


def required(tree: Tree, path: str) -> Element:
    if (element := tree.element(path)) is None:
        raise DataError(f"{tree.where} has no {path!r}, which AnnData needs; copy or write it again")
    return element


def index_of(tree: Tree, table: str) -> Address:
    element = required(tree, table)
    if element.fields:
        return Address(table, element.fields[0])
    return Address(f"{table}/{element.attributes.get('_index', '_index')}")


def columns_in(tree: Tree) -> tuple[dict[str, Address], dict[str, Address]]:
    """Return the columns that are read by default, and those that are read only by name."""
    usual = {"X": Address("X")} if _holds_values(tree, "X") else {}
    usual |= _members(tree, "layers") | {NAMES: (index := index_of(tree, "obs"))} | _table(tree, "obs")
    others = {str(index): index}
    for name, address in _members(tree, "obsm").items():
        is_table = address.field is None and required(tree, address.path).encoding == "dataframe"
        others |= _table(tree, address.path) if is_table else {name: address}
    if raw := next((path for path in ("raw/X", "raw.X") if _holds_values(tree, path)), None):
        others["raw/X"] = Address(raw)
    return usual, others


def genes_of(name: str, address: Address) -> str | None:
    """Return the table of the genes that a column has a value for each of, if it has."""
    if name == "raw/X":
        return f"{address.path[:-1]}var"
    return "var" if name == "X" or name.startswith("layers/") else None


def categories_of(tree: Tree, address: Address, element: Element) -> str | None:
    """Return where the names of an array of codes are, in the two older layouts."""
    if address.field is not None:
        path = f"uns/{address.field}_categories"
        return path if address.path == "obs" and tree.element(path) else None
    if "categories" in element.attributes:
        table, _, name = address.path.rpartition("/")
        return f"{table}/__categories/{name}"
    return None


def _holds_values(tree: Tree, path: str) -> bool:
    return (element := tree.element(path)) is not None and element.encoding != "null"


def _members(tree: Tree, path: str) -> dict[str, Address]:
    if (element := tree.element(path)) is None:
        return {}
    if element.shape is not None:
        return {f"{path}/{field}": Address(path, field) for field in element.fields}
    return {f"{path}/{name}": Address(f"{path}/{name}") for name in tree.children(path)}


def _table(tree: Tree, path: str) -> dict[str, Address]:
    element = required(tree, path)
    if element.fields:
        return {f"{path}/{field}": Address(path, field) for field in element.fields[1:]}
    return {f"{path}/{name}": Address(f"{path}/{name}") for name in element.attributes.get("column-order", ())}
