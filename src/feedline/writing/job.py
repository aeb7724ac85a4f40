"""One run of `fl.write`, from its arguments to the dataset in its place.

A job encodes a sample of the rows, cuts the dataset into parts by their size, has a pool write the parts to a hidden
folder, and then moves the files into place. A fingerprint of the data and the options tells whether it may go on from
the parts that a killed run left.
"""

import contextlib
import errno
import json
import os
import pickle
import types
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from feedline._callers import users_stack_level
from feedline._checks import check_flag, check_int, one_of
from feedline._progress import progress_bar
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.descriptions import difference
from feedline.dataset.exclude import Exclusions
from feedline.dataset.pipeline import sources_of
from feedline.dataset.stage import VALID, Stage
from feedline.errors import ConfigError, FeedlineError
from feedline.formats.memory import ArraySource
from feedline.formats.source import Source, portable_key
from feedline.loader.workers import Work
from feedline.order import ORDER_VERSION
from feedline.order.cached import code_of
from feedline.order.keys import digest_of_value
from feedline.storage.cache import in_bytes
from feedline.storage.threads import usable_cores
from feedline.writing.encodings import merge_kinds
from feedline.writing.format import OutputFormat, Schema, WrittenPart
from feedline.writing.mds import LARGEST_SHARD, MdsFormat
from feedline.writing.parts import Partitioning, PartWriter, RowSample
from feedline.writing.pools import Pool, ProcessPool, RayPool
from feedline.writing.staging import Staging, local_folder, refuse_hiding_sources, refuse_sources_in, replaceable
from feedline.writing.tokens import TokenFormat

_OPTIONS = {"mds": ("encodings", "compression", "hashes"), "tokens": ("column", "dtype")}
_SMALLEST_SHARD = 1 << 10
_MOST_WORKERS = 1 << 16

_VERSION = 1  # of the work folder, and of how parts are cut and encoded
_SIMPLE = (int, float, str, bytes, type(None))


