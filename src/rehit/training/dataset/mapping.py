"""Finds all that a map function's results depend on, besides the rows that it is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from rehit.library.fingerprint import FunctionFingerprint
from rehit.library.notices import warn
from rehit.library.reads import digest_of, unrecorded
from rehit.training.code import Code
from rehit.training.dataset.folder import Source, key_of
from rehit.training.dataset.options import BuildOptions


class MapWatcher:
    """Hashes a build's map function, and watches it run. `digest` is None if a change could go unnoticed."""

    def __init__(self, options: BuildOptions) -> None:
        self.digest: str | None = "none"
        self.has_state = False  # whether it has changed anything that it captures
        self.is_sound = True  # False once something that it reads has changed under it
        self._code = None if options.map is None else Code(options.map, options.map_version is not None)
        if not self._code:
            return
        identity = self._code.identity
        self.digest = key_of(identity.digest(), repr(options.map_version))
        self._first_state = FunctionFingerprint(options.map).finish()
        self._reads: set[str] = set()
        if identity.unstable and options.map_version is None:
            warn(
                f"The map function uses {identity.unstable[0]}, which has no stable hash, so it runs on "
                "every row at every build. To avoid that, name its version with --map-version (in Python, "
                "map_version=) and change the name whenever its results change."
            )
            self.digest = None

    def __call__(self, row: dict[str, Any]) -> Any:
        """Maps one row, inside `watching`."""
        assert self._code
        return self._context.run(self._code.function, row)

    @contextmanager
    def watching(self, source: Source) -> Iterator[None]:
        """Notes in `source` what the function reads while that file's rows are mapped."""
        if not self._code:
            yield
            return
        run = self._code.identity.start()
        with run:
            self._context = copy_context()  # reads are recorded in it alone, so the build's own are not
            with unrecorded():
                yield
        reads = run.finish()
        self.is_sound &= reads is not None
        self.has_state |= FunctionFingerprint(self._code.function).finish() != self._first_state
        # What it read for an earlier file may still be in its memory.
        self._reads.update(reads.names if reads else ())
        source.reads = tuple(sorted(self._reads))
        source.reads_digest = digest_of(source.reads)
