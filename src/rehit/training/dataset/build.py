"""Builds a data set: finds what the folder already holds of each file, and tokenises the rest."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from rehit.core.errors import ConfigError, InputError
from rehit.files.rows import BadRow
from rehit.files.source import Progress, suffix_of
from rehit.library.reads import digest_of
from rehit.training.dataset import folder as layout
from rehit.training.dataset.documents import DocumentReader
from rehit.training.dataset.encoding import Document
from rehit.training.dataset.folder import Folder, Manifest, Skipped, Source, file_digest, key_of, read_checked
from rehit.training.dataset.inputs import Input, local_inputs
from rehit.training.dataset.mapping import MapWatcher
from rehit.training.dataset.options import BuildOptions
from rehit.training.dataset.shards import SHARD_VERSION
from rehit.training.dataset.tokenizer import TokenizerSpec, resolve_tokenizer
from rehit.training.dataset.workers import ray_workers, thread_workers
from rehit.training.dataset.writer import ShardWriter

log = logging.getLogger("rehit")

_READER_VERSION = 2  # raise it when the same file and settings would give different documents
_SKIPPED_SHOWN = 5
_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")

_StrPath = str | os.PathLike[str]


class BuildReport(msgspec.Struct, kw_only=True):
    out: str
    fingerprint: str
    files: int
    documents: int
    tokens: int
    bytes: int
    shards_built: int
    shards_reused: int
    shards_damaged: int  # damaged shards that were built again
    empty: int  # rows with no text, or that the map function left out
    skipped: int  # bad rows
    first_skipped: list[str]


def build_dataset(
    files: _StrPath | Iterable[_StrPath],
    tokenizer: Any,
    out: _StrPath,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> BuildReport:
    """Tokenise files into shards. `options` are the flags of `rehit dataset build`. Any rank may call it.

    `tokenizer` is a name, a path, or a tokenizer object. `progress` gets bytes done and bytes in all.
    """
    settings = BuildOptions(**options)
    for name, value in (("tokenizer", tokenizer), ("out", out)):
        if isinstance(value, str) and not value.strip():  # most often an unset shell variable
            raise ConfigError(f"{name} must not be empty")
    inputs = _find_inputs([files] if isinstance(files, str | os.PathLike) else files, settings)
    folder = Folder(out)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.check_writable()
        with ExitStack() as stack:
            lock = FileLock(folder.path / "build.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                log.warning("Waiting for another build of %s", folder.path)
                stack.enter_context(lock)
            spec, kept_spec = resolve_tokenizer(tokenizer, folder)
            build = _Build(folder, spec, settings, stack)
            sources = build.run(inputs, progress or (lambda done, total: None))
            name = tokenizer if isinstance(tokenizer, str) else getattr(tokenizer, "name_or_path", "")
            return build.publish(sources, name, kept_spec)
    except OSError as error:
        where = error.filename or folder.path
        raise InputError(
            f"Cannot write {where}: {error.strerror or error}. Finished shards are kept"
        ) from error


def _find_inputs(patterns: Iterable[str | os.PathLike[str]], options: BuildOptions) -> list[Input]:
    """The local and remote files that the patterns match, in order. Each pattern's matches are sorted."""
    inputs: list[Input] = []
    for given in patterns:
        pattern = os.fspath(given).removeprefix("file://")
        if _URL.match(pattern):
            from rehit.training.dataset.downloads import Downloads

            inputs += Downloads(options).find(pattern)
        else:
            inputs += local_inputs(os.path.expanduser(pattern))
    if not inputs:
        raise InputError("Name at least one file to build from")
    return inputs