@dataclass
class WriteJob:
    """A job is one call of `fl.write`. It keeps the parts that are finished, and the kinds of values seen so far."""

    stage: Stage
    format: OutputFormat
    folder: str
    shard_size: int | None
    overwrite: bool
    restart: bool
    _schema: Schema = field(default_factory=dict)
    _parts: dict[int, WrittenPart] = field(default_factory=dict)
    _warned_of: set[str] = field(default_factory=set)  # columns

    def run(self, pool_for: Callable[[Work], Pool]) -> dict[str, Any]:
        staging = Staging(self.folder)
        writer = PartWriter(self.stage, self.format, staging.work)
        with _explained(self.folder):
            refuse_sources_in(self.folder, self.stage)
            refuse_hiding_sources(self.folder, self.stage)
            if not os.path.isdir(staging.work):  # a refusal should not touch the folder
                replaceable(self.folder, self.overwrite)
            with staging.locked(), contextlib.closing(pool_for(writer)) as pool:
                return self._run(staging, pool)

    def _run(self, staging: Staging, pool: Pool) -> dict[str, Any]:
        (sample,) = [result for result in pool.run([None]) if result is not None]
        fingerprint = _fingerprint_of(self.stage, self.format, sample, self.shard_size)
        if staging.is_committed():  # an earlier run was killed while it put its dataset in place
            earlier, report = staging.publish()
            if not self.restart and not _difference_between(earlier, fingerprint):
                return {**report, "rows_resumed": report["rows"]}
        replaceable(self.folder, self.overwrite)
        self._resume(staging, fingerprint)
        partitioning = Partitioning.of(self.stage, sample, self.shard_size)
        resumed = sum(len(partitioning.rows_of(number)) for number in self._parts)
        for schema in (sample.schema, *(part.schema for part in self._parts.values())):
            self._widen(schema)
        doing = "Writing"
        while missing := self._missing(partitioning):
            self._write(missing, partitioning, staging, pool, doing)
            doing = "Rewriting with wider types"
        pool.close()
        return self._finish(staging, fingerprint, resumed)

    def _resume(self, staging: Staging, fingerprint: Any) -> None:
        self._parts = {} if self.restart else staging.parts()
        if not self._parts:
            staging.begin(fingerprint)
        elif reason := _difference_between(staging.fingerprint(), fingerprint):
            raise ConfigError(
                f"{self.folder} holds unfinished work that this cannot go on from: {reason}. Run it as it was begun, "
                "or discard that work with restart=True."
            )
        staging.sweep(list(self._parts.values()))

    def _widen(self, schema: Schema) -> None:
        if schema == self._schema:
            return
        self._schema = {name: merge_kinds(kinds, self._schema.get(name, kinds)) for name, kinds in schema.items()}
        for name, message in self.format.warnings(self._schema).items():
            if name not in self._warned_of:
                self._warned_of.add(name)
                warnings.warn(message, stacklevel=users_stack_level())

    def _missing(self, partitioning: Partitioning) -> list[int]:
        """Returns the parts to write, with those that were written before a later row called for another encoding."""
        done = set(self._parts)
        if self.format.parts_must_match:
            encodings = self.format.encodings(self._schema)
            done = {number for number in done if self.format.encodings(self._parts[number].schema) == encodings}
        return [number for number in range(partitioning.parts) if number not in done]

    def _write(self, numbers: list[int], partitioning: Partitioning, staging: Staging, pool: Pool, doing: str) -> None:
        done = partitioning.rows - sum(len(partitioning.rows_of(number)) for number in numbers)
        with progress_bar(doing, partitioning.rows, done=done) as bar:
            for part in pool.run(partitioning.task(number, self._schema) for number in numbers):
                if part:
                    staging.record(part, self._parts.get(part.number))
                    self._parts[part.number] = part
                    self._widen(part.schema)
                bar.miniters = 0  # so that its clock moves while no part ends
                bar.update(len(partitioning.rows_of(part.number)) if part else 0)

    def _finish(self, staging: Staging, fingerprint: Any, resumed: int) -> dict[str, Any]:
        if staging.parts().keys() != self._parts.keys():
            raise FeedlineError(f"Some of the files in {staging.work} have gone. Run the same again to make them anew.")
        parts = [self._parts[number] for number in sorted(self._parts)]
        moves = self.format.finish(parts, self._schema, staging.work, os.listdir(self.folder))
        report = {
            "folder": self.folder,
            "format": self.format.name,
            "rows": self.stage.length,
            "files": len(moves),
            "bytes": sum(os.path.getsize(os.path.join(staging.work, move.staged)) for move in moves),
            "encodings": self.format.encodings(self._schema),
            "rows_resumed": resumed,
        }
        staging.commit(moves, replaceable(self.folder, self.overwrite), outcome=(fingerprint, report))
        staging.publish()
        return report


@contextlib.contextmanager
def _explained(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FeedlineError(
                f"The disk of {folder} is full ({error.strerror}). Finished parts are kept: make room, and run the "
                "same again to resume."
            ) from error
        raise FeedlineError(f"Cannot write to {folder}: {error}. Any finished parts are kept.") from error


# Checking the arguments


def job_for(
    ds: Dataset, folder: Any, format: str, options: dict[str, Any], shard_size: Any, overwrite: bool, restart: bool
) -> WriteJob:
    """Checks the arguments of `fl.write`, and returns its job."""
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"fl.write takes a dataset and then a folder, and was given a {type(ds).__name__} first. "
            "Make a dataset with fl.open, fl.from_arrays or fl.from_source."
        )
    folder = local_folder(folder)
    if not (stage := stage_of(ds)).length:
        raise ConfigError("The dataset has no rows, and readers refuse an empty one.")
    if stage.traits.excludes and VALID in stage.columns:
        raise ConfigError("exclude puts a stand-in in a row's place, which would be written. Use select or filter.")
    if stage.traits.packs_online:
        raise ConfigError(
            "Online packs can only be read in order, and are new in each pass, so they are not written. Write the "
            "tokenized documents and pack those online, or leave online=True out to write each token once."
        )
    flags = check_flag("overwrite", overwrite), check_flag("restart", restart)
    return WriteJob(stage, _format(stage, format, options), folder, _shard_size(shard_size), *flags)


