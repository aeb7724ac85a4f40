"""Lance's samplers, with equal work for all ranks and a position that can be saved."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import pyarrow as pa
from lance.sampler import Sampler

from feedline._checks import check_int, check_version, seed_of
from feedline._lazy import cached_property
from feedline.compat.states import KEY, decode_fields, encode_fields, malformed, number_in
from feedline.compat.workers import PassStart, PassTracker, WorkerShare, refuse_second_sharding, this_worker
from feedline.errors import ConfigError, StateError
from feedline.loader.ranks import find_coordinates, process_group
from feedline.native import Ints
from feedline.order.keys import digest
from feedline.order.layout import Layout
from feedline.order.shuffles import BlockShuffle, RunShuffle, along_lanes

check_version("lance", __name__)

_BYTES_PER_READ = 8 << 20
_ROWS_PER_READ = 1 << 18
_THREADS = 2
_SHORTEST_SCAN = 1 << 10


class _ResumableSampler(Sampler):  # type: ignore[misc]
    """The three samplers differ only in their order, and share all the rest from this class.

    An epoch's order depends on one number, its `stride`: the batch size, or for fragments the world size, with which
    the epoch began. A state keeps it until that epoch is over, so the order survives a change of either.
    """

    _kind: str

    def __init__(self, rank: int, world_size: int, randomize: bool = False, seed: int = 0) -> None:
        self._coordinates = find_coordinates(rank, world_size)
        self._randomize, self._seed = bool(randomize), seed_of(seed)
        self._passes = PassTracker(_start_of(0))
        self._rows: _LanceRows | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass, in persistent workers too. A position loaded in that epoch is kept.

        Examples:
            ```python
            for epoch in range(3):
                sampler.set_epoch(epoch)
                train_on(dataset)
            ```
        """
        current, upcoming = self._passes.starts()
        if (epoch := check_int("epoch", epoch)) != upcoming["epoch"] or current is not None:
            self._passes.move(_start_of(epoch))

    def state_dict(self, batches: int) -> dict[str, Any]:
        """Returns the state once the training loop has taken `batches` batches from its latest iterator.

        Only the loop can count them, as `LanceDataset` and a DataLoader both read ahead. After an epoch's last batch,
        the state is the next epoch's start.

        Examples:
            ```python
            for taken, batch in enumerate(dataset, start=1):
                saved = sampler.state_dict(taken)
            ```
        """
        batches = check_int("batches", batches)
        current, upcoming = self._passes.starts()
        start = current or upcoming
        if batches:
            if current is None or start["position"] + (batches - 1) * start["step_size"] >= start["rows"]:
                raise ConfigError(
                    f"The latest iterator has not given {batches:,} batches. Count from 0 with each new iterator, and "
                    "take the state before calling set_epoch."
                )
            position = start["position"] + batches * start["step_size"]
            start = {**start, "position": position} if position < start["rows"] else _start_of(start["epoch"] + 1)
        fields = encode_fields(order=self._order(), stride=start["stride"], data=start["data"])
        return {"epoch": start["epoch"], "position": start["position"], KEY: fields}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from any rank's state, saved at any world size and batch size.

        No row is repeated or skipped, and with the same global batch each remaining step has the same rows. A state
        from inside an epoch is refused for the rows of another version or another filter.

        Examples:
            ```python
            sampler.load_state_dict(saved)
            ```
        """
        fields = decode_fields(state)
        if fields.get("order") != self._order():
            raise StateError(f"The state is for {fields.get('order')}, and this is {self._order()}. Use the same.")
        start = _start_of(number_in(state, "epoch"))
        if position := number_in(state, "position"):
            start.update(position=position, stride=number_in(fields, "stride", 1), data=str(fields.get("data")))
        self._passes.move(start)

    def __call__(
        self,
        dataset: Any,
        *args: Any,
        batch_size: int = 128,
        columns: list[str] | dict[str, str] | None = None,
        filter: Any = None,
        batch_readahead: int = 16,
        with_row_id: bool | None = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        if args or kwargs:
            raise ConfigError(f"{type(self).__name__} has no use for the arguments {[*args, *kwargs]}.")
        self._check_sharding()
        batch_size, readahead = check_int("batch_size", batch_size, 1), check_int("batch_readahead", batch_readahead)
        if self._rows is None or not self._rows.is_for(dataset, filter):
            self._rows = _LanceRows(dataset, filter)
        rows, layout = self._rows, self._rows.layout
        start = self._passes.begin(lambda upcoming: self._plan(upcoming, rows, batch_size))
        lanes, worker = self._lanes(start["stride"]), this_worker()
        share = WorkerShare(
            start["position"], layout.rows, batch_size, self._coordinates, worker, lanes, equal_rows=False
        )

        def rows_at(items: Ints) -> Ints:
            return self._rows_at(layout, start["epoch"], start["stride"], share.positions(items))

        if with_row_id:
            names = dataset.schema.names if columns is None else columns
            columns = {**names, "_rowid": "_rowid"} if isinstance(names, dict) else [*names, "_rowid"]
        return rows.batches(len(share), rows_at, batch_size, columns, readahead)

    def __getstate__(self) -> dict[str, Any]:
        self._check_sharding()  # a spawned worker has no caller to look at
        return {**vars(self), "_rows": None}

    def _check_sharding(self) -> None:
        refuse_second_sharding(self._coordinates, "use FullScanSampler")

    def _plan(self, upcoming: PassStart, rows: "_LanceRows", batch_size: int) -> tuple[PassStart, PassStart]:
        """Returns the start of this pass, now that its rows and batch size are known, and that of the next pass."""
        if upcoming["data"] not in (None, rows.fingerprint):
            raise StateError(
                "The state was saved in the middle of an epoch over other rows. Open the dataset at the same version, "
                "with the same filter, or start the next epoch with set_epoch."
            )
        if upcoming["position"] > rows.layout.rows:
            raise malformed(f"its position lies past the {rows.layout.rows:,} rows")
        current = {
            **upcoming,
            "stride": upcoming["stride"] or self._stride(batch_size),
            "data": rows.fingerprint,
            "rows": rows.layout.rows,
            "step_size": batch_size * self._coordinates.world_size,
        }
        return current, _start_of(upcoming["epoch"])

    def _order(self) -> str:
        return f"{self._kind} " + (f"randomized with seed {self._seed}" if self._randomize else "not randomized")

    def _stride(self, batch_size: int) -> int:
        return batch_size

    def _lanes(self, stride: int) -> int | None:
        return None

    @abstractmethod
    def _rows_at(self, layout: Layout, epoch: int, stride: int, positions: Ints) -> Ints: ...


class FullScanSampler(_ResumableSampler):
    """This sampler gives every row in stored order, on every rank. A DataLoader's workers share the batches.

    As with the other samplers, a `filter` is evaluated before the first batch, in each process, and takes 8 bytes for
    each row that passes. `batch_readahead` is the least number of batches read at a time, and `with_row_id` works.

    Examples:
        ```python
        dataset = LanceDataset("ids.lance", batch_size=8, sampler=FullScanSampler())
        ```
    """

    _kind = "a FullScanSampler"

    def __init__(self) -> None:
        super().__init__(0, 1)

    def _rows_at(self, layout: Layout, epoch: int, stride: int, positions: Ints) -> Ints:
        return positions


class _ShardedSampler(_ResumableSampler):
    @classmethod
    def from_torch(cls, randomize: bool = False, seed: int = 0) -> Self:
        """Returns the sampler for this process's rank in torch's process group.

        Examples:
            ```python
            sampler = ShardedBatchSampler.from_torch(randomize=True)
            ```
        """
        if (group := process_group()) is None:
            raise ConfigError("from_torch needs a process group. Initialise one first, or pass rank and world_size.")
        return cls(group.rank, group.world_size, randomize, seed)


class ShardedFragmentSampler(_ShardedSampler):
    """The fragments are laid end to end, in random order if `randomize`, and each rank reads an equal part.

    A part may begin and end inside a fragment, so there is no `iter_fragments` to override.

    Examples:
        ```python
        dataset = LanceDataset("ids.lance", batch_size=8, sampler=ShardedFragmentSampler(rank=0, world_size=2))
        ```
    """

    _kind = "a ShardedFragmentSampler"

    def _stride(self, batch_size: int) -> int:
        return self._coordinates.world_size

    def _lanes(self, stride: int) -> int:
        return stride

    def _rows_at(self, layout: Layout, epoch: int, stride: int, positions: Ints) -> Ints:
        if self._randomize:
            return BlockShuffle(stride, self._seed).rows(layout, epoch, positions)
        return along_lanes(positions, layout.rows, stride)


class ShardedBatchSampler(_ShardedSampler):
    """The ranks take turns at runs of `batch_size` neighbouring rows, which are in random order if `randomize`.

    Examples:
        ```python
        dataset = LanceDataset("ids.lance", batch_size=8, sampler=ShardedBatchSampler(rank=0, world_size=2))
        ```
    """

    _kind = "a ShardedBatchSampler"

    def _rows_at(self, layout: Layout, epoch: int, stride: int, positions: Ints) -> Ints:
        return RunShuffle(stride, self._seed).rows(layout, epoch, positions) if self._randomize else positions


def _start_of(epoch: int) -> PassStart:
    """Returns the start of an epoch. Its `stride` and `data`, the rows' fingerprint, stay open until a pass begins."""
    return {"epoch": epoch, "position": 0, "stride": None, "data": None}


