"""PostgreSQL, through its ADBC driver."""

from collections.abc import Sequence

from stoker.arguments import need
from stoker.sources.sql import postgres_types, text
from stoker.sources.sql.adbc import AdbcConnection
from stoker.sources.sql.database import Database, Key, Relation, Selected, Types, key_of
from stoker.sources.sql.pool import Connection, Lost, Refused, Shared
from stoker.sources.sql.urls import Server

_SETTINGS = {
    "default_transaction_read_only": "on",
    # Names and keys are written as text, and must be read back as they were.
    "standard_conforming_strings": "on",
    "client_encoding": "UTF8",
    "DateStyle": "ISO",
    "extra_float_digits": "3",
    # Reads are short and run side by side already. The last two also keep the order of a scan fixed.
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "synchronize_seqscans": "off",
}
_CATALOGUE = """
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')
"""
# The primary key, or else the oldest unique index on columns that cannot be null.
_UNIQUE = """
    WITH usable AS (
        SELECT i.indexrelid, i.indisprimary, array_agg(a.attname::text ORDER BY k.place) AS names
        FROM pg_catalog.pg_index i
        CROSS JOIN unnest(i.indkey::int2[]) WITH ORDINALITY k(number, place)
        LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.number
        WHERE i.indrelid = {oid} AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND k.place <= i.indnkeyatts
        GROUP BY 1, 2 HAVING bool_and(coalesce(a.attnotnull, false))
    )
    SELECT names FROM usable ORDER BY indisprimary DESC, indexrelid
"""


class _Connection(AdbcConnection):
    def is_lost(self, problem: str) -> bool:
        try:
            list(self.stream("SELECT 1", 1))
        except Refused:
            return True
        return False


class Postgres(Database):
    format = "postgresql"

    def __init__(self, server: Server) -> None:
        super().__init__(server.name)
        self._server, self._database, self._reached = server, Shared(), False

    def connect(self, attempt: int) -> Connection:
        driver, server = need("adbc_driver_postgresql", "sql", "adbc-driver-postgresql"), self._server
        settings = ", ".join(f"set_config('{name}', '{value}', false)" for name, value in _SETTINGS.items())
        connection = None
        try:
            connection = _Connection(lambda: self._database.get(lambda: driver.connect(server.uri)), server.hide)
            list(connection.stream(f"SELECT {settings}", 1))
        except Refused as error:
            problem = str(error)
        else:
            self._reached = True
            return connection
        if connection is not None:
            connection.close()
        if self._reached:
            raise Lost(problem)
        raise ConnectionError(f"cannot connect to {self}: {problem}; check the host, port, database, user and password")

    def relations(self) -> dict[str, bool]:
        name = "CASE WHEN pg_table_is_visible(c.oid) THEN c.relname::text ELSE n.nspname || '.' || c.relname END"
        users = "n.nspname !~ '^pg_' AND n.nspname != 'information_schema' AND NOT c.relispartition"
        order = "ORDER BY pg_table_is_visible(c.oid) DESC, 1"
        return dict(self.rows(self, f"SELECT {name}, c.relkind = 'v' {_CATALOGUE} AND {users} {order}"))

    def find(self, name: str) -> Relation | None:
        """Try the name as it is, then `schema.name`, then each as SQL would spell it: quoted, or in any case."""
        visible, given = "CASE WHEN pg_table_is_visible(c.oid) THEN {} END", text.string(name)
        spellings = (
            visible.format("c.relname::text"),
            "n.nspname || '.' || c.relname",
            visible.format("quote_ident(c.relname)"),
            "quote_ident(n.nspname) || '.' || quote_ident(c.relname)",
        )
        folded = text.string(name.lower())
        tests = [f"{form} = {given}" for form in spellings] + [f"{form} = {folded}" for form in spellings[:2]]
        rank = "CASE " + " ".join(f"WHEN {test} THEN {at}" for at, test in enumerate(tests)) + " END"
        facts = "n.nspname::text, c.relname::text, c.oid::text, c.relkind::text, c.relhassubclass"
        view = "CASE c.relkind WHEN 'v' THEN pg_get_viewdef(c.oid) ELSE '' END"
        found = self.rows(self, f"SELECT {facts}, {view} {_CATALOGUE} AND {rank} >= 0 ORDER BY {rank}, 1 LIMIT 1")
        for schema, table, oid, letter, has_children, query in found:
            kinds = {"v": "view", "f": "foreign", "p": "partitioned"}
            kind = kinds.get(letter, "parent" if has_children else "table")
            label = f"{'view' if kind == 'view' else 'table'} {name!r} in {self}"
            return Relation(text.identifier(schema, table), label, kind, oid, text.is_ordered(query))
        return None

    def describe(self, relation: Relation) -> Types:
        names = self.column_names(relation)
        # COALESCE turns a domain into the type that it is built on.
        types = (f"format_type(pg_typeof(coalesce({text.column(name)}, NULL)), -1)" for name in names)
        nulls = f"(SELECT) AS one LEFT JOIN (SELECT * FROM {relation.sql} AS s LIMIT 0) AS s ON true"
        [(found,)] = self.rows(relation, f"SELECT ARRAY[{', '.join(types)}] FROM {nulls}")
        return dict(zip(names, found, strict=True))

    def find_key(self, relation: Relation, types: Types, names: Sequence[str] | None) -> Key | None:
        stored = relation.kind in ("table", "partitioned", "parent")
        unique = [found for (found,) in self.rows(relation, _UNIQUE.format(oid=relation.name))] if stored else []
        if names is None and not unique:
            return self._place(relation) if relation.kind == "table" else None
        names = list(names or unique[0])
        integer = len(names) == 1 and types[names[0]] in ("smallint", "integer", "bigint")
        # An index does not cover the tables that inherit from its own.
        return key_of(names, types, None if integer else _literal, names in unique and relation.kind != "parent")

    def _place(self, relation: Relation) -> Key:
        """Return a row's place, with the transaction that wrote it, as a place is used again.

        A rewrite moves every row.
        """
        storage = f"pg_relation_filenode({relation.name})::bigint"
        [(number,)] = self.rows(relation, f"SELECT {storage}")
        literal = "'''' || s.ctid::text || '''/*' || s.xmin::text || '*/'"
        return Key("ctid", ("s.ctid",), literal, ("tid",), enforced=True, one_range=True, guard=f"{storage} = {number}")

    def select(self, relation: Relation, types: Types, names: Sequence[str]) -> dict[str, Selected]:
        types = {name: types[name] for name in names}
        return postgres_types.select(self, relation, types)

    def among(self, key: Key, literals: list[str]) -> str:
        if key.literal is None:
            return f"{key.columns[0]} = ANY ('{{{','.join(literals)}}}'::bigint[])"
        if len(key.columns) == 1 and not key.types[0].endswith("[]"):
            return f"{key.columns[0]} = ANY (ARRAY[{','.join(literals)}]::{key.types[0]}[])"
        casts = ", ".join(f"column{at}::{kind}" for at, kind in enumerate(key.types, 1))
        return f"({', '.join(key.columns)}) IN (SELECT {casts} FROM (VALUES ({'),('.join(literals)})) AS v)"

    def stable_order(self, relation: Relation, types: Types) -> str:
        """Another plan gives another order, and each rank has its own plan."""
        if relation.ordered:
            return ""
        terms = (postgres_types.sortable(text.column(name), kind) for name, kind in types.items())
        return f"ORDER BY {', '.join(terms)}"


def _literal(name: str) -> str:
    return f"quote_literal({text.column(name)}::text)"
