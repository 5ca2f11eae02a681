"""A store's documents, in a table."""

from collections.abc import Sequence

from rehit.stores.documents import Documents, Edit
from rehit.stores.sqlite.database import Database
from rehit.stores.sqlite.schema import IN_LIST, as_json

_READ = f"SELECT name, CAST(data AS BLOB) FROM documents WHERE name {IN_LIST}"


class SqliteDocuments(Documents):
    def __init__(self, database: Database) -> None:
        self._database = database

    def names(self) -> list[str]:
        return [name for (name,) in self._database.read("SELECT name FROM documents")]

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(dict(self._database.read(_READ, (as_json(names),))).get, names))

    def update(self, name: str, edit: Edit) -> None:
        with self._database.transaction() as connection:
            old = dict(connection.execute(_READ, (as_json([name]),))).get(name)
            if (new := edit(old)) is None:
                connection.execute("DELETE FROM documents WHERE name = ?", (name,))
            elif new != old:
                connection.execute("REPLACE INTO documents VALUES (?, ?)", (name, new))
