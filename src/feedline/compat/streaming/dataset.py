"""`StreamingDataset`."""

import operator
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from feedline._checks import check_int, one_of
from feedline.compat.passes import Passes, Start, this_worker
from feedline.compat.share import Share, refuse_second_sharding
from feedline.compat.streaming.order import Order, default_window
from feedline.compat.streaming.reading import WorkersRows, poor_fits, rows_of, sample_ids_of
from feedline.compat.streaming.state import place_in, state_at
from feedline.compat.streaming.streams import open_streams, streams_of
from feedline.config.streaming import Path, Stream, check_weights, rows_in, weigh
from feedline.errors import ConfigError, PositionError
from feedline.loader.ranks import Coordinates, find_coordinates, process_group
from feedline.order.shares import whole_weights


class StreamingDataset(IterableDataset[Any]):
    """MosaicML Streaming's dataset, in feedline's order. Each iterator yields this rank's rows of the next epoch.

    docs/from-streaming.md says what becomes of each argument. `window` and `storage_options` are feedline's own.
    To transform rows, override `get_item` or `__getitem__`.
    """

    def __init__(
        self,
        *,
        streams: Sequence[Stream] | None = None,
        remote: Path | None = None,
        local: Path | None = None,
        split: str | None = None,
        download_retry: int = 2,
        download_timeout: float = 60,
        validate_hash: str | None = None,
        keep_zip: bool = False,
        epoch_size: int | str | None = None,
        predownload: int | None = None,
        cache_limit: int | str | None = None,
        sampling_method: str = "balanced",
        sampling_granularity: int = 1,
        partition_algo: str = "relaxed",
        num_canonical_nodes: int | None = None,
        batch_size: int | None = None,
        shuffle: bool = False,
        shuffle_algo: str = "py1e",
        shuffle_seed: int = 9176,
        shuffle_block_size: int | None = None,
        batching_method: str = "random",
        allow_unsafe_types: bool = False,
        replication: int | None = None,
        stream_name: str = "stream",
        stream_config: Mapping[str, Any] | None = None,
        window: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if stream_name != "stream" or stream_config:
            raise ConfigError(
                "stream_name and stream_config choose a class from Streaming's registry, which feedline does not "
                "have. Pass streams=[Stream(...)], and storage_options= for a store's settings."
            )
        one_of("partition_algo", partition_algo, ("relaxed", "orig"))
        one_of("sampling_method", sampling_method, ("balanced", "fixed"))
        one_of("shuffle_algo", shuffle_algo, ("py1e", "py1br", "py1s", "py2s", "naive"))
        one_of("batching_method", batching_method, ("random", "stratified", "per_stream", "device_per_stream"))
        self.batch_size = None if batch_size is None else check_int("batch_size", batch_size, 1)
        self.replication, self.shuffle = replication, shuffle
        self.shuffle_seed = check_int("shuffle_seed", shuffle_seed)
        self._process = find_coordinates(None, None)
        self._coordinates = _replicated(self._process, replication)

        self.streams = streams_of(streams, remote, local, split, download_timeout)
        epoch_size = rows_in("epoch_size", epoch_size or 0)
        check_weights(self.streams, epoch_size)
        self._stored = open_streams(self.streams, cache_limit, storage_options, allow_unsafe_types)
        sizes = [len(ds) for ds in self._stored]
        self.num_streams, self.samples_per_stream, self.num_samples = len(sizes), np.array(sizes), sum(sizes)
        self._first_ids = list(accumulate(sizes[:-1], initial=0))

        weights, epoch_size = weigh(self.streams, sizes, epoch_size)
        if window is None:
            window = default_window(self._stored, shuffle_algo, num_canonical_nodes, shuffle_block_size)
        order = Order(
            self._stored,
            whole_weights(dict(enumerate(weights))),
            epoch_size,
            bool(shuffle),
            window,
            self.shuffle_seed,
            redraw=sampling_method == "balanced",
        )
        if batching_method == "random" or self.num_streams == 1:
            self._ordered, locality = order.by_row(), True
        else:
            self._ordered = order.by_batch(batching_method, self.batch_size, self._coordinates.world_size)
            locality = batching_method != "device_per_stream"  # sorting a step by lane would mix its batches
        self.epoch_size, self._lanes = len(self._ordered), self._ordered._lanes if locality else None

        self._passes = Passes(_start(0, 0))
        self._already_read: dict[int, dict[str, Any]] = {}
        if self.batch_size:
            for message in poor_fits(self._ordered, self.batch_size, self._coordinates, locality):
                warnings.warn(message, stacklevel=2)

    @property
    def size(self) -> int:
        """The rows stored, in all streams."""
        return self.num_samples

    @property
    def next_epoch(self) -> int:
        """The epoch of the next iterator."""
        return int(self._passes.starts()[1]["epoch"])

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        if (epoch := check_int("next_epoch", epoch)) != self.next_epoch:
            self._passes.move(_start(epoch, 0))

    def __len__(self) -> int:
        """The rows that each rank yields in a whole epoch."""
        return -(-self.epoch_size // self._coordinates.world_size)

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """A stored row, counting through the streams in turn. `retry` is no longer needed."""
        if (row := self._already_read.pop(sample_id, None)) is not None:
            return row
        if not 0 <= sample_id < self.num_samples:
            raise PositionError(f"There is no sample {sample_id:,} among the {self.num_samples:,} stored.")
        stream = bisect_right(self._first_ids, sample_id) - 1
        return self._stored[stream][sample_id - self._first_ids[stream]]

    def __getitem__(self, at: Any) -> Any:
        """A stored row, or a list of them for a slice, a list or an array."""
        if isinstance(at, slice):
            return [self.get_item(index) for index in range(*at.indices(self.num_samples))]
        if isinstance(at, list | np.ndarray):
            return [self[each] for each in at]
        index = operator.index(at)
        return self.get_item(index + self.num_samples if -self.num_samples <= index < 0 else index)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a worker must join its pass even if it is never asked for a row.
        if self.batch_size is None:
            raise ConfigError("Iterating needs batch_size: pass StreamingDataset the same one as the DataLoader.")
        self._check_ranks()
        start = self._passes.begin(lambda upcoming: (upcoming, _start(upcoming["epoch"] + 1, 0)))
        share = Share(
            start["position"],
            self.epoch_size,
            self.batch_size,
            self._coordinates,
            this_worker(),
            self._lanes,
            equal_rows=True,
        )
        view = WorkersRows(self._ordered, share)
        rows = rows_of(view, start["epoch"], self.batch_size)
        if not self._is_overridden():
            return rows
        return self._through_overrides(sample_ids_of(view, start["epoch"], self._stored, self._first_ids), rows)

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """The state once all ranks together have consumed `num_samples` rows.

        They count from the start of the epoch, or else from where its iterator began. As in Composer, no rows from
        the start of an epoch means that the last iterator's epoch is over.
        """
        num_samples = check_int("num_samples", num_samples)
        current, upcoming = self._passes.starts()
        start = upcoming if current is None or (from_beginning and not num_samples) else current
        position = num_samples + (0 if from_beginning else start["position"])
        self._check_count(start["position"], position)
        return state_at(self._ordered, start["epoch"], min(position, self.epoch_size))

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Makes the next iterator resume from any rank's state, saved at any world size."""
        self._passes.move(_start(*place_in(obj, self._ordered)))

    def __getstate__(self) -> dict[str, Any]:
        self._check_ranks()  # a spawned worker has no group or caller to look at
        return vars(self)

    def _is_overridden(self) -> bool:
        """Whether a subclass transforms rows, or `get_item` has been replaced on this object."""
        own_get_item = getattr(self.get_item, "__func__", None) is StreamingDataset.get_item
        return not own_get_item or type(self).__getitem__ is not StreamingDataset.__getitem__

    def _through_overrides(self, ids: Iterator[int], rows: Iterator[dict[str, Any]]) -> Iterator[Any]:
        """An override asks `get_item` for the row, which has been read already."""
        for sample_id, row in zip(ids, rows, strict=True):
            self._already_read = {sample_id: row}
            yield self[sample_id]

    def _check_count(self, first: int, position: int) -> None:
        """A warning, because an error would cost the model's checkpoint too."""
        ranks = self._coordinates.world_size
        step_size = (self.batch_size or 1) * ranks
        splits_a_step = position and (position - first) % step_size and (ranks > 1 or self._lanes)
        if position >= self.epoch_size + ranks or (position < self.epoch_size and splits_a_step):
            warnings.warn(
                f"{position:,} samples is not the end of a step of {step_size:,} in an epoch of {self.epoch_size:,}, "
                "so this state will not resume exactly. Give the DataLoader the dataset's batch_size, and count "
                "rows before any packing, and once for all the ranks that replicate them.",
                stacklevel=3,
            )

    def _check_ranks(self) -> None:
        if (group := process_group()) and group != self._process:
            raise ConfigError(
                f"This dataset was made as rank {self._process.rank} of {self._process.world_size}, but the process "
                f"group now has this process as rank {group.rank} of {group.world_size}. Make it after the group."
            )
        refuse_second_sharding(self._coordinates, f"pass replication={self._process.world_size} to let it do all of it")


def _start(epoch: int, position: int) -> Start:
    return {"epoch": epoch, "position": position}


def _replicated(process: Coordinates, replication: int | None) -> Coordinates:
    copies = 1 if replication is None else check_int("replication", replication, 1)
    if process.world_size % copies:
        raise ConfigError(f"replication={copies} must divide the world size, which is {process.world_size}.")
    return Coordinates(process.rank // copies, process.world_size // copies)
