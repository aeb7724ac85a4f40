"""`fl.Loader` and `fl.EvalLoader`, and the `Internals` that adapters and commands use.

A loader holds a `Prefetcher`, which asks a `Schedule` for the next request and has `make_batches` read it.
"""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from feedline._checks import check_int, one_of
from feedline._signals import signal_handlers, signals_deferred
from feedline.dataset.dataset import Dataset, input_of, stage_of
from feedline.dataset.mix import rows_before
from feedline.dataset.pipeline import (
    Origin,
    by_row,
    name_of,
    origins_of,
)
from feedline.dataset.remix import Handover
from feedline.dataset.stage import VALID, Request, Stage
from feedline.errors import ConfigError, printable
from feedline.loader.advice import shuffle_warnings
from feedline.loader.batches import BadRowLimit, BatchOptions, Collate, LoaderSetup, valid_is_taken
from feedline.loader.growth import GrowthCheck
from feedline.loader.output import choose_output
from feedline.loader.prefetch import Prefetcher
from feedline.loader.ranks import Axes, check_unchanged, find_coordinates, mesh_coordinates
from feedline.loader.schedule import GlobalBatchSize, Schedule, step_sizes
from feedline.loader.state import RowCounts, State, from_bytes, restore, to_bytes
from feedline.order.steps import FOREVER, Cursor, Sharding, Timeline
from feedline.storage.blocks import Placements
from feedline.storage.threads import Meter

if TYPE_CHECKING:
    from feedline.loader.workers import Workers

Last = Literal["short", "drop", "pad"]
OnError = Literal["raise", "mask"]
OutputKind = Literal["numpy", "torch", "jax"]

T = TypeVar("T")

EPOCH_HOOKS: list[Callable[["Loader"], None]] = []
"""These run when a trainer announces an epoch to a loader. One may load a state into it if it has not moved yet."""

_MOST_WORKERS = 1024
_MOST_SKIPS_KEPT = 256  # each takes about 20 bytes of a state


