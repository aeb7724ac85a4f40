"""MosaicML Streaming's `StreamingDataset` and `StreamingDataLoader`, over feedline's order and readers.

Each of a DataLoader's workers reads its own share of the epoch through a `Loader`. The module `streams` turns
Streaming's arguments into the dataset that they read.
"""

import operator
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from feedline._checks import check_int, one_of
from feedline._signals import signal_handlers, signals_deferred
from feedline.compat.states import KEY, decode_fields, encode_fields, malformed, number_in
from feedline.compat.streams import (
    Path,
    Stream,
    StreamOrder,
    StreamSet,
    bytes_in,
    default_window,
    inherited,
    with_same_columns,
)
from feedline.compat.workers import PassStart, PassTracker, WorkerShare, refuse_second_sharding, this_worker
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.descriptions import difference
from feedline.dataset.pipeline import (
    sources_of,
    trace,
)
from feedline.dataset.stage import Batch, Epochs, Reordered, Stage
from feedline.errors import ConfigError, PositionError, StateError, printable
from feedline.integrations._fit_loop import load_overlooked_states
from feedline.loader.loader import Loader
from feedline.loader.ranks import Coordinates, find_coordinates, process_group
from feedline.native import Ints
from feedline.order.layout import Layout
from feedline.order.shares import whole_weights

_LEAVE_IT_OUT = (
    "leave the data's state out (in Composer, load_ignore_keys=['state/dataset_state']). The interrupted epoch then "
    "repeats some rows and misses others"
)

_IDS_AT_A_TIME = 1 << 13


