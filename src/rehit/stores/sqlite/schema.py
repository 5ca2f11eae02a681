"""The tables of cache.sqlite. A change to them needs a new version in FORMATS, and a migration.

A put touches one page at a random place, in `slots`; every other table and index grows at its end. Entries
with equal labels share a row of `scopes`, so a tag on a million entries is stored once.
"""

import sqlite3

import msgspec
from xxhash import xxh3_64_intdigest

from rehit.core.entry import Selector
from rehit.stores.documents import END_USERS_TAGGED

FORMATS = ("1", "2")
IN_LIST = "IN (SELECT value FROM json_each(?))"
RECORD_COLUMNS = "CAST(head AS BLOB), CAST(body AS BLOB), parts"  # whatever damage has made of them
EVERYONE = ""  # in `usage`, the tenant whose rows are the sums of all

# A typical answer with its request takes just over half of a 4 KB page, and would waste the rest.
PRAGMAS = """
PRAGMA page_size = 8192;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -8192;
PRAGMA wal_autocheckpoint = 256;
PRAGMA journal_size_limit = 2500000;
"""

_FORMAT_1 = """
CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- By the hash of a key: where its entry is, and what eviction needs. `layer` is NULL if it is pinned.
CREATE TABLE slots (
    slot INTEGER PRIMARY KEY, entry INTEGER, scope INTEGER, layer TEXT,
    size INTEGER, cost REAL, hits INTEGER, used_at REAL
);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, slot INTEGER, key TEXT, scope INTEGER, parent TEXT, expires REAL,
    head BLOB, body BLOB
);
CREATE INDEX entries_by_scope ON entries (scope);
CREATE INDEX entries_by_expiry ON entries (expires) WHERE expires IS NOT NULL;
CREATE INDEX entries_by_parent ON entries (parent) WHERE parent IS NOT NULL;
CREATE TABLE scopes (
    id INTEGER PRIMARY KEY, tenant TEXT, layer TEXT, namespace TEXT, model TEXT, tags TEXT,
    UNIQUE (tenant, layer, namespace, model, tags)
);
CREATE TABLE usage (
    tenant TEXT, layer TEXT, pinned INTEGER, entries INTEGER, bytes INTEGER,
    PRIMARY KEY (tenant, layer, pinned)
) WITHOUT ROWID;

CREATE TABLE purges (at REAL, purge BLOB);
CREATE INDEX purges_by_time ON purges (at);
CREATE TABLE changes (id INTEGER PRIMARY KEY, token INTEGER, at REAL, batch BLOB);
INSERT INTO changes VALUES (1, random(), 0, x'');
CREATE TABLE counts (name TEXT PRIMARY KEY, value REAL) WITHOUT ROWID;
"""

_FORMAT_2 = """
-- The ids of the parts of a long request, as JSON; see parts.py.
ALTER TABLE entries ADD COLUMN parts TEXT;
CREATE TABLE parts (id INTEGER PRIMARY KEY, head BLOB, body BLOB);
CREATE TABLE part_uses (id INTEGER PRIMARY KEY, digest TEXT UNIQUE, uses INTEGER);
-- Where rows were deleted since the last erasure; see traces.py.
CREATE TABLE unswept (tree TEXT, block INTEGER, PRIMARY KEY (tree, block)) WITHOUT ROWID;
CREATE TABLE documents (name TEXT PRIMARY KEY, data BLOB);
"""


def slot_of(key: str) -> int:
    """Two keys that share a slot replace each other; a record names its key, so neither is served wrongly."""
    return xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) >> 1


def as_json(values: object) -> str:
    return msgspec.json.encode(values).decode()


def read_marks(connection: sqlite3.Connection) -> dict[str, str] | None:
    """None for a file with no tables."""
    if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return None
    return dict(connection.execute("SELECT name, value FROM marks"))


def create_tables(connection: sqlite3.Connection) -> None:
    for statement in (_FORMAT_1 + _FORMAT_2).split(";\n"):
        connection.execute(statement)
    connection.execute("INSERT INTO documents VALUES (?, 'done')", (END_USERS_TAGGED,))


def migrate(connection: sqlite3.Connection) -> None:
    """From format 1 to 2. No entry is rewritten."""
    for statement in _FORMAT_2.split(";\n"):
        connection.execute(statement)
    connection.execute("INSERT INTO unswept VALUES ('everything', 0)")
    connection.execute("UPDATE marks SET value = '2' WHERE name = 'format'")


def condition_for(selector: Selector) -> tuple[str, list[object]]:
    """The SQL condition for the selector's rows of `entries`, and its parameters."""
    conditions: list[str] = []
    parameters: list[object] = []
    for column in ("tenant", "layer", "namespace", "model"):
        if (value := getattr(selector, column)) is not None:
            conditions.append(f"{column} = ?")
            parameters.append(value)
    for tag in selector.tags:
        conditions.append("instr(tags, ?)")
        parameters.append(tags_text((tag,)))
    labels = " AND ".join(conditions)
    pinning = {None: "1", True: "+expires IS NULL", False: "+expires IS NOT NULL"}[selector.pinned]
    if selector.key is None:
        return pinning + (
            f" AND scope IN (SELECT id FROM scopes WHERE {labels})" if labels else ""
        ), parameters
    family = (
        "id IN (SELECT entry FROM slots WHERE slot = ? UNION ALL SELECT id FROM entries WHERE parent = ?) "
        f"AND EXISTS (SELECT 1 FROM scopes WHERE scopes.id = scope AND {labels or 1}) AND {pinning}"
    )
    return family, [slot_of(selector.key), selector.key, *parameters]


def tags_text(tags: tuple[str, ...]) -> str:
    """Each tag as JSON between newlines, which JSON cannot hold: a substring search finds whole tags only."""
    return "".join(f"\n{as_json(tag)}\n" for tag in sorted(set(tags)))