class BaseLoader(ABC):
    """Both loaders check their arguments, find their rank and close in the same way."""

    def __init__(
        self,
        ds: Dataset,
        *,
        batch_size: int | None,
        global_batch_size: GlobalBatchSize | None,
        rank: int | None,
        world_size: int | None,
        mesh: Any,
        data_axes: Axes | None,
        last: Last,
        output: OutputKind,
        device: Any,
        collate: Collate | None,
        prefetch: int | None,
        locality: bool,
        workers: int,
        on_error: OnError,
        max_bad_rows: float,
    ) -> None:
        stage = _checked_stage(ds)
        if collate is not None and not callable(collate):
            raise ConfigError(f"collate must be a function of a list of rows, not {collate!r}.")
        masks = one_of("on_error", on_error, ("raise", "mask")) == "mask"
        adds_valid = one_of("last", last, ("short", "drop", "pad")) == "pad" or masks
        if adds_valid and not stage.traits.runs_users_code and VALID in input_of(ds).columns:
            raise valid_is_taken()

        chosen_output = choose_output(output, device, mesh, data_axes)
        chosen_output.check(stage)
        placed = mesh_coordinates(mesh, data_axes) or chosen_output.coordinates
        given = rank is not None or world_size is not None
        if placed and given:
            raise ConfigError("A mesh or a sharding decides rank and world_size, so leave those out.")
        self._coordinates = placed or find_coordinates(rank, world_size)
        self._detected = not placed and not given
        self._depth = None if prefetch is None else check_int("prefetch", prefetch)

        batch_size = _checked_batch_size(batch_size, stage)
        timeline = Timeline(len(ds), step_sizes(batch_size, global_batch_size, self.world_size), drop=last == "drop")
        if timeline.drop and max(timeline.sizes) > len(ds):
            raise ConfigError(
                f"With last='drop', a global batch of {max(timeline.sizes):,} would drop all {len(ds):,} rows. "
                "Use a smaller batch, or last='pad'."
            )
        sharding = Sharding(*self._coordinates, batch_size, stage.traits.lanes if locality else None, pad=last == "pad")
        schedule = Schedule(timeline, sharding)
        schedule.check_pieces(Cursor(0, 0, 0), chosen_output.pieces)
        schedule.check_tails(Cursor(0, 0, 0))

        options = BatchOptions(chosen_output.convert, collate, masks)
        bad_rows = BadRowLimit(max_bad_rows) if masks else None
        setup = LoaderSetup(stage, schedule, options, chosen_output, _workers(workers), bad_rows, Meter(), {})
        self._setup = setup.with_placements()
        for message in dict.fromkeys(shuffle_warnings(self._setup)):
            warnings.warn(printable(message), stacklevel=3)

    @property
    def rank(self) -> int:
        """Returns this process's data-parallel rank, which decides its slice of each step.

        Examples:
            >>> fl.Loader(fl.range(8), 2, rank=1, world_size=2).rank
            1
        """
        return self._coordinates.rank

    @property
    def world_size(self) -> int:
        """Returns the number of ranks that share out each step.

        Examples:
            >>> fl.Loader(fl.range(8), 2, rank=1, world_size=2).world_size
            2
        """
        return self._coordinates.world_size

    def close(self) -> None:
        """Stops reading ahead, and ends the workers. The position is kept, and iterating starts both again.

        Examples:
            >>> with fl.Loader(fl.range(8), 2) as loader:  # leaving the block closes it
            ...     batch = next(iter(loader))
        """
        for prefetcher in self._prefetchers():
            prefetcher.stop(wait=not self._setup.workers)
        if self._setup.workers:
            self._setup.workers.close()

    @abstractmethod
    def _prefetchers(self) -> list[Prefetcher]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_prefetcher(self) -> Prefetcher:
        return Prefetcher(self._setup, self._depth, self._coordinates if self._detected else None)

    def _replace_setup(self, setup: LoaderSetup) -> None:
        self._setup = setup
        for prefetcher in self._prefetchers():
            prefetcher.stop()
            prefetcher.setup = setup

    def _check_rank(self) -> None:
        if self._detected:
            check_unchanged(self._coordinates, ask_launcher=True)

    def _read_now(self, request: Request) -> Any:
        self._setup.start()
        if signal_handlers():  # one that asks for a state could not read its rows during this read
            self._setup.stage.describe()
        request = by_row(self._setup.stage, request._replace(bounds=[0, len(request.positions)]))
        batches, _, error = self._setup.read(request)
        if error:
            raise error
        return self._setup.output.deliver(batches[0])

    def _batches_in_epoch(self, epoch: int) -> int:
        self._check_rank()
        return self._setup.schedule.batches_left(Cursor(0, epoch, 0))