class StreamingDataset(IterableDataset[Any]):
    """This is MosaicML Streaming's dataset, in feedline's order.

    Each iterator yields this rank's rows of the next epoch.

    docs/from-streaming.md says what becomes of each argument. `window`, `storage_options` and `offline` are feedline's
    own. To transform rows, override `get_item` or `__getitem__`.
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
        offline: bool | None = None,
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

        self.streams = [
            replace(stream, **inherited(vars(stream), split=split, download_timeout=download_timeout))
            for stream in _given_streams(streams, remote, local)
        ]
        stream_set = StreamSet(
            self.streams,
            epoch_size=epoch_size,
            cache=None,
            cache_limit=bytes_in("cache_limit", cache_limit or 0) or None,
            offline=offline,
            storage_options=storage_options,
            allow_pickle=bool(allow_unsafe_types),
        )
        self._stored = with_same_columns(_opened(stream_set))
        sizes = [len(ds) for ds in self._stored]
        self.num_streams, self.samples_per_stream, self.num_samples = len(sizes), np.array(sizes), sum(sizes)
        self._first_ids = list(accumulate(sizes[:-1], initial=0))

        weights, epoch_size = stream_set.weigh(sizes)
        if window is None:
            window = default_window(self._stored, shuffle_algo, num_canonical_nodes, shuffle_block_size)
        order = StreamOrder(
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
        self.epoch_size, self._lanes = len(self._ordered), stage_of(self._ordered).traits.lanes if locality else None

        self._passes = PassTracker(_start(0, 0))
        self._already_read: dict[int, dict[str, Any]] = {}
        if self.batch_size:
            for message in _loader_warnings(self._ordered, self.batch_size, self._coordinates, locality):
                warnings.warn(printable(message), stacklevel=2)

    @property
    def size(self) -> int:
        """Returns the rows stored, in all streams."""
        return self.num_samples

    @property
    def next_epoch(self) -> int:
        """Returns the epoch of the next iterator."""
        return int(self._passes.starts()[1]["epoch"])

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        if (epoch := check_int("next_epoch", epoch)) != self.next_epoch:
            self._passes.move(_start(epoch, 0))

    def __len__(self) -> int:
        """Returns the rows that each rank yields in a whole epoch."""
        return -(-self.epoch_size // self._coordinates.world_size)

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Returns a stored row, counting through the streams in turn. `retry` is no longer needed."""
        if (row := self._already_read.pop(sample_id, None)) is not None:
            return row
        if not 0 <= sample_id < self.num_samples:
            raise PositionError(f"There is no sample {sample_id:,} among the {self.num_samples:,} stored.")
        stream = bisect_right(self._first_ids, sample_id) - 1
        return self._stored[stream][sample_id - self._first_ids[stream]]

    def __getitem__(self, at: Any) -> Any:
        """Returns a stored row, or a list of them for a slice, a list or an array."""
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
        if signal_handlers() and this_worker().base_seed is None:
            stage_of(self._ordered).describe()  # a handler that asks for a state could not read its rows during a read
        start = self._passes.begin(lambda upcoming: (upcoming, _start(upcoming["epoch"] + 1, 0)))
        share = WorkerShare(
            start["position"],
            self.epoch_size,
            self.batch_size,
            self._coordinates,
            this_worker(),
            self._lanes,
            equal_rows=True,
        )
        view = Dataset(_WorkerRows(stage_of(self._ordered), share))
        rows = _rows_of(view, start["epoch"], self.batch_size)
        if not self._is_overridden():
            return rows
        return self._through_overrides(_sample_ids_of(view, start["epoch"], self._stored, self._first_ids), rows)

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """Returns the state once all ranks together have consumed `num_samples` rows.

        They count from the start of the epoch, or else from where its iterator began. As in Composer, no rows from
        the start of an epoch means that the last iterator's epoch is over.
        """
        num_samples = check_int("num_samples", num_samples)
        current, upcoming = self._passes.starts()
        start = upcoming if current is None or (from_beginning and not num_samples) else current
        position = num_samples + (0 if from_beginning else start["position"])
        fault = self._fault_in_count(start["position"], position)
        if fault:  # an error would cost the model's checkpoint too
            warnings.warn(f"This state will be refused on a resume: {fault}", stacklevel=2)
        return _state_at(self._ordered, start["epoch"], min(position, self.epoch_size), fault)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Makes the next iterator resume from any rank's state, saved at any world size."""
        with signals_deferred():
            self._passes.move(_start(*_place_in(obj, self._ordered)))

    def __getstate__(self) -> dict[str, Any]:
        self._check_ranks()  # a spawned worker has no group or caller to look at
        return vars(self)

    def _is_overridden(self) -> bool:
        """Tells whether a subclass transforms rows, or `get_item` has been replaced on this object."""
        own_get_item = getattr(self.get_item, "__func__", None) is StreamingDataset.get_item
        return not own_get_item or type(self).__getitem__ is not StreamingDataset.__getitem__

    def _through_overrides(self, ids: Iterator[int], rows: Iterator[dict[str, Any]]) -> Iterator[Any]:
        """Passes each row through a subclass's override, whose call of `get_item` finds the row already read."""
        for sample_id, row in zip(ids, rows, strict=True):
            self._already_read = {sample_id: row}
            yield self[sample_id]

    def _fault_in_count(self, first: int, position: int) -> str | None:
        """Says what is wrong with a count of samples from which a resume would repeat or miss rows, if anything."""
        ranks = self._coordinates.world_size
        step_size = (self.batch_size or 1) * ranks
        splits_a_step = position and (position - first) % step_size and (ranks > 1 or self._lanes)
        if position >= self.epoch_size + ranks or (position < self.epoch_size and splits_a_step):
            return (
                f"{position:,} samples is not the end of a step of {step_size:,} in an epoch of {self.epoch_size:,}. "
                "Give the DataLoader the dataset's batch_size, and count rows before any packing, and once for all "
                "the ranks that replicate them."
            )
        return None

    def _check_ranks(self) -> None:
        if (group := process_group()) and group != self._process:
            raise ConfigError(
                f"This dataset was made as rank {self._process.rank} of {self._process.world_size}, but the process "
                f"group now has this process as rank {group.rank} of {group.world_size}. Make it after the group."
            )
        refuse_second_sharding(self._coordinates, f"pass replication={self._process.world_size} to let it do all of it")


