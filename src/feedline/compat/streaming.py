"""MosaicML Streaming's `StreamingDataset` and `StreamingDataLoader`, over feedline's order and readers.

Each of a DataLoader's workers reads its own share of the epoch through a `Loader`. The module `streams` turns
Streaming's arguments into the dataset that they read.
"""

import operator
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from feedline._checks import check_int, one_of
from feedline._lazy import cached_property
from feedline._signals import signal_handlers, signals_deferred
from feedline.compat.states import (
    KEY,
    NEW_PHASE,
    composer_state,
    decode_fields,
    encode_fields,
    is_at_time_zero,
    malformed,
    number_in,
)
from feedline.compat.streams import (
    Path,
    Shard,
    Stream,
    StreamOrder,
    StreamSet,
    bytes_in,
    default_window,
    inherited,
    shards_of,
    source_of,
    with_same_columns,
)
from feedline.compat.workers import PassStart, PassTracker, WorkerShare, refuse_second_sharding, this_worker
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.descriptions import difference
from feedline.dataset.pipeline import trace
from feedline.dataset.stage import Batch, Epochs, Reordered, Stage
from feedline.errors import ConfigError, PositionError, StateError, printable
from feedline.integrations._fit_loop import load_overlooked_states
from feedline.loader.loader import Loader
from feedline.loader.ranks import Coordinates, find_coordinates, process_group
from feedline.native import Ints
from feedline.order.layout import Layout, cumulative
from feedline.order.shares import apportion, whole_weights

_LEAVE_IT_OUT = (
    "leave the data's state out of this one launch (in Composer, load_ignore_keys=['state/dataset_state']). The "
    "interrupted epoch then repeats some rows and misses others"
)

_IDS_AT_A_TIME = 1 << 13


class _Start(NamedTuple):
    """This says where a pass starts. Workers learn it from a `PassTracker`, as a dict."""

    epoch: int = 0
    position: int = 0
    reads_on: bool = False  # whether the run batches its streams as feedline 0.1 did
    uncounted: int = 0  # the rows of this epoch that came before Composer's time was reset
    refusal: str | None = None  # why the state that was loaded cannot be resumed

    def next_epoch(self) -> "_Start":
        return _Start(self.epoch + 1, reads_on=self.reads_on)


