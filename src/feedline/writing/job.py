"""One run of `fl.write`, from the sample to the dataset in its place."""

import contextlib
import errno
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline._progress import progress_bar
from feedline.dataset.base import Dataset
from feedline.errors import ConfigError, FeedlineError
from feedline.loader.processes.child import Work
from feedline.writing.destination import refuse_sources_in, replaceable
from feedline.writing.format import Format, Part, Schema
from feedline.writing.mds.inference import joined
from feedline.writing.parts import Cuts, PartWriter
from feedline.writing.pools import Pool
from feedline.writing.resuming import difference_between, fingerprint_of
from feedline.writing.staging import Staging

_PACKAGE = os.path.dirname(__file__)


@dataclass
class Job:
    dataset: Dataset
    format: Format
    folder: str
    shard_size: int | None
    overwrite: bool
    restart: bool
    _schema: Schema = field(default_factory=dict)
    _parts: dict[int, Part] = field(default_factory=dict)
    _warned_of: set[str] = field(default_factory=set)  # columns

    def run(self, pool_for: Callable[[Work], Pool]) -> dict[str, Any]:
        staging = Staging(self.folder)
        writer = PartWriter(self.dataset, self.format, staging.work)
        with _explained(self.folder):
            refuse_sources_in(self.folder, self.dataset)
            if not os.path.isdir(staging.work):  # a refusal should not touch the folder
                replaceable(self.folder, self.overwrite)
            with staging.locked(), contextlib.closing(pool_for(writer)) as pool:
                return self._run(staging, pool)

    def _run(self, staging: Staging, pool: Pool) -> dict[str, Any]:
        (sample,) = [result for result in pool.run([None]) if result is not None]
        fingerprint = fingerprint_of(self.dataset, self.format, sample, self.shard_size)
        if staging.is_committed():  # an earlier run was killed while it put its dataset in place
            earlier, report = staging.publish()
            if not self.restart and not difference_between(earlier, fingerprint):
                return {**report, "rows_resumed": report["rows"]}
        replaceable(self.folder, self.overwrite)
        self._resume(staging, fingerprint)
        cuts = Cuts.of(self.dataset, sample, self.shard_size)
        resumed = sum(len(cuts.rows_of(number)) for number in self._parts)
        for schema in (sample.schema, *(part.schema for part in self._parts.values())):
            self._widen(schema)
        doing = "Writing"
        while missing := self._missing(cuts):
            self._write(missing, cuts, staging, pool, doing)
            doing = "Rewriting with wider types"
        pool.close()
        return self._finish(staging, fingerprint, resumed)

    def _resume(self, staging: Staging, fingerprint: Any) -> None:
        self._parts = {} if self.restart else staging.parts()
        if not self._parts:
            staging.begin(fingerprint)
        elif reason := difference_between(staging.fingerprint(), fingerprint):
            raise ConfigError(
                f"{self.folder} holds unfinished work that this cannot go on from: {reason}. Run it as it was begun, "
                "or discard that work with restart=True."
            )
        staging.sweep(list(self._parts.values()))

    def _widen(self, schema: Schema) -> None:
        if schema == self._schema:
            return
        self._schema = {name: joined(kinds, self._schema.get(name, kinds)) for name, kinds in schema.items()}
        for name, message in self.format.warnings(self._schema).items():
            if name not in self._warned_of:
                self._warned_of.add(name)
                warnings.warn(message, stacklevel=_callers_level())

    def _missing(self, cuts: Cuts) -> list[int]:
        """The parts to write, with those that were written before a later row called for another encoding."""
        done = set(self._parts)
        if self.format.parts_must_match:
            encodings = self.format.encodings(self._schema)
            done = {number for number in done if self.format.encodings(self._parts[number].schema) == encodings}
        return [number for number in range(cuts.parts) if number not in done]

    def _write(self, numbers: list[int], cuts: Cuts, staging: Staging, pool: Pool, doing: str) -> None:
        done = cuts.rows - sum(len(cuts.rows_of(number)) for number in numbers)
        with progress_bar(doing, cuts.rows, done=done) as bar:
            for part in pool.run(cuts.task(number, self._schema) for number in numbers):
                if part:
                    staging.record(part, self._parts.get(part.number))
                    self._parts[part.number] = part
                    self._widen(part.schema)
                bar.miniters = 0  # so that its clock moves while no part ends
                bar.update(len(cuts.rows_of(part.number)) if part else 0)

    def _finish(self, staging: Staging, fingerprint: Any, resumed: int) -> dict[str, Any]:
        if staging.parts().keys() != self._parts.keys():
            raise FeedlineError(f"Some of the files in {staging.work} have gone. Run the same again to make them anew.")
        parts = [self._parts[number] for number in sorted(self._parts)]
        moves = self.format.finish(parts, self._schema, staging.work, os.listdir(self.folder))
        report = {
            "folder": self.folder,
            "format": self.format.name,
            "rows": len(self.dataset),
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


def _callers_level() -> int:
    """The `stacklevel` of the caller of `fl.write`."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return depth