class StreamingDataLoader(DataLoader[Any]):
    """This is torch's DataLoader, with a state that counts the batches delivered. Other datasets have no state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_samples_yielded = 0
        self._starting_at: PassStart | None = None  # from the making of an iterator to its first batch
        if not isinstance(self.dataset, StreamingDataset):
            return
        if self.dataset.batch_size != (self.batch_size or 1):
            raise ConfigError(
                f"The dataset has batch_size={self.dataset.batch_size} and the loader batch_size={self.batch_size}. "
                "Give both the same, or no state could say which rows have been consumed."
            )
        if not getattr(self, "in_order", True):
            raise ConfigError("With in_order=False, no state could say which rows have been consumed. Leave it out.")
        vars(self.sampler)["set_epoch"] = _on_epoch  # the one call that Lightning makes before the first batch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if isinstance(self.dataset, StreamingDataset):  # its workers begin the pass at a time of their own
            self._starting_at = self.dataset._passes.starts()[1]
        self.num_samples_yielded = 0
        for batch in super().__iter__():
            self.num_samples_yielded += self.batch_size or 1  # a collate function may pack rows, or hide them
            self._starting_at = None
            yield batch
        self._starting_at = None

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the position after the last batch delivered. After an epoch's last, it is the next epoch's start."""
        if not isinstance(dataset := self.dataset, StreamingDataset):
            return None
        current, upcoming = dataset._passes.starts()
        if current is None or self._starting_at or not self.num_samples_yielded:
            start = self._starting_at or upcoming
            return _state_at(dataset._ordered, start["epoch"], start["position"])
        ranks = dataset._coordinates.world_size
        consumed = self.num_samples_yielded * ranks
        left_per_rank = -(-(dataset.epoch_size - current["position"] - consumed) // ranks)
        smallest_batch = (self.batch_size or 1) if self.drop_last else 1
        if left_per_rank < smallest_batch:
            return dataset.state_dict(0, True)
        return dataset.state_dict(consumed, False)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        if isinstance(self.dataset, StreamingDataset):
            with signals_deferred():
                self.dataset.load_state_dict(obj)
                self.num_samples_yielded, self._starting_at = 0, None


def _given_streams(streams: Sequence[Stream] | None, remote: Path | None, local: Path | None) -> list[Stream]:
    if bool(streams) == bool(remote or local):
        raise ConfigError("Pass either streams, or remote and local (one or both).")
    given = list(streams or [Stream(remote=remote, local=local)])
    if others := [type(stream) for stream in given if not isinstance(stream, Stream)]:
        kind = f"{others[0].__module__}.{others[0].__name__}"
        raise ConfigError(f"streams must be a list of feedline.compat.Stream, but it holds a {kind}.")
    return given


def _opened(streams: StreamSet) -> list[Dataset]:
    """Opens the streams, with errors that name Streaming's argument in place of `fl.open`'s."""
    try:
        return streams.open()
    except ConfigError as error:
        error.args = (str(error).replace("allow_pickle", "allow_unsafe_types"),)
        raise


def _start(epoch: int, position: int) -> PassStart:
    return {"epoch": epoch, "position": position}


def _replicated(process: Coordinates, replication: int | None) -> Coordinates:
    copies = 1 if replication is None else check_int("replication", replication, 1)
    if process.world_size % copies:
        raise ConfigError(f"replication={copies} must divide the world size, which is {process.world_size}.")
    return Coordinates(process.rank // copies, process.world_size // copies)


def _on_epoch(epoch: int) -> None:
    load_overlooked_states()


# States


def _state_at(dataset: Dataset, epoch: int, position: int, fault: str | None = None) -> dict[str, Any]:
    fields = encode_fields(pipeline=stage_of(dataset).describe(), **({"fault": fault} if fault else {}))
    return {"epoch": epoch, "sample_in_epoch": position, KEY: fields}


def _place_in(state: Any, dataset: Dataset) -> tuple[int, int]:
    """Returns the epoch and position at which a state resumes."""
    if state is None:
        raise StateError(f"The checkpoint has no state for the data. To resume all the same, {_LEAVE_IT_OUT}.")
    if not isinstance(state, Mapping):
        raise malformed(f"it is a {type(state).__name__}, not a dict")
    if KEY not in state and "num_canonical_nodes" in state:
        return _place_in_theirs(state, len(dataset))
    if found := difference(decode_fields(state).get("pipeline"), stage_of(dataset).describe()):
        raise StateError(
            f"The state is for other data or other arguments: {found}. Resume with the streams, weights and shuffle "
            "settings that it was saved with, or leave the state out to start afresh."
        )
    if fault := decode_fields(state).get("fault"):
        raise StateError(f"The state does not tell which rows were consumed: {fault} To resume now, {_LEAVE_IT_OUT}.")
    if (position := number_in(state, "sample_in_epoch")) > len(dataset):
        raise malformed(f"sample_in_epoch is {position:,}, in an epoch of {len(dataset):,} rows")
    return number_in(state, "epoch"), position


def _place_in_theirs(state: Mapping[str, Any], rows: int) -> tuple[int, int]:
    epoch, position = max(number_in(state, "epoch", -1), 0), number_in(state, "sample_in_epoch")
    if 0 < position < rows:
        raise StateError(
            f"MosaicML Streaming saved this state {position:,} samples into epoch {epoch}. feedline has its own "
            "order, so it cannot tell which rows those were. Switch at a checkpoint from the end of an epoch, or "
            f"{_LEAVE_IT_OUT}."
        )
    return epoch, min(position, rows)


# Reading in a worker


class _WorkerRows(Reordered):
    """This stage is one worker's share of an epoch, so that a `Loader` can read it and fetch its blocks ahead."""

    op = "share"

    def __init__(self, input: Stage, share: WorkerShare) -> None:
        super().__init__(input, len(share), varies_by_epoch=True)
        self._share = share

    @property
    def layout(self) -> Layout:
        return Layout.even(self.length)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return self._share.positions(positions), epochs

    def settings(self) -> dict[str, Any]:
        return {}


def _rows_of(share: Dataset, epoch: int, batch_size: int) -> Iterator[Batch]:
    if not len(share):
        return
    with warnings.catch_warnings():  # they would take one worker for the whole job; see `_loader_warnings`
        warnings.simplefilter("ignore", UserWarning)
        loader = Loader(share, batch_size, rank=0, world_size=1, collate=list)
    with loader:
        loader.set_epoch(epoch)
        for rows in loader.stream(epoch + 1):
            yield from rows


def _sample_ids_of(share: Dataset, epoch: int, stored: list[Dataset], first_ids: list[int]) -> Iterator[int]:
    """Yields the number of each row among all those stored, stream after stream."""
    first_of = {id(sources_of(stage_of(ds))[0]): first for ds, first in zip(stored, first_ids, strict=True)}
    for start in range(0, len(share), _IDS_AT_A_TIME):
        positions = np.arange(start, min(start + _IDS_AT_A_TIME, len(share)))
        ids = np.empty_like(positions)
        for found in trace(stage_of(share), positions, epoch):
            ids[found.items] = first_of[id(found.source)] + found.rows
        yield from ids.tolist()


def _loader_warnings(ds: Dataset, batch_size: int, coordinates: Coordinates, locality: bool) -> list[str]:
    """Returns the warnings that a `Loader` would give for a job of this shape."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        Loader(ds, batch_size, **coordinates._asdict(), last="pad", locality=locality)
    return [f"{warning.message} (StreamingDataset takes window= too.)" for warning in caught]