class StreamingDataset(IterableDataset[Any]):
    """This is MosaicML Streaming's dataset, in feedline's order.

    Each iterator yields this rank's rows of the next epoch, in workers too, so load a state before making one.
    `dataset[i]` and `size` cover the stored rows. To transform rows, override `get_item` or `__getitem__`; they are
    still read many at a time. Arguments that were None stay None as attributes.

    The arguments are Streaming's, and docs/from-streaming.md says what becomes of each. These need more words.

    Args:
        streams: They may have different columns.
        remote: A URL as `fl.open` takes it. S3_ENDPOINT_URL is honoured. For Azure, write az://container, with the
            `account_name` in `storage_options`.
        batch_size: It must be the DataLoader's. `StreamingDataLoader` checks that, and torch's own cannot.
        cache_limit: With a limit, all streams share the `local` of the first remote stream.
        download_timeout: Seconds without a byte, for S3, Google, Azure and HTTP.
        sampling_method: When shuffling, "balanced" repeats no row until a stream has given them all.
        batching_method: With "random", an epoch has each stream's whole share. With "stratified", it has as many
            global batches as the first stream to run out can fill. "per_stream" cuts each share to whole global
            batches. "device_per_stream" cuts it to whole batches, takes a few more from the largest to leave whole
            steps, and resumes only with the same `batch_size`. With the last three, no row comes more often in an
            epoch than its stream's `repeat`, rounded up, and every epoch is the same without `shuffle`. With
            "stratified" and "device_per_stream", each node may download every shard.
        window: The shards that a shuffle reads at once over the whole job, for each stream if they are weighted. By
            default it is `num_canonical_nodes` (or 1) times a number of shards, rounded up to a multiple of 64. That
            number is 1 for "py1s" and 2 for "py2s". For "py1e" and "py1br" it is as many as hold `shuffle_block_size`
            rows, or else 1. "naive" is a full shuffle.
        storage_options, offline: As for `fl.open`.

    Examples:
        >>> from feedline.compat import StreamingDataset
        >>> len(StreamingDataset(local="data/web", shuffle=True, batch_size=8))
        600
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
        self.replication, self.shuffle, self.batching_method = replication, shuffle, batching_method
        self.shuffle_algo, self.shuffle_block_size = shuffle_algo, shuffle_block_size
        self.sampling_method, self.sampling_granularity = sampling_method, sampling_granularity
        self.partition_algo, self.num_canonical_nodes = partition_algo, num_canonical_nodes
        self.allow_unsafe_types, self.initial_physical_nodes = allow_unsafe_types, None
        self.epoch_seed_change = shuffle and sampling_method == "balanced"
        self.predownload = 8 * (self.batch_size or 8) if predownload is None else predownload
        self.cache_limit = bytes_in("cache_limit", cache_limit or 0) or None
        self.shuffle_seed = check_int("shuffle_seed", shuffle_seed)
        self._process = find_coordinates(None, None)
        self._coordinates = _replicated(self._process, replication)

        given = _given_streams(streams, remote, local)
        self.streams = [stream.as_given() for stream in given]
        for stream in self.streams:
            stream.fill_in(
                **inherited(
                    vars(stream), split=split or "", download_timeout=download_timeout, validate_hash=validate_hash
                ),
                download_retry=download_retry if stream.download_retry is None else stream.download_retry,
                keep_zip=keep_zip if stream.keep_zip is None else stream.keep_zip,
            )
        stream_set = StreamSet(
            self.streams,
            epoch_size=epoch_size,
            cache=None,
            cache_limit=self.cache_limit,
            offline=offline,
            storage_options=storage_options,
            allow_pickle=bool(allow_unsafe_types),
        )
        self._stored = with_same_columns(_opened(stream_set))
        sizes = [len(ds) for ds in self._stored]
        self.num_streams, self.samples_per_stream, self.num_samples = len(sizes), np.array(sizes), sum(sizes)
        self._first_ids = list(accumulate(sizes[:-1], initial=0))
        self.sample_offset_per_stream = np.array(self._first_ids)
        self._list_shards()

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
        _fill_in_weights(self.streams, order)
        for theirs, ours in zip(given, self.streams, strict=True):
            theirs.fill_in(**vars(ours))
        self._choose_batching(order)

        self._passes = PassTracker(_Start()._asdict())
        self._composer: Any = None  # its `State`, from its loading a checkpoint until that is used
        self._move(_Start())
        self._already_read: dict[int, dict[str, Any]] = {}
        if self.batch_size:
            for message in _loader_warnings(self._ordered, self.batch_size, self._coordinates, self._has_locality):
                warnings.warn(printable(message), stacklevel=2)

    def _list_shards(self) -> None:
        """Sets the attributes in which Streaming tells of its shards."""
        rows = [source_of(ds).catalog.rows for ds in self._stored]
        self.samples_per_shard = np.concatenate(rows).astype(np.int64)
        self.shards_per_stream, self.num_shards = np.array(list(map(len, rows))), len(self.samples_per_shard)
        self.shard_offset_per_stream = cumulative(self.shards_per_stream)[:-1]
        self.stream_per_shard = np.repeat(np.arange(self.num_streams), self.shards_per_stream)
        self.sample_offset_per_shard = cumulative(self.samples_per_shard)[:-1]
        self.spanner = _Spanner(cumulative(self.samples_per_shard))

    def _choose_batching(self, order: StreamOrder) -> None:
        """Makes the order of a new run, and the one in which a state of feedline 0.1 resumes if that is another."""
        method, is_alone = self.batching_method, self.num_streams == 1
        self._has_locality = is_alone or method != "device_per_stream"  # sorting a step by lane would mix its batches
        self._reading_on: Dataset | None = None
        self._cannot_batch: str | None = None
        if method == "random" or (is_alone and order.epoch_size == self.num_samples):
            self._ordered = order.by_row()
            return
        if is_alone:
            self._ordered, self._reading_on = order.by_batch_alone(), order.by_row()
            return
        if self.batch_size is None:
            raise ConfigError(f"batching_method={method!r} needs batch_size.")
        self._reading_on = order.by_batch_reading_on(method, self.batch_size, self._coordinates.world_size)
        try:
            self._ordered = order.by_batch(method, self.batch_size, self._coordinates.world_size)
        except ConfigError as error:  # raised on iterating, as by Streaming, since an old state may yet be loaded
            self._ordered, self._cannot_batch = self._reading_on, str(error)

    @property
    def size(self) -> int:
        """Returns the rows stored, in all streams."""
        return self.num_samples

    @cached_property
    def shards(self) -> list[Shard]:
        """Returns the row count and columns of each shard, stream after stream."""
        return [shard for ds in self._stored for shard in shards_of(ds)]

    @property
    def cache_usage(self) -> int:
        """Returns the bytes in the caches that streams are fetched to. Shards that are read in place take none."""
        pairs = zip(self.streams, self._stored, strict=True)
        caches = {source_of(ds).cache() for stream, ds in pairs if stream.is_fetched}
        return sum(cache.quota.survey()[1] for cache in caches if cache)

    @property
    def next_epoch(self) -> int:
        """Returns the epoch of the next iterator."""
        return self._starts()[1].epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        if (epoch := check_int("next_epoch", epoch)) != self.next_epoch:
            self._move(_Start(epoch, reads_on=self._starts()[1].reads_on))

    def __len__(self) -> int:
        """Returns the rows that each rank yields in a whole epoch."""
        return self.length

    def get_item(self, sample_id: int, retry: int = 7) -> Any:
        """Returns a stored row, counting through the streams in turn. `retry` is no longer needed.

        Examples:
            >>> from feedline.compat import StreamingDataset
            >>> StreamingDataset(local="data/web").get_item(7)["id"]
            7
        """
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
        is_worker = this_worker().base_seed is not None
        self._follow_composers_time()
        if is_worker:  # its copy of Composer's time stands still
            self._composer = None
        elif signal_handlers():  # one that asks for a state could not read its rows during a read
            stage_of(self._order_from(self._starts()[1])).describe()
        try:
            start = _Start(**self._passes.begin(self._plan))
        except (ConfigError, StateError) as error:
            if is_worker:  # a persistent worker would die of an error here, and its message with it
                return _raising(error)
            raise
        stage = stage_of(self._order_from(start))
        share = WorkerShare(
            start.position,
            stage.length,
            self.batch_size,
            self._coordinates,
            this_worker(),
            self._lanes_from(start),
            equal_rows=True,
        )
        view = Dataset(_WorkerRows(stage, share))
        rows = _rows_of(view, start.epoch, self.batch_size)
        if not self._is_overridden():
            return rows
        return self._through_overrides(_sample_ids_of(view, start.epoch, self._stored, self._first_ids), rows)

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        """Returns the state once all ranks together have consumed `num_samples` rows.

        They count from the start of the epoch, or else from where its iterator began. As in Composer, no rows from
        the start of an epoch means that the last iterator's epoch is over. A state that is not at the end of a step
        cannot be resumed.

        Examples:
            ```python
            saved = dataset.state_dict(num_samples=steps * global_batch_size, from_beginning=True)
            ```
        """
        num_samples = check_int("num_samples", num_samples)
        current, upcoming = self._starts()
        start = upcoming if current is None or (from_beginning and not num_samples) else current
        position = num_samples + (start.uncounted if from_beginning else start.position)
        if num_samples and getattr(self, "packing_ratio", 1) not in (None, 1):
            # llm-foundry's subclass estimates the rows from the packs and rounds down, but whole steps were read.
            position = min(position + (start.position - position) % self._step_size, self.epoch_size)
        fault = self._fault_in_count(start, position)
        if fault:  # an error would cost the model's checkpoint too
            warnings.warn(f"This state will be refused on a resume: {fault}", stacklevel=2)
        return self._state_at(start._replace(position=min(position, self.epoch_size)), fault)

    def load_state_dict(self, obj: Mapping[str, Any] | None) -> None:
        """Makes the next iterator resume from any rank's state, saved at any world size.

        A sound state that this dataset cannot resume is refused only when it is used. Until then, a new phase of
        training may load another state over it, or reset Composer's time.

        Examples:
            ```python
            dataset.load_state_dict(saved)
            ```
        """
        composer = composer_state()
        with signals_deferred():
            start, batches = self._start_in(obj), composer and len(composer.train_dataloader)
            self._move(start)
            self._composer = composer
            if composer and composer.dataloader_len == batches:  # it has measured an epoch, which may now be longer
                composer.dataloader_len = len(composer.train_dataloader)

    def __getstate__(self) -> dict[str, Any]:
        self._check_ranks()  # a spawned worker has no group or caller to look at
        self._follow_composers_time()
        return {**vars(self), "_composer": None}

    @property
    def _step_size(self) -> int:
        return (self.batch_size or 1) * self._coordinates.world_size

    def _order_from(self, start: _Start) -> Dataset:
        return self._reading_on if start.reads_on and self._reading_on is not None else self._ordered

    def _lanes_from(self, start: _Start) -> int | None:
        return stage_of(self._order_from(start)).traits.lanes if self._has_locality else None

    def _move(self, start: _Start) -> None:
        self._passes.move(start._asdict())
        self.epoch_size = len(self._order_from(start))
        self.length = -(-self.epoch_size // self._coordinates.world_size)

    def _plan(self, upcoming: PassStart) -> tuple[PassStart, PassStart]:
        """Returns the starts of this pass and the next, or refuses the pass."""
        if (start := _Start(**upcoming)).refusal:
            raise StateError(start.refusal)
        if self._cannot_batch and not start.reads_on:
            raise ConfigError(self._cannot_batch)
        return upcoming, start.next_epoch()._asdict()

    def _starts(self) -> tuple[_Start | None, _Start]:
        """Returns where the latest pass began and where the next will, or refuses the state that was loaded."""
        self._follow_composers_time()
        current, upcoming = self._passes.starts()
        if upcoming["refusal"]:
            raise StateError(upcoming["refusal"])
        return _Start(**current) if current else None, _Start(**upcoming)

    def _follow_composers_time(self) -> None:
        """Begins a new phase if Composer has reset its time since it loaded a state, and no pass has begun."""

        def new_phase(loaded: dict[str, Any]) -> dict[str, Any]:
            start = _Start(**loaded)  # with a refusal, this is the start of the data
            if start.position >= self.epoch_size:  # Composer no longer has that epoch to end
                start = start.next_epoch()
            return start._replace(uncounted=start.position, refusal=None)._asdict()

        if is_at_time_zero(self._composer):
            self._passes.amend(new_phase)

    def _state_at(self, start: _Start, fault: str | None = None) -> dict[str, Any]:
        has_new_rule = self._reading_on is not None and not start.reads_on
        optional = {"fault": fault, "uncounted": start.uncounted, "batches_within_epochs": has_new_rule}
        pipeline = stage_of(self._order_from(start)).describe()
        fields = encode_fields(pipeline=pipeline, **{name: value for name, value in optional.items() if value})
        return {"epoch": start.epoch, "sample_in_epoch": start.position, KEY: fields}

    def _start_in(self, state: Any) -> _Start:
        """Returns where a state resumes, or why it cannot. A damaged state is an error at once."""
        if state is None:
            return _refused(f"The checkpoint has no state for the data. To resume all the same, {_LEAVE_IT_OUT}.")
        if not isinstance(state, Mapping):
            raise malformed(f"it is a {type(state).__name__}, not a dict")
        if KEY not in state and "num_canonical_nodes" in state:
            return _start_in_theirs(state, len(self._ordered))
        if KEY not in state and "pipeline" in state:
            return _refused("The state is a fl.Loader's. Resume with that loader.")
        fields = decode_fields(state)
        start = _Start(
            number_in(state, "epoch"),
            number_in(state, "sample_in_epoch"),
            reads_on=self._reading_on is not None and not fields.get("batches_within_epochs"),
            uncounted=number_in({"uncounted": 0, **fields}, "uncounted"),
        )
        ordered = self._order_from(start)
        if found := difference(fields.get("pipeline"), stage_of(ordered).describe()):
            return _refused(
                f"The state is for other data or other arguments: {found}. Resume with the streams, weights and "
                "shuffle settings that it was saved with."
            )
        if fault := fields.get("fault"):
            return _refused(
                f"The state does not tell which rows were consumed: {fault} To resume now, {_LEAVE_IT_OUT}."
            )
        if start.position > len(ordered):
            raise malformed(f"sample_in_epoch is {start.position:,}, in an epoch of {len(ordered):,} rows")
        return start

    def _is_overridden(self) -> bool:
        """Tells whether a subclass transforms rows, or `get_item` has been replaced on this object."""
        own_get_item = getattr(self.get_item, "__func__", None) is StreamingDataset.get_item
        return not own_get_item or type(self).__getitem__ is not StreamingDataset.__getitem__

    def _through_overrides(self, ids: Iterator[int], rows: Iterator[dict[str, Any]]) -> Iterator[Any]:
        """Passes each row through a subclass's override, whose call of `get_item` finds the row already read."""
        for sample_id, row in zip(ids, rows, strict=True):
            self._already_read = {sample_id: row}
            yield self[sample_id]

    def _fault_in_count(self, start: _Start, position: int) -> str | None:
        """Says what is wrong with a count of samples from which a resume would repeat or miss rows, if anything."""
        ranks, step_size = self._coordinates.world_size, self._step_size
        splits_a_step = position and (position - start.position) % step_size and (ranks > 1 or self._lanes_from(start))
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
    """This is torch's DataLoader, with a state that counts the batches delivered. Other datasets have no state.

    Examples:
        >>> from feedline.compat import StreamingDataLoader, StreamingDataset
        >>> loader = StreamingDataLoader(StreamingDataset(local="data/web", batch_size=2), batch_size=2)
        >>> next(iter(loader))["id"]
        tensor([0, 1])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_samples_yielded = 0
        self._starting_at: _Start | None = None  # from the making of an iterator to its first batch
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
            self._starting_at = self.dataset._starts()[1]
        self.num_samples_yielded = 0
        for batch in super().__iter__():
            self.num_samples_yielded += self.batch_size or 1  # a collate function may pack rows, or hide them
            self._starting_at = None
            yield batch
        self._starting_at = None

    def state_dict(self) -> dict[str, Any] | None:
        """Returns the position after the last batch delivered. After an epoch's last, it is the next epoch's start.

        Examples:
            ```python
            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, "checkpoint.pt")
            ```
        """
        if not isinstance(dataset := self.dataset, StreamingDataset):
            return None
        current, upcoming = dataset._starts()
        if current is None or self._starting_at or not self.num_samples_yielded:
            return dataset._state_at(self._starting_at or upcoming)
        ranks = dataset._coordinates.world_size
        consumed = self.num_samples_yielded * ranks
        left_per_rank = -(-(dataset.epoch_size - current.position - consumed) // ranks)
        smallest_batch = (self.batch_size or 1) if self.drop_last else 1
        if left_per_rank < smallest_batch:
            return dataset.state_dict(0, True)
        return dataset.state_dict(consumed, False)

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Resumes from any rank's state. One that does not fit is refused at once, and nothing changes.

        Examples:
            ```python
            loader.load_state_dict(torch.load("checkpoint.pt")["data"])
            ```
        """
        if isinstance(self.dataset, StreamingDataset):
            with signals_deferred():
                if refusal := self.dataset._start_in(obj).refusal:
                    raise StateError(refusal)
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