class Loader(BaseLoader):
    """A loader is a cursor over one rank's batches. Iterating continues where it stopped, and ends with the epoch.

    Args:
        batch_size: Rows in each batch of this rank.
        global_batch_size: Rows in a step over all ranks, up to 2^26, or a schedule [(first_row, size), ...] in rows of
            the run. With both sizes, a step is several micro-batches, equally many on every rank.
        rank, world_size: Data-parallel coordinates. By default the first of these decides: an initialised torch group;
            an initialised JAX group; RANK and WORLD_SIZE; the variables of Open MPI or MVAPICH; torch_xla's launcher;
            the variables of PMI; a Slurm step; a single process.
        mesh, data_axes: A torch or JAX device mesh, to take the coordinates from, and all the axes that split the data,
            by name or number. By default their names tell, ignoring case. The data is split by batch, data,
            data_parallel, ddp, dp, dp_replicate, dp_shard, replica, replicate and shard. It is shared along cp, mp, pp,
            seq, sp, stage and tp, and along context, model, pipeline, sequence and tensor with or without "_parallel".
            fsdp and hsdp split it in a JAX mesh, or beside a context or sequence axis. Any other axis must have size 1.
        last: What becomes of an epoch's partial last step: "short", "drop" or "pad".
        output, device: "numpy", "torch" or "jax", and where the arrays go. A JAX sharding gives global arrays.
        collate: Makes a batch from a list of rows, in place of stacking.
        prefetch: The most batches to read ahead, but at least a step for each worker; 0 reads in the caller's thread.
            The default is four reads of about 8 MB, or three of up to 32 MB once the caller is the slower.
        locality: Whether to sort each global batch by lane, which keeps each block on one rank.
        workers: Processes that make the batches, for heavy Python in `map`. With 0, threads do. They are forked on
            Linux. Elsewhere, or once JAX or Lance is imported, they are fresh interpreters that get a pickled copy of
            the dataset. They last until `close()`, or until their loader or process is gone. They ignore Ctrl-C,
            SIGTERM and SIGUSR1, so a trainer that handles those can still read. If one dies, that is an error, and
            iterating again starts new ones at the same batch.
        on_error: "raise", or "mask" to keep a bad row's place and mark it in the column `_valid`. Failures of I/O
            always raise: a missing, truncated or unreachable file, and from your function a system call's OSError, a
            timeout, an HTTP client's error, or an error raised from one of those. PyAV's errors about bytes in memory
            are bad rows. So is a null under `pad`; if it is not in `input_ids`, name the sequences in that call's
            `columns`.
        max_bad_rows: How many may be masked: a count, or a share of the rows that this loader has delivered. A share
            applies only after 100 bad rows. A row that comes round again adds to the share, but not to the count.

    Examples:
        >>> loader = fl.Loader(fl.range(8), global_batch_size=4, rank=1, world_size=2)
        >>> len(loader), list(loader)
        (2, [{'id': array([2, 3])}, {'id': array([6, 7])}])
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int | None = None,
        *,
        global_batch_size: GlobalBatchSize | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        data_axes: Axes | None = None,
        last: Last = "short",
        output: OutputKind = "numpy",
        device: Any = None,
        collate: Collate | None = None,
        prefetch: int | None = None,
        locality: bool = True,
        workers: int = 0,
        on_error: OnError = "raise",
        max_bad_rows: float = 0.05,
    ) -> None:
        super().__init__(
            ds,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            rank=rank,
            world_size=world_size,
            mesh=mesh,
            data_axes=data_axes,
            last=last,
            output=output,
            device=device,
            collate=collate,
            prefetch=prefetch,
            locality=locality,
            workers=workers,
            on_error=on_error,
            max_bad_rows=max_bad_rows,
        )
        self._prefetcher = self._new_prefetcher()
        self._anchor = Cursor(0, 0, 0)  # steps count from here
        self._earlier: tuple[Cursor, ...] = ()  # the anchors that skips have replaced, oldest first
        self._counts = RowCounts({}, 0, 0)  # at the anchor
        self._counted = self._anchor, self._anchor, self._counts  # the last counts, after their anchor and step
        self._remix: Handover | None = None
        self._restored = False
        self._growth = GrowthCheck(self._setup.stage) if self.world_size > 1 else None

    @property
    def epoch(self) -> int:
        """Returns the epoch of the next batch.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> len(list(loader)), loader.epoch
            (4, 1)
        """
        return self._prefetcher.cursor.epoch

    @property
    def step(self) -> int:
        """Returns the number of global batches delivered since the run began.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> next(iter(loader)), loader.step
            ({'id': array([0, 1])}, 1)
        """
        return self._prefetcher.cursor.step

    @property
    def sampler(self) -> Any:
        """Returns the object to which Lightning announces each epoch.

        Examples:
            >>> fl.Loader(fl.range(8), 2).sampler.set_epoch(3)  # as Lightning does
        """
        return SimpleNamespace(set_epoch=self._join_at)

    def __len__(self) -> int:
        """Counts the batches that this rank yields in the whole of the current epoch."""
        return self._batches_in_epoch(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        return _EpochIterator(self._prefetcher, self._watched(self._prefetcher.next_batch))

    def steps(self) -> Iterator[list[Any]]:
        """Yields the rest of this epoch, as a list of micro-batches for each step.

        Examples:
            >>> next(fl.Loader(fl.range(8), 2, global_batch_size=4).steps())
            [{'id': array([0, 1])}, {'id': array([2, 3])}]
        """
        self._check_rank()
        return _EpochIterator(self._prefetcher, self._watched(self._prefetcher.next_step))

    def stream(self, epochs: int | None = None) -> Iterator[Any]:
        """Yields batches across epochs, until the run as a whole has had `epochs` of them, or for ever.

        A resumed run thus ends where an unbroken one would. Nothing is read ahead past that end.

        Examples:
            >>> [batch["id"].tolist() for batch in fl.Loader(fl.range(3), 2).stream(epochs=2)]
            [[0, 1], [2], [0, 1], [2]]
        """
        end = FOREVER if epochs is None else check_int("epochs", epochs)
        self._prefetcher.end_with(end - 1)
        self._check_rank()
        return _EpochIterator(self._prefetcher, self._watched(self._prefetcher.next_batch), end)

    def seek(self, step: int) -> None:
        """Moves to the start of a step.

        A skip, a remix or a restore with another global batch size changes how steps map to rows, so seeking to a step
        before the last such change is an error.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> loader.seek(3)
            >>> loader.step, next(iter(loader))
            (3, {'id': array([6, 7])})
        """
        if (step := check_int("step", step)) < self._anchor.step:
            raise _before(f"Step {step:,}", self._anchor)
        self._prefetcher.move(self._cursor_at(step))

    def skip(self, steps: int) -> None:
        """Passes over the data of some steps, and leaves `step` as it is.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> loader.skip(3)
            >>> loader.step, next(iter(loader))
            (0, {'id': array([6, 7])})
        """
        if not (steps := check_int("steps", steps)):
            return
        timeline, here, counts = self._setup.schedule.timeline, self._prefetcher.cursor.step_start, self._counts_now()
        there = timeline.advance(here, steps)
        with signals_deferred():
            self._counts = counts._replace(skipped=counts.skipped + timeline.rows_between(here, there))
            if self._anchor.step < here.step:
                self._earlier = (*self._earlier, self._anchor)[-_MOST_SKIPS_KEPT:]
            self._anchor = there._replace(step=here.step)
            self._prefetcher.move(self._anchor)

    def set_epoch(self, epoch: int) -> None:
        """Seeks to the first step of an epoch, unless the loader is in that epoch already.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> loader.set_epoch(10)
            >>> loader.step
            40
        """
        if (epoch := check_int("epoch", epoch)) == self.epoch:
            return
        if (epoch, 0) < (self._anchor.epoch, self._anchor.position):
            raise _before(f"The start of epoch {epoch:,}", self._anchor)
        self.seek(self._setup.schedule.timeline.start_of(epoch, self._anchor).step)

    def batch_at(self, step: int) -> Any:
        """Returns this rank's whole slice of a step, as one batch. The cursor stays where it is.

        This and `rows_at` reach back past the last 256 skips.

        Examples:
            >>> fl.Loader(fl.range(8), 2).batch_at(3)
            {'id': array([6, 7])}
        """
        return self._read_now(self._request_at(step))

    def rows_at(self, step: int) -> list[Origin]:
        """Returns the `source`, `file`, `row` and `row_in_source` of each row of `batch_at(step)`.

        For a pack these are of its first document, and `documents` has those of each segment.

        No data is read, except for online packs of a step that is not a recent one. Their `row_in_source` may be -1.

        Examples:
            >>> [origin.row_in_source for origin in fl.Loader(fl.range(8), 2).rows_at(3)]
            [6, 7]
        """
        request = self._request_at(step)
        return origins_of(self._setup.stage, request.positions, request.epochs)

    def stats(self) -> dict[str, Any]:
        """Returns row counts for the whole run on all ranks, and this loader's own masked rows, bytes and waiting.

        "rows" (those delivered, by source), "rows_dropped" and "rows_skipped" are computed from the order, so they
        survive a restore, and a seek counts as having delivered the steps before it. "rows" has one entry unless the
        pipeline ends in a `mix`, or in stages after one that keep rows in place. "rows_masked", "bytes_fetched" and
        "seconds_waited" are this loader's own.

        With `last="drop"`, each epoch's dropped tail has its own mix of sources. So the first call after a seek or a
        restore takes time by the number of epochs passed.

        Examples:
            >>> loader = fl.Loader(fl.mix({"code": fl.range(2), "web": fl.range(6)}), 2)
            >>> len(list(loader)), loader.stats()["rows"]
            (4, {'code': 2, 'web': 6})
        """
        counts, stage = self._counts_now(), self._setup.stage
        return {
            "rows": {name or name_of(stage): rows for name, rows in counts.delivered.items()},
            "rows_dropped": counts.dropped,
            "rows_skipped": counts.skipped,
            "rows_masked": self._setup.bad_rows.count if self._setup.bad_rows else 0,
            **({"documents_skipped": self._setup.online().skipped} if stage.traits.packs_online else {}),
            "bytes_fetched": self._setup.meter.bytes,
            "seconds_waited": self._prefetcher.seconds_waited,
        }

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch delivered. It is small, JSON-able and equal on every rank.

        A signal handler may call this. While the loader restores, skips, or reads the few rows of its fingerprint,
        handlers wait until it has finished, unless their signal comes twice.

        Examples:
            >>> loader = fl.Loader(fl.range(8), 2)
            >>> next(iter(loader)), loader.state_dict()["position"]
            ({'id': array([0, 1])}, 2)
        """
        cursor = self._prefetcher.delivered
        return State.of(self._setup, cursor, self._anchor, self._earlier, self._counts, self._remix).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], remix: bool = False) -> None:
        """Resumes from any rank's state, saved at any world size. On an error, nothing changes.

        With `remix`, a mixture may have new weights, sources or `epoch_size`. Each source goes on at its next unseen
        row, even one that was removed and has returned. The step, the epoch and the position in it carry on, and a
        position past the new epoch's end becomes the next epoch's start. If nothing has changed, it is a plain resume.

        The whole old pipeline, or any source, may become part of a new mixture, and a nested mixture may change as the
        outer one does. But a source cannot move from one mixture to another. Both mixtures need `redraw=True` and the
        same `distinct`, and with `group_size` the state must lie between two groups.

        Examples:
            >>> loader = fl.Loader(fl.range(8), global_batch_size=4)
            >>> next(iter(loader))
            {'id': array([0, 1, 2, 3])}
            >>> resumed = fl.Loader(fl.range(8), global_batch_size=4, rank=0, world_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> next(iter(resumed))
            {'id': array([4, 5])}
        """
        with signals_deferred():  # a handler would save the start of the run, or half of each state
            restored = restore(State.from_dict(state), self._setup, remix)
            restored.setup.schedule.check_pieces(restored.cursor, self._setup.output.pieces)
            self._replace_setup(restored.setup)
            self._prefetcher.move(restored.cursor)
            self._anchor, self._earlier = restored.anchor, restored.earlier
            self._counts, self._remix = restored.counts, restored.remix
            self._restored = True

    def get_state(self) -> bytes:
        """Returns `state_dict()` as JSON bytes.

        Examples:
            >>> type(fl.Loader(fl.range(8), 2).get_state())
            <class 'bytes'>
        """
        return to_bytes(self.state_dict())

    def set_state(self, state: bytes, remix: bool = False) -> None:
        """Does what `load_state_dict` does, from JSON bytes.

        Examples:
            >>> saved = fl.Loader(fl.range(8), 2).get_state()
            >>> fl.Loader(fl.range(8), 2).set_state(saved)
        """
        self.load_state_dict(from_bytes(state), remix)

    def _prefetchers(self) -> list[Prefetcher]:
        return [self._prefetcher]

    def _watched(self, take: Callable[[], T]) -> Callable[[], T]:
        return partial(self._growth.before, take, self._prefetcher) if self._growth else take

    @property
    def _is_fresh(self) -> bool:
        return not self._restored and not any(self._prefetcher.cursor)

    def _join_at(self, epoch: int) -> None:
        """Starts a fresh loader in the trainer's epoch. A loader that has a position keeps it."""
        for hook in EPOCH_HOOKS:
            hook(self)
        if self._is_fresh:
            self.set_epoch(epoch)

    def _cursor_at(self, step: int) -> Cursor:
        step, anchors = check_int("step", step), (*self._earlier, self._anchor)
        if step < anchors[0].step:
            raise _before(f"Step {step:,}", anchors[0])
        anchor = max(each for each in anchors if each.step <= step)
        return self._setup.schedule.timeline.advance(anchor, step - anchor.step)

    def _request_at(self, step: int) -> Request:
        self._check_rank()
        return self._setup.schedule.next(self._cursor_at(step))[0]

    def _counts_now(self) -> RowCounts:
        """Returns the row counts at the cursor.

        It goes on from the last answer, since each dropped tail of a mixture takes time to count.
        """
        anchor, since, counts = self._counted
        here = self._prefetcher.cursor.step_start
        if anchor is not self._anchor or here < since:
            since, counts = self._anchor, self._counts
        counts = counts.after(partial(rows_before, self._setup.stage), self._setup.schedule.timeline, since, here)
        self._counted = self._anchor, here, counts
        return counts