class _Build:
    def __init__(self, folder: Folder, spec: TokenizerSpec, options: BuildOptions, stack: ExitStack) -> None:
        self._folder, self._spec, self._options = folder, spec, options
        self._map = MapWatcher(options)
        self._reader = DocumentReader(spec, replace(options, map=self._map) if options.map else options)
        self._records: set[Path] = set()
        recipe = key_of(spec.fingerprint, str(options.eos), str(SHARD_VERSION))
        if options.ray:
            start_workers = partial(ray_workers, spec, options.eos, options.ray)
        else:
            start_workers = partial(thread_workers, spec, options.eos, options.workers)
        self._writer = ShardWriter(folder, recipe, start_workers, stack)
        reading = (_READER_VERSION, options.field, options.format, options.encoding, options.chat)
        mapping = self._map.digest
        self._settings = mapping and key_of(recipe, repr(reading), options.chat_template or "", mapping)
        self._chain = ""  # a digest of the files so far

    def run(self, inputs: list[Input], progress: Progress) -> list[Source]:
        sources, done, total = [], 0, sum(each.size for each in inputs)

        def within_file(position: int, _: int) -> None:
            progress(min(done + position, total), total)

        try:
            for each, recorded in zip(inputs, self._reusable(inputs), strict=True):
                source = recorded if recorded and not self._map.has_state else self._read(each, within_file)
                self._chain = key_of(self._chain, source.digest)
                source.name = each.name
                sources.append(source)
                done += each.size
                progress(done, total)
        except InputError:
            self._writer.finish()  # keep the work on what came before the fault
            raise
        self._writer.finish()
        return sources

    def publish(self, sources: list[Source], tokenizer: str, kept_spec: Path | None) -> BuildReport:
        folder, writer, spec = self._folder, self._writer, self._spec
        shards = [shard for source in sources for shard in source.shards]
        skipped = [f"{each.name}, {row.place}: {row.cause}" for each in sources for row in each.first_skipped]
        if not any(shard.tokens for shard in shards):
            why = f". Every row is empty or bad; the first bad one is {skipped[0]}" if skipped else ""
            where = sources[0].name if len(sources) == 1 else f"the {len(sources)} files"
            raise InputError(f"There is no text in {where}{why}")
        manifest = Manifest(
            format=layout.FORMAT,
            version=layout.FORMAT_VERSION,
            fingerprint=key_of(*(shard.name for shard in shards)),
            tokenizer=tokenizer,
            pad_id=next(each for each in (spec.pad_id, spec.eos_id, 0) if each is not None),
            sources=sources,
        )
        layout.write_atomically(folder.manifest, msgspec.json.encode(manifest))
        paths = {folder.shard(shard.name) for shard in shards}
        folder.remove_all_but(paths | self._records | {kept_spec or folder.manifest})
        return BuildReport(
            out=str(folder.path),
            fingerprint=manifest.fingerprint,
            files=len(sources),
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            bytes=sum(path.stat().st_size for path in paths),
            shards_built=len(writer.built),
            shards_reused=len(paths) - len(writer.built),
            shards_damaged=len(writer.damaged & writer.built),
            empty=sum(source.num_empty for source in sources),
            skipped=sum(source.num_skipped for source in sources),
            first_skipped=skipped[:_SKIPPED_SHOWN],
        )

    def _key(self, file: Input, digest: str | None) -> str | None:
        return self._settings and digest and key_of(self._settings, suffix_of(file.name), digest)

    def _reusable(self, inputs: list[Input]) -> Iterator[Source | None]:
        """Each file's record, where it still holds."""
        if self._options.map is None:
            return (self._recorded(each, each.known_digest()) for each in inputs)
        digests = [each.known_digest() or "" for each in inputs]
        sources = [self._recorded(each, digest) for each, digest in zip(inputs, digests, strict=True)]
        chains = accumulate(digests, key_of, initial="")
        orders = [(source and source.follows, chain) for source, chain in zip(sources, chains, strict=False)]
        # A function with state, such as the texts seen so far, must meet every row again if any has changed.
        has_state = any(follows is not None for follows, _ in orders)
        if has_state and (None in sources or any(follows not in (None, chain) for follows, chain in orders)):
            return iter([None] * len(inputs))
        return iter(sources)

    def _recorded(self, file: Input, digest: str | None) -> Source | None:
        key = self._key(file, digest)
        source = read_checked(self._folder.source(key), Source) if key else None
        if not key or source is None or (source.num_skipped and not self._options.skip_bad):
            return None
        if source.reads and digest_of(source.reads) != source.reads_digest:
            return None
        if not all(self._writer.holds(shard.name) for shard in source.shards):
            return None
        self._records.add(self._folder.source(key))
        return source

    def _read(self, file: Input, progress: Progress) -> Source:
        source = Source()
        with file.fetch() as path:
            digest = source.digest = file_digest(path)
            recorded = self._recorded(file, digest)
            if recorded and recorded.follows is None and not self._map.has_state:
                return recorded
            with self._map.watching(source):
                names = self._writer.add(self._documents(path, file.name, source, progress), file.name)
            if file_digest(path) != digest:
                raise InputError(f"{file.name} changed while it was being read. Run the build again")
        source.follows = self._chain if self._map.has_state else None
        key = self._key(file, digest) if self._map.is_sound else None

        def record() -> None:
            source.shards = [self._writer.ready[name] for name in names]
            if key:
                layout.write_checked(self._folder.source(key), replace(source, name=""))
                self._records.add(self._folder.source(key))

        self._writer.then(record)
        return source

    def _documents(self, path: Path, name: str, source: Source, progress: Progress) -> Iterator[Document]:
        def on_bad(error: BadRow) -> None:
            if not self._options.skip_bad:
                cause = f"{error.cause}. (--skip-bad leaves bad rows out.)"
                raise BadRow(error.file, error.line, cause, error.unit) from error.__cause__
            source.num_skipped += 1
            if len(source.first_skipped) < _SKIPPED_SHOWN:
                source.first_skipped.append(Skipped(f"{error.unit} {error.line}", error.cause))

        for document in self._reader.read(path, name, progress, on_bad):
            if document is None:
                source.num_empty += 1
            else:
                yield document