def _fill_in_weights(streams: list[Stream], order: StreamOrder) -> None:
    """Gives each stream all three of its weights, whichever one it was made with."""
    counts, total = apportion(order.epoch_size, order.weights), sum(order.weights)
    for stream, ds, weight, count in zip(streams, order.stored, order.weights, counts, strict=True):
        stream.fill_in(proportion=weight / total, repeat=count / len(ds), choose=count)


class _Spanner:
    """Indexing this with a sample's number gives its shard, and its row in that shard."""

    def __init__(self, starts: Ints) -> None:
        self._starts = starts

    def __getitem__(self, sample_id: int) -> tuple[int, int]:
        if not 0 <= sample_id < self._starts[-1]:
            raise PositionError(f"There is no sample {sample_id:,} among the {self._starts[-1]:,} stored.")
        shard = int(np.searchsorted(self._starts, sample_id, side="right")) - 1
        return shard, int(sample_id - self._starts[shard])


def _replicated(process: Coordinates, replication: int | None) -> Coordinates:
    copies = 1 if replication is None else check_int("replication", replication, 1)
    if process.world_size % copies:
        raise ConfigError(f"replication={copies} must divide the world size, which is {process.world_size}.")
    return Coordinates(process.rank // copies, process.world_size // copies)


def _on_epoch(epoch: int) -> None:
    load_overlooked_states()


# States


def _refused(reason: str) -> _Start:
    return _Start(refusal=f"{reason} {NEW_PHASE}")


def _raising(error: Exception) -> Iterator[Any]:
    """Raises an error when the first row is asked for."""
    yield from ()
    raise error


def _start_in_theirs(state: Mapping[str, Any], rows: int) -> _Start:
    epoch, position = max(number_in(state, "epoch", -1), 0), number_in(state, "sample_in_epoch")
    if 0 < position < rows:
        return _refused(
            f"MosaicML Streaming saved this state {position:,} samples into epoch {epoch}. feedline has its own "
            "order, so it cannot tell which rows those were. Switch at a checkpoint from the end of an epoch, or "
            f"{_LEAVE_IT_OUT}."
        )
    return _Start(epoch, min(position, rows))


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
    first_of = {id(source_of(ds)): first for ds, first in zip(stored, first_ids, strict=True)}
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