class EvalLoader(BaseLoader):
    """Each pass is the whole dataset, in the order of epoch 0, however early the last pass stopped.

    Every rank gets the same number of full batches. The boolean column `_valid` is False for filler rows.
    The arguments are those of `Loader`.

    Examples:
        >>> [batch["_valid"].tolist() for batch in fl.EvalLoader(fl.range(3), 2)]
        [[True, True], [True, False]]
    """

    def __init__(
        self,
        ds: Dataset,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        mesh: Any = None,
        data_axes: Axes | None = None,
        output: OutputKind = "numpy",
        device: Any = None,
        collate: Collate | None = None,
        prefetch: int | None = None,
        locality: bool = True,
        workers: int = 0,
        on_error: OnError = "raise",
        max_bad_rows: float = 0.05,
    ) -> None:
        super().__init__(
            ds,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            rank=rank,
            world_size=world_size,
            mesh=mesh,
            data_axes=data_axes,
            last="pad",
            output=output,
            device=device,
            collate=collate,
            prefetch=prefetch,
            locality=locality,
            workers=workers,
            on_error=on_error,
            max_bad_rows=max_bad_rows,
        )
        self._passes: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    def __len__(self) -> int:
        """Counts the batches that this rank yields in a pass."""
        return self._batches_in_epoch(0)

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        prefetcher = self._new_prefetcher()
        prefetcher.end_with(0)
        self._passes.add(prefetcher)
        return _EpochIterator(prefetcher, prefetcher.next_batch)

    def _prefetchers(self) -> list[Prefetcher]:
        return list(self._passes)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_passes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=weakref.WeakSet())


