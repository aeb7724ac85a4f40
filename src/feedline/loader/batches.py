"""Turning a request into batches.

`make_batches` reads all of a request's rows at once and then cuts them up, in a thread or in a worker process. A batch
must come out the same however many others were read with it.
"""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feedline._checks import check_int
from feedline._locks import ProcessLock
from feedline.dataset.map import global_seeds, seed_globals
from feedline.dataset.pipeline import (
    by_row,
    cut,
    read_by_halving,
    read_rows,
    where,
)
from feedline.dataset.stage import VALID, Request, Stage
from feedline.errors import ConfigError, DataError, RowError, StoreDownError, printable
from feedline.formats.columns import RowProblem, Table, copied
from feedline.loader.output import Output
from feedline.loader.schedule import Schedule, some_batches
from feedline.loader.working_set import Choice, choose_uses, placements_for, working_set
from feedline.storage.blocks import Placements, placed
from feedline.storage.threads import Meter, count_fetched, metered

if TYPE_CHECKING:
    from feedline.loader.lanes import OnlinePacks
    from feedline.loader.workers import Workers

Collate = Callable[[list[dict[str, Any]]], Any]

_STAND_INS_TRIED = 64
_ROWS_BEFORE_A_SHARE_COUNTS = 100

_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class BatchOptions:
    """These options say how rows become batches. They hold no device, so they can be sent to a worker process."""

    convert: Callable[[Table], Table]  # changes dtypes, for all the batches of a read at once
    collate: Collate | None
    masks: bool  # whether a bad row is replaced and marked, rather than raised
    finish: Callable[[Any], Any] | None = None  # an adapter's last change to each batch
    # `batch_at`, or a read begun before a seek, may run beside the prefetch.
    collate_lock: ProcessLock = field(default_factory=ProcessLock)


class ReadResult(NamedTuple):
    """A read gives its batches as far as the first error, so that those before a bad one are still delivered."""

    batches: list[Any]
    bad_rows: list[Sequence[str]]  # for each batch, what was wrong with each of its masked rows
    error: BaseException | None = None


