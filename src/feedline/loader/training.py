"""`fl.Loader`."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from feedline._checks import check_int
from feedline.dataset.base import Dataset
from feedline.dataset.remix import Handover
from feedline.dataset.request import Origin
from feedline.errors import ConfigError
from feedline.loader.base import BaseLoader, Last, OnError, OutputKind
from feedline.loader.batching import Collate
from feedline.loader.feed import Cursor
from feedline.loader.lightning import check_fresh_start, load_overlooked_states
from feedline.loader.prefetch import Items, Reader
from feedline.loader.ranks import Axes
from feedline.loader.restore import restore
from feedline.loader.sizes import GlobalBatchSize, check_pieces
from feedline.loader.state import State, from_bytes, to_bytes
from feedline.loader.tally import Tally, rows_between
from feedline.order.dealing import Hand
from feedline.order.timeline import FOREVER, Point


class Loader(BaseLoader):
    """A cursor over one rank's batches. Iterating continues where it stopped, and ends with the epoch.

    Args:
        batch_size: Rows in each batch of this rank.
        global_batch_size: Rows in a step over all ranks, or a schedule of (first_row, size). With both
            sizes, a step is several micro-batches.
        rank, world_size: Data-parallel coordinates. By default, the process group's or the launcher's.
        mesh, data_axes: A torch or JAX device mesh, to take the coordinates from, and the axes that split the
            data. By default their names tell.
        last: What becomes of an epoch's partial last step: "short", "drop" or "pad".
        output, device: "numpy", "torch" or "jax", and where the arrays go. A JAX sharding gives global arrays.
        collate: Makes a batch from a list of rows, in place of stacking.
        prefetch: The most batches to read ahead; 0 reads in the caller's thread. By default, a few megabytes.
        locality: Whether to sort each global batch by lane, which keeps each block on one rank.
        workers: Processes that make the batches, for heavy Python in `map`. With 0, threads do.
        on_error: "raise", or "mask" to keep a bad row's place and mark it in the column `_valid`.
        max_bad_rows: How many may be masked: a count, or a share of the rows so far.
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
        self._reader = self._new_reader()
        self._anchor = Point(0, 0, 0)  # steps count from here
        self._tally = Tally({}, 0, 0)  # at the anchor
        self._counted = self._anchor, self._anchor, self._tally  # the last tally: its anchor, its point, and itself
        self._remix: Handover | None = None
        self._restored = False

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._reader.cursor.epoch

    @property
    def step(self) -> int:
        """The global batches delivered since the run began."""
        return self._reader.cursor.step

    @property
    def sampler(self) -> Any:
        """Where Lightning announces each epoch."""
        return SimpleNamespace(set_epoch=self._join_at)

    def __len__(self) -> int:
        """The batches that this rank yields in the whole of the current epoch."""
        return self._batches_in_epoch(self.epoch)

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        return Items(self._reader, self._reader.next_batch)

    def steps(self) -> Iterator[list[Any]]:
        """The rest of this epoch, as a list of micro-batches for each step."""
        self._check_rank()
        return Items(self._reader, self._reader.next_step)

    def stream(self, epochs: int | None = None) -> Iterator[Any]:
        """Batches across epochs, until the run as a whole has had `epochs` of them, or for ever."""
        end = FOREVER if epochs is None else check_int("epochs", epochs)
        self._reader.end_with(end - 1)
        self._check_rank()
        return Items(self._reader, self._reader.next_batch, end)

    def seek(self, step: int) -> None:
        """Moves to the start of a step."""
        self._reader.move(Cursor(*self._point_at(step)))

    def skip(self, steps: int) -> None:
        """Passes over the data of some steps, and leaves `step` as it is."""
        if not (steps := check_int("steps", steps)):
            return
        timeline, here, tally = self._feed.timeline, self._reader.cursor.point, self._tally_now()
        there = timeline.advance(here, steps)
        self._tally = tally._replace(skipped=tally.skipped + rows_between(timeline, here, there))
        self._anchor = there._replace(step=here.step)
        self._reader.move(Cursor(*self._anchor))

    def set_epoch(self, epoch: int) -> None:
        """Seeks to the first step of an epoch, unless the loader is in that epoch already."""
        if (epoch := check_int("epoch", epoch)) == self.epoch:
            return
        if (epoch, 0) < (self._anchor.epoch, self._anchor.position):
            raise self._before_anchor(f"The start of epoch {epoch:,}")
        self.seek(self._feed.timeline.start_of(epoch, self._anchor).step)

    def batch_at(self, step: int) -> Any:
        """This rank's whole slice of a step, as one batch. The cursor stays where it is."""
        hand, epoch = self._hand_at(step)
        self._feed.start()
        batches, error = self._feed.batches(hand._replace(bounds=[0, len(hand.positions)]), epoch)
        if error:
            raise error
        return self._feed.output.deliver(batches[0].batch if self._feed.bad_rows else batches[0])

    def rows_at(self, step: int) -> list[Origin]:
        """The `source`, `file`, `row` and `row_in_source` of each row of `batch_at(step)`. No data is read."""
        hand, epoch = self._hand_at(step)
        return self._feed.dataset._origins(hand.positions, epoch)

    def stats(self) -> dict[str, Any]:
        """Row counts for the whole run on all ranks, and this loader's own masked rows, bytes and waiting."""
        tally, dataset = self._tally_now(), self._feed.dataset
        return {
            "rows": {name or dataset._name(): rows for name, rows in tally.delivered.items()},
            "rows_dropped": tally.dropped,
            "rows_skipped": tally.skipped,
            "rows_masked": self._feed.bad_rows.count if self._feed.bad_rows else 0,
            "bytes_fetched": self._feed.meter.bytes,
            "seconds_waited": self._reader.seconds_waited,
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered. It is small, JSON-able and equal on every rank."""
        return State.of(self._feed, self._reader.cursor, self._anchor, self._tally, self._remix).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], remix: bool = False) -> None:
        """Resumes from any rank's state, saved at any world size. On an error, nothing changes.

        With `remix`, a mixture may have new weights or sources. Each source goes on at its next unseen row.
        """
        restored = restore(State.from_dict(state), self._feed, remix)
        check_pieces(restored.feed.timeline, self._feed.dealer, restored.cursor.point, self._feed.output.pieces)
        self._replace_feed(restored.feed)
        self._reader.move(restored.cursor)
        self._anchor, self._tally, self._remix = restored.anchor, restored.tally, restored.remix
        self._restored = True

    def get_state(self) -> bytes:
        """`state_dict()` as JSON bytes."""
        return to_bytes(self.state_dict())

    def set_state(self, state: bytes, remix: bool = False) -> None:
        """`load_state_dict` from JSON bytes."""
        self.load_state_dict(from_bytes(state), remix)

    def _readers(self) -> list[Reader]:
        return [self._reader]

    def _join_at(self, epoch: int) -> None:
        if self._restored or any(self._reader.cursor):  # a loader that has a place keeps it
            return
        load_overlooked_states()
        if not self._restored:
            check_fresh_start(self.world_size if self._detected else None)
            self.set_epoch(epoch)

    def _point_at(self, step: int) -> Point:
        if (step := check_int("step", step)) < self._anchor.step:
            raise self._before_anchor(f"Step {step:,}")
        return self._feed.timeline.advance(self._anchor, step - self._anchor.step)

    def _hand_at(self, step: int) -> tuple[Hand, int]:
        self._check_rank()
        point = self._point_at(step)
        return self._feed.hand(self._feed.stretch(Cursor(*point), 1)), point.epoch

    def _tally_now(self) -> Tally:
        """It goes on from the last answer, since each dropped tail of a mixture takes time to count."""
        anchor, since, tally = self._counted
        here = self._reader.cursor.point
        if anchor is not self._anchor or here < since:
            since, tally = self._anchor, self._tally
        self._counted = self._anchor, here, tally.after(self._feed.dataset._drawn, self._feed.timeline, since, here)
        return self._counted[2]

    def _before_anchor(self, what: str) -> ConfigError:
        return ConfigError(
            f"{what} lies before step {self._anchor.step:,}, where a skip, a remix or a new batch size changed "
            "how steps map to rows. To go there, load a state that was saved before then."
        )