class Internals:
    """This is all that adapters and commands may know of a loader beyond its public methods.

    It is a view: what it gives follows the loader through seeks and restores. Only a `Loader` has a cursor.
    """

    def __init__(self, loader: BaseLoader) -> None:
        self._loader = loader

    @property
    def dataset(self) -> Dataset:
        """Returns the dataset that is being read, which after a restore may be an earlier version or a remix."""
        return Dataset(self.stage)

    @property
    def stage(self) -> Stage:
        """Returns that dataset's last stage."""
        return self._loader._setup.stage

    @property
    def schedule(self) -> Schedule:
        return self._loader._setup.schedule

    @property
    def placements(self) -> Placements:
        """Returns where this loader has decoded blocks kept."""
        return self._loader._setup.placements

    @property
    def rank_is_detected(self) -> bool:
        """Tells whether the rank came from a process group or a launcher, and not from an argument or a mesh."""
        return self._loader._detected

    def check_rank(self) -> None:
        """Raises a ConfigError if this process is no longer the rank that was detected."""
        self._loader._check_rank()

    def read(self, request: Request) -> Any:
        """Reads any positions as one batch, in the form of the loader's own. The cursor stays where it is."""
        return self._loader._read_now(request)

    def customize(self, finish: Callable[[Any], Any], sharding: type[Sharding]) -> None:
        """Gives a fresh loader a last change to make to each batch, and another rule for dividing steps."""
        setup = self._loader._setup
        schedule = setup.schedule._replace(sharding=sharding(**vars(setup.schedule.sharding)))
        self._loader._replace_setup(setup._replace(schedule=schedule, options=replace(setup.options, finish=finish)))

    @property
    def cursor(self) -> Cursor:
        """Returns the cursor of the next batch. Setting it moves the loader there, even within a step."""
        return self._training._prefetcher.cursor

    @cursor.setter
    def cursor(self, cursor: Cursor) -> None:
        self._training._prefetcher.move(cursor)

    def cursor_at(self, step: int) -> Cursor:
        """Returns where a step begins, allowing for skips, remixes and changes of batch size."""
        return self._training._cursor_at(step)

    @property
    def is_fresh(self) -> bool:
        """Tells whether the loader has neither moved nor loaded a state."""
        return self._training._is_fresh

    @property
    def _training(self) -> Loader:
        assert isinstance(self._loader, Loader)
        return self._loader