class LoaderSetup(NamedTuple):
    """A setup holds all that a loader was made with. It has no position, so any thread may read through it."""

    stage: Stage
    schedule: Schedule
    options: BatchOptions
    output: Output
    workers: "Workers | None"
    bad_rows: "BadRowLimit | None"  # if they are masked
    meter: Meter
    placements: Placements  # where decoded blocks are kept

    @property
    def reads_in_order(self) -> bool:
        """Tells whether all reads must come from one thread, since users' code may keep state."""
        return self.options.collate is not None or self.stage.traits.reads_in_order

    def start(self) -> None:
        """Gets the workers and the output ready. It must run in the caller's thread, before any read."""
        if self.workers:
            work: Callable[[Any], Any] = partial(_make_in_worker, self.stage, self.options, self.placements)
            self.workers.start(self.online().serving(work) if self.stage.traits.packs_online else work, self.stage)
        self.output.start()

    def read(self, request: Request) -> ReadResult:
        """Makes a request's batches, here or in a worker, and prepares each for the output."""
        with metered(self.meter), placed(self.placements):
            if self.stage.traits.packs_online:
                result = self._with_online_packs(request)
            elif self.workers:
                result = _in_worker(self.workers, request)
            else:
                result = make_batches(self.stage, request, self.options)
        if isinstance(result.error, RowError) and not self.options.masks:
            _suggest_masking(result.error)
        prepared = []
        try:
            for batch in result.batches:
                prepared.append(self.output.prepare(batch))
        except Exception as error:
            return ReadResult(prepared, result.bad_rows[: len(prepared)], error)
        return ReadResult(prepared, result.bad_rows, result.error)

    def online(self) -> "OnlinePacks":
        from feedline.loader.lanes import OnlinePacks  # it costs import time only when it is used

        return OnlinePacks(self.stage, self.workers)

    def _with_online_packs(self, request: Request) -> ReadResult:
        """Finds the packs first. A fault in a lane is never masked, since the lane cannot go on past it."""
        online, count = self.online(), len(request.bounds) - 1
        try:
            task = online.task(request)
        except Exception as error:
            if count == 1 or isinstance(error, StoreDownError):
                return ReadResult([], [], error)
        else:
            if self.workers and (self.options.collate or online.needs_worker):
                return _in_worker(self.workers, task)
            result: ReadResult = online.serving(partial(make_batches, self.stage, options=self.options))(task)
            return result
        if (first := self._with_online_packs(some_batches(request, 0, count // 2))).error:
            return first
        rest = self._with_online_packs(some_batches(request, count // 2, count))
        return ReadResult(first.batches + rest.batches, first.bad_rows + rest.bad_rows, rest.error)

    def choices(self) -> list[Choice]:
        """Returns how this loader reads each source whose blocks are decoded."""
        return choose_uses(working_set(self.stage, self.schedule.sharding), self.workers is not None)

    def with_placements(self) -> "LoaderSetup":
        """Returns the setup with a placement of its own for each such source. The sources themselves do not change."""
        return self._replace(placements=placements_for(self.choices()))


def make_batches(stage: Stage, request: Request, options: BatchOptions) -> ReadResult:
    """Makes all of a request's batches from one read. If that fails, it reads them singly to find the one at fault."""
    if options.masks and request.valid is None:
        request = request._replace(valid=np.ones(len(request.positions), bool))
    count, request = len(request.bounds) - 1, request._replace(memo={} if options.masks else None)
    try:
        return ReadResult(_read_and_cut(stage, request, options), [()] * count)
    except Exception as error:
        if isinstance(error, StoreDownError) or (count == 1 and not options.masks):
            return ReadResult([], [], error)
    result = ReadResult([], [])
    try:
        for number in range(count):
            one = some_batches(request, number, number + 1)._replace(memo=request.memo)
            batch, bad_rows = _one_batch(stage, one, options)
            result.batches.append(batch)
            result.bad_rows.append(bad_rows)
    except Exception as error:
        return result._replace(error=error)
    return result


def _suggest_masking(error: RowError) -> None:
    """Says how to go on, unless `pack` has done so. Masking cannot help with the rows that `pack` fails on."""
    if not any("on_error='skip'" in note for note in getattr(error, "__notes__", ())):
        error.add_note("To train without bad rows, pass on_error='mask' to the loader.")


def valid_is_taken() -> ConfigError:
    return ConfigError(f"last='pad' and on_error='mask' add the column {VALID!r}, but the dataset has one already.")


def _in_worker(workers: "Workers", task: object) -> ReadResult:
    reply: tuple[ReadResult, int] = workers.run(task)
    count_fetched(reply[1])
    return reply[0]


def _make_in_worker(
    stage: Stage, options: BatchOptions, placements: Placements, request: Request
) -> tuple[ReadResult, int]:
    """Returns the batches in a form that can go back to the parent, and the bytes that were fetched for them."""
    from feedline.loader.workers import portable  # it costs import time

    with metered(meter := Meter()), placed(placements):
        result = make_batches(stage, request, options)
    return result._replace(error=result.error and portable(result.error)), meter.bytes


def _read_and_cut(stage: Stage, request: Request, options: BatchOptions) -> list[Any]:
    request = stage.prepared(request)
    if options.collate is None:
        batches: list[Any] = cut(stage, options.convert(stage.read(request)), request)
    else:
        batches = _collated(stage, request, options.collate, options.collate_lock)
    if request.valid is not None:
        for batch, (start, stop) in zip(batches, pairwise(request.bounds), strict=True):
            _add_valid(batch, request.valid[start:stop])
            if options.collate and request.excluded:  # a collator may make labels of its own
                request.excluded.remove_labels(batch, request.valid[start:stop])
    return list(map(options.finish, batches)) if options.finish else batches


def _collated(stage: Stage, request: Request, collate: Collate, lock: ProcessLock) -> list[Any]:
    rows, seeds, batches = read_rows(stage, request), global_seeds(request), []
    rows = copied(rows) if stage.traits.lends_values else rows
    with lock:
        for start, stop in pairwise(request.bounds):
            if seeds:
                seed_globals(seeds[start])
            try:
                batches.append(collate(rows[start:stop]))
            except RowProblem as problem:
                raise problem.error(f"Cannot use {where(stage, request, start + problem.row)}: {problem}.") from None
            except Exception as error:
                first = printable(where(stage, request, start))
                error.add_note(f"collate failed on the batch that begins with {first}.")
                raise
    return batches


def _add_valid(batch: Any, valid: np.ndarray) -> None:
    if not isinstance(batch, MutableMapping):
        raise ConfigError(
            f"exclude, last='pad' and on_error='mask' add {VALID!r} to each batch, so collate must return a dict, "
            f"not a {type(batch).__name__}."
        )
    if VALID in batch:
        raise valid_is_taken()
    batch[VALID] = valid


# Masking bad rows


class BadRowLimit:
    """This logs and counts masked rows as their batches are delivered, and stops a run that has too many."""

    def __init__(self, most: float) -> None:
        self._is_share = isinstance(most, float) and 0 < most <= 1
        self._most = most if self._is_share else check_int("max_bad_rows, unless it is a share such as 0.05,", most)
        self.count, self._rows = 0, 0
        # So many different rows are always allowed, however many epochs or evaluations meet them.
        self._tolerated = _ROWS_BEFORE_A_SHARE_COUNTS if self._is_share else self._most
        self._known: set[str] = set()

    def admit(self, batch_size: int, bad_rows: Sequence[str]) -> None:
        """Counts one batch, or raises a DataError and counts nothing if its bad rows pass the limit."""
        count, rows = self.count + len(bad_rows), self._rows + batch_size
        if len(self._known) <= self._tolerated:
            self._known.update(bad_rows)
        is_over = len(self._known) > self._tolerated and (not self._is_share or count > self._most * rows)
        if is_over and bad_rows:
            raise DataError(
                f"{count:,} of the {rows:,} rows that this loader has read are bad, which is more than "
                f"max_bad_rows={self._most} allows. Mend the data, or raise that. The latest: {bad_rows[-1]}"
            )
        self.count, self._rows = count, rows
        for reason in bad_rows:
            _log.warning("Masked a bad row. %s", printable(reason))


def _one_batch(stage: Stage, request: Request, options: BatchOptions) -> tuple[Any, list[str]]:
    """Returns a batch, in which a good row stands in for any masked one, and what was wrong with each of those."""
    read = partial(_try_rows, stage, options.collate is not None)
    try:
        return _read_and_cut(stage, request, options)[0], []
    except RowError as error:
        if not options.masks or request.valid is None:
            raise
        unmasked = request._replace(valid=None)
        _, bad = read_by_halving(lambda items: read(unmasked.part(items)), np.arange(len(request.positions)), error)
    is_good = np.ones(len(request.positions), bool)
    is_good[list(bad)] = False
    good = request.part(np.flatnonzero(is_good)[:1]) if is_good.any() else _stand_in(read, stage, request)
    positions = np.where(is_good, request.positions, good.positions)
    members = request.members
    if members is not None and good.members is not None:
        members = np.where(is_good, members, good.members)
    mended = Request.of(positions, request.epochs, None, request.bounds, request.valid & is_good, members)
    if members is not None and not is_good.any():  # many copies of another bucket's row could exceed the budget
        mended = mended.part(np.arange(1))
    (batch,) = _read_and_cut(stage, mended._replace(memo=request.memo), options)
    return batch, [reason for item, reason in bad.items() if request.valid[item]]


def _try_rows(stage: Stage, as_rows: bool, request: Request) -> None:
    """Reads some rows only to raise a RowError if any of them is bad."""
    _ = read_rows(stage, request) if as_rows else cut(stage, stage.read(request), request)


def _stand_in(read: Callable[[Request], None], stage: Stage, request: Request) -> Request:
    """Finds a readable row elsewhere in the epoch, so that a batch with no good row keeps its usual shape."""
    # A distant online pack would take reading all before it.
    stride = (stage.traits.lanes or 1) if stage.traits.packs_online else max(stage.length // _STAND_INS_TRIED, 1)
    for step in range(1, _STAND_INS_TRIED + 1):
        position = (request.positions[:1] + step * stride) % stage.length
        candidate = by_row(stage, Request.of(position, request.epochs)).part(np.arange(1))
        try:
            read(candidate)
            return candidate
        except RowError as its_error:
            error = its_error
    raise DataError(f"No row of this batch can be read, nor any of {_STAND_INS_TRIED} others. {error}") from error
