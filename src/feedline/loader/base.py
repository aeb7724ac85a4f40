"""What the training and the evaluation loader share."""

import warnings
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal, Self

from feedline._checks import one_of, whole
from feedline.dataset.base import Dataset
from feedline.dataset.mapped import Mapped
from feedline.dataset.request import VALID
from feedline.errors import ConfigError
from feedline.loader.advice import shuffle_warnings
from feedline.loader.batching import Batcher, Collate, valid_is_taken
from feedline.loader.decoding import with_placements
from feedline.loader.feed import Feed
from feedline.loader.masking import BadRows
from feedline.loader.meshes import Axes
from feedline.loader.output import choose_output
from feedline.loader.ranks import check_unchanged, find_coordinates, mesh_coordinates
from feedline.loader.reader import Reader
from feedline.loader.sizes import GlobalBatchSize, check_pieces, check_tails, step_sizes
from feedline.order.dealing import Dealer
from feedline.order.timeline import Point, Timeline
from feedline.storage.threads import Meter

if TYPE_CHECKING:
    from feedline.loader.workers import Workers

Last = Literal["short", "drop", "pad"]
OnError = Literal["raise", "mask"]
OutputKind = Literal["numpy", "torch", "jax"]

_MOST_WORKERS = 1024


class BaseLoader(ABC):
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
        _check_dataset(ds)
        if collate is not None and not callable(collate):
            raise ConfigError(f"collate must be a function of a list of rows, not {collate!r}.")
        masks = one_of("on_error", on_error, ("raise", "mask")) == "mask"
        adds_valid = one_of("last", last, ("short", "drop", "pad")) == "pad" or masks
        if adds_valid and not any(isinstance(stage, Mapped) for stage in ds._stages()) and VALID in ds.columns:
            raise valid_is_taken()

        form = choose_output(output, device, mesh, data_axes)
        form.check(ds)
        placed = mesh_coordinates(mesh, data_axes) or form.coordinates
        given = rank is not None or world_size is not None
        if placed and given:
            raise ConfigError("A mesh or a sharding decides rank and world_size, so leave those out.")
        self._coordinates = placed or find_coordinates(rank, world_size)
        self._detected = not placed and not given
        self._depth = None if prefetch is None else whole("prefetch", prefetch)

        batch_size = None if batch_size is None else whole("batch_size", batch_size, 1)
        schedule = step_sizes(batch_size, global_batch_size, self.world_size)
        timeline = Timeline(len(ds), schedule, drop=last == "drop")
        if timeline.drop and max(timeline.sizes) > len(ds):
            raise ConfigError(
                f"With last='drop', a global batch of {max(timeline.sizes):,} would drop all {len(ds):,} rows. "
                "Use a smaller batch, or last='pad'."
            )
        dealer = Dealer(*self._coordinates, batch_size, ds._lanes if locality else None, pad=last == "pad")
        check_pieces(timeline, dealer, Point(0, 0, 0), form.pieces)
        check_tails(timeline, dealer, Point(0, 0, 0))

        batcher = Batcher(form.convert, collate, masks)
        bad_rows = BadRows(max_bad_rows) if masks else None
        self._feed = with_placements(
            Feed(ds, timeline, dealer, form, batcher, _workers(workers), bad_rows, Meter(), {})
        )
        for message in dict.fromkeys(shuffle_warnings(self._feed)):
            warnings.warn(message, stacklevel=3)

    @property
    def rank(self) -> int:
        return self._coordinates.rank

    @property
    def world_size(self) -> int:
        return self._coordinates.world_size

    def close(self) -> None:
        """Stops reading ahead, and ends the workers. The position is kept, and iterating starts both again."""
        for reader in self._readers():
            reader.stop(wait=not self._feed.workers)
        if self._feed.workers:
            self._feed.workers.close()

    @abstractmethod
    def _readers(self) -> list[Reader]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_reader(self) -> Reader:
        return Reader(self._feed, self._depth, self._coordinates if self._detected else None)

    def _replace_feed(self, feed: Feed) -> None:
        self._feed = feed
        for reader in self._readers():
            reader.stop()
            reader.feed = feed

    def _check_rank(self) -> None:
        if self._detected:
            check_unchanged(self._coordinates, ask_launcher=True)

    def _batches_in_epoch(self, epoch: int) -> int:
        self._check_rank()
        return self._feed.batches_left(Point(0, epoch, 0))


def _check_dataset(ds: object) -> None:
    if not isinstance(ds, Dataset):
        raise ConfigError(
            f"A loader takes a feedline dataset, not a {type(ds).__name__}. "
            "Make one with fl.open, fl.from_arrays or fl.from_source."
        )
    if not len(ds):
        raise ConfigError("The dataset has no rows, so a loader over it would never yield a batch.")


def _workers(count: int) -> "Workers | None":
    if not (count := whole("workers", count, 0, _MOST_WORKERS)):
        return None
    from feedline.loader.workers import Workers  # it costs import time only when it is used

    return Workers(count)