class _EpochIterator(Iterator[T]):
    """This yields batches or steps to the end of the current epoch, or else up to `end_epoch`.

    A generator would look finished after an error, whereas this tries again.
    """

    def __init__(self, prefetcher: Prefetcher, take: Callable[[], T], end_epoch: int | None = None) -> None:
        self._prefetcher, self._take = prefetcher, take
        self._epochs = None if end_epoch is None else range(end_epoch)

    def __next__(self) -> T:
        epoch = self._prefetcher.cursor.epoch
        if self._epochs is None:  # noted late: a state may be loaded between iter() and next()
            self._epochs = range(epoch, epoch + 1)
        if epoch not in self._epochs:
            self._epochs = range(0)  # a finished iterator stays so
            raise StopIteration
        return self._take()


def _before(what: str, anchor: Cursor) -> ConfigError:
    return ConfigError(
        f"{what} lies before step {anchor.step:,}, where a skip, a remix or a new batch size changed "
        "how steps map to rows. To go there, load a state that was saved before then."
    )


def _checked_stage(ds: object) -> Stage:
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"A loader takes a feedline dataset, not a {type(ds).__name__}. "
            "Make one with fl.open, fl.from_arrays or fl.from_source."
        )
    if not len(ds):
        raise ConfigError("The dataset has no rows, so a loader over it would never yield a batch.")
    return stage_of(ds)


def _checked_batch_size(given: int | None, stage: Stage) -> int | None:
    size = None if given is None else check_int("batch_size", given, 1)
    if not stage.traits.is_bucketed:
        return size
    if size not in (None, 1):
        raise ConfigError(
            f"Each position of a bucketed dataset is a whole batch, so the batch size must be 1, not {size}. Size the "
            "batches in bucket, with rows= or budget=. The global batch size counts the batches in a step."
        )
    return 1


def _workers(count: int) -> "Workers | None":
    if not (count := check_int("workers", count, 0, _MOST_WORKERS)):
        return None
    from feedline.loader.workers import Workers  # it costs import time only when it is used

    return Workers(count)