def pool_for(workers: int | None, ray: bool) -> Callable[[Work], Pool]:
    """Returns the kind of pool that the arguments of `fl.write` ask for."""
    fewest = 1 if check_flag("ray", ray) else 0
    count = None if workers is None else check_int("workers", workers, fewest, _MOST_WORKERS)
    if ray:
        return partial(RayPool, count=count)
    return Pool if count == 0 else partial(ProcessPool, count=count or usable_cores())


def _shard_size(given: Any) -> int | None:
    try:
        size = None if given is None else in_bytes(given)
    except ConfigError:
        raise ConfigError(f"shard_size must be a number of bytes, or a size such as '256MB', not {given!r}.") from None
    return size and check_int("shard_size, in bytes,", size, _SMALLEST_SHARD, LARGEST_SHARD)


def _format(stage: Stage, format: str, options: dict[str, Any]) -> OutputFormat:
    own = _OPTIONS[one_of("format", format, list(_OPTIONS))]
    if others := [name for name, value in options.items() if value is not None and name not in own]:
        raise ConfigError(f"The format {format!r} has no option {others[0]!r}. It has {' and '.join(map(repr, own))}.")
    if format == "tokens":
        return TokenFormat(options["column"], options["dtype"], stage.columns)
    tokenizes = bool(stage.traits.tokenizers)
    return MdsFormat(options["encodings"], options["compression"], options["hashes"], tokenizes)


# What must be the same for a run to go on from another's work


def _fingerprint_of(stage: Stage, format: OutputFormat, sample: RowSample, shard_size: int | None) -> Any:
    """Returns as JSON what must be the same for a run to go on from another's work. Paths and URLs are only hashed."""
    sources = [[None if s.in_memory else s.cache_key(), portable_key(s), _checksum(s)] for s in sources_of(stage)]
    functions = [[each.seed, *_function(each.call)] for each in stage.traits.functions]
    fingerprint = {
        "version": [_VERSION, ORDER_VERSION],
        "options": {"format": format.name, "shard_size": shard_size, **format.settings()},
        "pipeline": stage.describe(),
        "sources": digest_of_value(sources),
        "functions": digest_of_value(functions),
        "excluded": Exclusions(stage).digests,
        "sample": sample.digest,
    }
    return json.loads(json.dumps(fingerprint))


class _Checksum:
    """This file keeps only a checksum of what a pickler writes to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


class _ChecksumPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a tensor by its values, since its own pickle holds its address in memory."""
        is_tensor = type(value).__module__ == "torch" and hasattr(value, "numpy") and not isinstance(value, type)
        return (list, (value.numpy(),)) if is_tensor else NotImplemented


def _checksum(source: Source) -> int | str | None:
    """Returns a checksum of data that is held in memory.

    The source's own digest visits each number in Python, which takes longer than writing it.
    """
    if not isinstance(source, ArraySource):
        return None
    pickler = _ChecksumPickler(checksum := _Checksum(), 5)
    pickler.fast = True  # no memo, so that it does not matter which equal values are one object
    try:
        pickler.dump(source.arrays)
    except Exception:  # an object's own code may raise anything
        return source.cache_key()
    return checksum.value


def _function(fn: Any) -> Iterator[Any]:
    """Yields a function's code, and the numbers and strings that it names. What it calls shows only in the sample."""
    yield from code_of(fn)
    if isinstance(fn, types.FunctionType):
        named = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        yield [value for value in [*named, *map(_contents, fn.__closure__ or ())] if isinstance(value, _SIMPLE)]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _difference_between(saved: Any, fingerprint: Any) -> str | None:
    """Describes the first difference between two fingerprints, if there is one."""
    if not isinstance(saved, dict) or saved.get("version") != fingerprint["version"]:
        return "it was begun by another version of feedline"
    for name, value in fingerprint["options"].items():
        if (was := saved["options"].get(name)) != value:
            return f"{name} was {was!r}, and is now {value!r}"
    reasons = {
        "sources": "the source is another, or has changed",
        "functions": "a function of the pipeline has changed",
        "excluded": "other documents are excluded now",
        "sample": "the same rows come out differently now",
    }
    differing = (reason for key, reason in reasons.items() if saved.get(key, []) != fingerprint[key])
    return difference(saved["pipeline"], fingerprint["pipeline"]) or next(differing, None)