# Reading rows by number


class _LanceRows:
    """This numbers the rows of a Lance dataset that pass a filter, and reads them by number.

    A filter costs one scan of the columns that it names, and 8 bytes for each row that passes.
    """

    def __init__(self, dataset: Any, filter: Any) -> None:
        self._dataset, self._version, self._filter = dataset, dataset.version, str(filter)
        self._ids: np.ndarray | None = None
        fragments = dataset.get_fragments()
        self._files = [file.path for fragment in fragments for file in fragment.metadata.files[:1]]
        if filter is None:
            self.layout = Layout([fragment.count_rows() for fragment in fragments])
            return
        found = dataset.scanner(columns=[], filter=filter, with_row_id=True, with_row_address=True).to_table()
        addresses = found["_rowaddr"].to_numpy()
        self._ids = found["_rowid"].to_numpy()[np.argsort(addresses, kind="stable")]  # an index may change the order
        self.layout = Layout(np.unique(addresses >> np.uint64(32), return_counts=True)[1])

    def is_for(self, dataset: Any, filter: Any) -> bool:
        """Tells whether these are still the dataset's rows. A write moves the same object to a new version."""
        return dataset is self._dataset and (dataset.version, str(filter)) == (self._version, self._filter)

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of the rows. Lance names its data files at random, so those names tell datasets apart."""
        return digest(*self._files, self.layout.sizes, b"" if self._ids is None else self._ids)

    def batches(
        self, count: int, rows_at: Callable[[Ints], Ints], batch_size: int, columns: Any, readahead: int
    ) -> Iterator[Any]:
        """Yields items 0..count-1 as RecordBatches. One read serves many, and the next are under way meanwhile."""

        def read(start: int, batches: int) -> Any:
            return self._take(rows_at(np.arange(start, min(start + batches * batch_size, count))), columns)

        with ThreadPoolExecutor(_THREADS, "feedline-lance") as threads:
            asked, coming = batch_size, deque([threads.submit(read, 0, 1)] if count else [])
            while coming:
                table = coming.popleft().result()
                batches = max(_rows_to_read_after(table) // batch_size, 1)
                # Large reads are slow, so it is more of them that make up `readahead`.
                while asked < count and (len(coming) < _THREADS or len(coming) * batches < readahead):
                    coming.append(threads.submit(read, asked, batches))
                    asked += batches * batch_size
                yield from _cut(table, batch_size)

    def _take(self, rows: Ints, columns: Any) -> Any:
        if self._ids is not None:
            return self._dataset._take_rows(self._ids[rows].tolist(), columns)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if _is_worth_scanning(rows) else []
        scans = (
            self._dataset.to_table(columns, offset=int(run[0]), limit=len(run), batch_size=len(run)) for run in runs
        )
        return pa.concat_tables(scans) if runs else self._dataset.take(rows.tolist(), columns)


def _is_worth_scanning(rows: Ints) -> bool:
    """Tells whether rows lie in long runs. A scan costs more to start than a take, and far less for each row."""
    return bool(len(rows) >= _SHORTEST_SCAN * (1 + np.count_nonzero(np.diff(rows) != 1)))


def _rows_to_read_after(table: Any) -> int:
    """Returns how many rows the next read should take. Reads grow by degrees, in case later rows are larger."""
    fitting: int = _BYTES_PER_READ * len(table) // max(table.nbytes, 1)
    return min(fitting, _ROWS_PER_READ, 4 * len(table))


def _cut(table: Any, batch_size: int) -> list[Any]:
    starts, chunks = range(0, len(table), batch_size), table.to_batches()
    if len(chunks) == 1:
        return [chunks[0].slice(start, batch_size) for start in starts]
    return [batch for start in starts for batch in table.slice(start, batch_size).combine_chunks().to_batches()]
