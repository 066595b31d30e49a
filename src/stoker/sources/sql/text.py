"""Writing SQL, and the little that must be known of a user's."""

import re

# What only looks like code: comments, strings and quoted names.
_COMMENT = r"--[^\n]*|/\*.*?\*/"
_QUOTED = r"""\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|`[^`]*`|(?P<tag>\$(?:[A-Za-z_]\w*)?\$).*?(?P=tag)"""
_NOT_CODE = re.compile(f"(?P<comment>{_COMMENT})|{_QUOTED}", re.DOTALL)


def identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def column(name: str) -> str:
    """Every relation is read as `s`. Without that prefix SQLite takes a name that it does not know for a string."""
    return f"s.{identifier(name)}"


def string(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def balanced(operator: str, terms: list[str]) -> str:
    """Join any number of terms without reaching a limit on depth."""
    if len(terms) <= 16:
        return "(" + f" {operator} ".join(terms) + ")"
    middle = len(terms) // 2
    return f"({balanced(operator, terms[:middle])} {operator} {balanced(operator, terms[middle:])})"


def _code(query: str) -> str:
    """Return the query with its comments blanked and what it quotes filled in. Every character keeps its place."""
    return _NOT_CODE.sub(lambda found: (" " if found["comment"] else "?") * len(found[0]), query)


def subquery(query: str) -> str:
    code = _code(query).rstrip("; \t\r\n")
    if ";" in code:
        raise ValueError("query holds several statements; give one SELECT, with WITH for its steps")
    return f"(\n{query[: len(code)]}\n)"


def is_ordered(query: str) -> bool:
    """Return whether the query itself, and not just a part in brackets, has an ORDER BY."""
    depth = 0
    for token in re.findall(r"[()]|\border\s+by\b", _code(query), re.IGNORECASE):
        if token in "()":
            depth += 1 if token == "(" else -1
        elif not depth:
            return True
    return False
