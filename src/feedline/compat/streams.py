"""MosaicML Streaming's streams, sizes and shuffles in feedline's terms. It needs no torch.

`StreamingDataset` and ModernBERT's blocks both take streams. The rules here for weights, windows and batching shape the
order of the data, and are frozen with it.
"""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, cast

from feedline._checks import check_int
from feedline.dataset import opening
from feedline.dataset.dataset import Dataset, stage_of
from feedline.dataset.opening import concat, mix
from feedline.dataset.pipeline import name_of, sources_of
from feedline.dataset.stage import Epochs, Reordered, Request, Stage, Transformed
from feedline.errors import ConfigError, DataError
from feedline.formats.columns import Table, absent
from feedline.formats.mds.source import MdsSource
from feedline.native import Ints
from feedline.order import splitting
from feedline.order.keys import derive_key
from feedline.order.layout import Layout
from feedline.order.sampler import Sampler
from feedline.order.shares import apportion, as_fraction
from feedline.storage.cache import CacheOption, find_cache

Path = str | os.PathLike[str]

_ROWS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BYTES = {"": 1, "b": 1} | {f"{prefix}b": 1024**power for power, prefix in enumerate("kmgtpezy", start=1)}
_SIZE = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30}) *([a-z]*)")
_TAKE_A_TIMEOUT = ("s3://", "gs://", "az://", "http://", "https://")
_SHARDS_PER_NODE = {"py1s": 1, "py2s": 2}
_WINDOW_UNIT = 64


@dataclass(kw_only=True, eq=False)
class Stream:
    """A stream is one MDS dataset of a mixture, with at most one weight.

    A `StreamingDataset` fills in the other weights and its own defaults. A later one still goes by what you gave.

    Args:
        remote, local: Where the data is. With both, `local` is the folder of the node cache.
        split: The subfolder with the index. By default, the dataset's `split`.
        proportion: Its share of an epoch, in any scale. All streams have one, or none does.
        repeat: How many passes over it an epoch has. It may be fractional.
        choose: How many of its rows an epoch has.
        download_timeout: Seconds without a byte after which a request is made again. By default, the dataset's.
        download_retry, validate_hash, keep_zip: No longer needed.

    Examples:
        >>> from feedline.compat import Stream
        >>> code = Stream(remote="s3://bucket/code", local="/scratch/code", proportion=0.3)
    """

    remote: Path | None = None
    local: Path | None = None
    split: str | None = None
    proportion: float | None = None
    repeat: float | None = None
    choose: int | None = None
    download_retry: int | None = None
    download_timeout: float | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None

    def __post_init__(self) -> None:
        if not (self.remote or self.local):
            raise ConfigError("A stream needs remote, local or both.")
        weights = {name: getattr(self, name) for name in ("proportion", "repeat", "choose")}
        given = [name for name, weight in weights.items() if weight is not None]
        if len(given) > 1:
            raise ConfigError(f"A stream takes one of proportion, repeat and choose, not {' and '.join(given)}.")
        for name in given:
            (check_int if name == "choose" else as_fraction)(name, weights[name])
        if self.download_timeout is not None and not as_fraction("download_timeout", self.download_timeout):
            raise ConfigError("download_timeout must be above 0.")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).update({name: value, "_given": {**vars(self).get("_given", {}), name: value}})

    def as_given(self) -> "Stream":
        """Returns a copy without the values that a dataset has filled in."""
        stream = copy.copy(self)
        stream.fill_in(**vars(self)["_given"])
        stream.__post_init__()
        return stream

    def fill_in(self, **derived: Any) -> None:
        """Sets attributes for client code to read, which `as_given` leaves out."""
        vars(self).update(derived)

    @property
    def safe_keep_zip(self) -> bool:
        """Tells whether Streaming would keep the compressed shards."""
        return bool(self.keep_zip) or not self.is_fetched

    @property
    def is_fetched(self) -> bool:
        """Tells whether its shards are copied from `remote`, rather than read where they are."""
        if not (self.remote and self.local):
            return bool(self.remote)
        return os.path.abspath(self.remote) != os.path.abspath(self.local)


class StreamSet:
    """A set of streams is checked as it is made, which needs no data. Only `open` touches that.

    Args:
        epoch_size: Rows in an epoch, as a number or a text such as '10m'. By default the streams' weights decide.
        cache: The node cache. By default, a stream that is fetched is cached in its `local`.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        *,
        epoch_size: int | str | None,
        cache: CacheOption,
        cache_limit: int | str | None,
        offline: bool | None,
        storage_options: Mapping[str, Any] | None,
        allow_pickle: bool,
    ) -> None:
        self._streams, self._epoch_size = streams, rows_in("epoch_size", epoch_size or 0)
        if len({stream.proportion is None for stream in streams}) > 1:
            raise ConfigError("Give every stream a proportion, or none: it cannot be combined with repeat or choose.")
        if self._epoch_size and any(stream.repeat is not None or stream.choose is not None for stream in streams):
            raise ConfigError("repeat and choose decide the size of an epoch. Leave out epoch_size, or use proportion.")
        caches = [stream.local if cache is None and stream.is_fetched else cache for stream in streams]
        if cache_limit:  # it is for all the streams together, and a limit holds for one folder
            caches = [next((folder for folder in caches if folder is not None), None)] * len(streams)
        self.sources: list[dict[str, Any]] = [  # the arguments of each `fl.open`
            {
                "path": _path(stream),
                "split": stream.split or None,
                "format": "mds",
                "cache": folder,
                "cache_limit": cache_limit,
                "offline": offline,
                "storage_options": {**_storage_options(stream), **(storage_options or {})} or None,
                "allow_pickle": allow_pickle,
                "fetch": "blocks" if stream.is_fetched else None,
            }
            for stream, folder in zip(streams, caches, strict=True)
        ]
        for folder in caches:
            find_cache(folder, cache_limit, offline)  # to check them

    def open(self) -> list[Dataset]:
        """Opens each stream in stored order, and refuses one that has no rows."""
        stored = [opening.open(**arguments) for arguments in self.sources]
        if empty := [ds for ds in stored if not len(ds)]:
            raise DataError(f"The stream {name_of(stage_of(empty[0]))} has no rows. Leave it out.")
        return stored

    def weigh(self, sizes: Sequence[int]) -> tuple[list[float], int]:
        """Returns each stream's weight and the number of rows in an epoch, given how many rows each stream has."""
        if proportions := [stream.proportion for stream in self._streams if stream.proportion is not None]:
            return proportions, self._epoch_size or sum(sizes)
        counts = [_rows_per_epoch(stream, size) for stream, size in zip(self._streams, sizes, strict=True)]
        if not any(counts):
            raise ConfigError("With these values of repeat and choose, an epoch has no rows.")
        return list(counts), self._epoch_size or sum(counts)


class StreamOrder(NamedTuple):
    """This holds all that decides the order of the streams' rows, but for the batching method."""

    stored: list[Dataset]
    weights: list[int]
    epoch_size: int
    shuffle: bool
    window: int | None
    seed: int
    redraw: bool

    def by_row(self) -> Dataset:
        """Returns the dataset for the batching method "random", which ignores where batches begin and end."""
        stored, counts = self.stored, apportion(self.epoch_size, self.weights)
        if counts == [len(ds) for ds in stored]:  # one shuffle serves, so the window does not grow with the streams
            return self._shuffled(_joined(stored), self.seed)
        if not self.shuffle:
            return _joined([self._unshuffled(number, rows) for number, rows in enumerate(counts)])
        if len(stored) == 1:
            return self._shuffled(stored[0], self.seed).resize(self.epoch_size, self.redraw)
        return mix(self._sources(), self.weights, epoch_size=self.epoch_size, seed=self.seed, redraw=self.redraw)

    def by_batch(self, method: str, batch_size: int, world_size: int) -> Dataset:
        """Returns the dataset for any other batching method. An epoch leaves out the rows that fill no batch."""
        step_size, counts = batch_size * world_size, apportion(self.epoch_size, self.weights)
        if method == "stratified":
            each_step = self._rows_per_step(step_size)
            steps = min(count // rows for count, rows in zip(counts, each_step, strict=True) if rows)
            kept = [steps * rows for rows in each_step]
        else:
            kept = self._in_whole_batches(counts, _group_size(method, batch_size, world_size), step_size)
        sources = list(map(self._one_epoch, range(len(counts)), counts, kept))
        if method == "stratified":
            sources = list(map(_without_lanes, sources))
        mixed = mix(sources, kept, seed=self.seed, group_size=_group_size(method, batch_size, world_size))
        return mixed if self.shuffle else Dataset(_FirstEpoch(stage_of(mixed)))

    def by_batch_alone(self) -> Dataset:
        """Returns what `by_batch` gives for a lone stream, every batch of which is pure, however short."""
        return self._one_epoch(0, self.epoch_size, self.epoch_size)

    def by_batch_reading_on(self, method: str, batch_size: int, world_size: int) -> Dataset:
        """Returns the order in which feedline 0.1's states resume. Its streams read on across the ends of epochs."""
        step_size = batch_size * world_size
        if self.epoch_size < step_size:
            raise ConfigError(f"batching_method={method!r} needs an epoch of at least a global batch, {step_size:,}.")
        sources, weights = self._sources(), self.weights
        if method == "stratified":
            sources, weights = list(map(_without_lanes, sources)), self._rows_per_step(step_size)
        rows, group_size = self.epoch_size - self.epoch_size % step_size, _group_size(method, batch_size, world_size)
        return mix(sources, weights, epoch_size=rows, seed=self.seed, redraw=self.redraw, group_size=group_size)

    def _in_whole_batches(self, counts: list[int], batch_size: int, step_size: int) -> list[int]:
        """Rounds each stream's rows down to whole batches, and then takes from the largest to leave whole steps."""
        kept = [count - count % batch_size for count in counts]
        for _ in range(sum(kept) % step_size // batch_size):
            kept[kept.index(max(kept))] -= batch_size
        if starved := [number for number, rows in enumerate(kept) if self.weights[number] and not rows]:
            raise ConfigError(
                f"Stream {starved[0]} has {counts[starved[0]]:,} rows in an epoch, too few for a batch of its own, of "
                f"{batch_size:,} rows in a step of {step_size:,}. Raise its weight, lower the batch size, or use "
                "batching_method='random'."
            )
        return kept

    def _one_epoch(self, number: int, count: int, kept: int) -> Dataset:
        """Returns the rows that an epoch keeps of the `count` that are one stream's share."""
        if not self.shuffle:
            return self._replace(redraw=False)._unshuffled(number, count).resize(kept, redraw=False)
        ds = self._shuffled(self.stored[number], self._seed_of(number))
        return Dataset(_WithinPasses(stage_of(ds), kept)) if self.redraw and kept else ds.resize(kept, redraw=False)

    def _rows_per_step(self, step_size: int) -> list[int]:
        counts = apportion(step_size, self.weights)
        if starved := [number for number, count in enumerate(counts) if self.weights[number] and not count]:
            raise ConfigError(
                f"With batching_method='stratified', stream {starved[0]} gets no row in a global batch of "
                f"{step_size:,}. Raise its weight or the batch size, or use 'random'."
            )
        return counts

    def _sources(self) -> list[Dataset]:
        return [self._shuffled(ds, self._seed_of(number)) for number, ds in enumerate(self.stored)]

    def _shuffled(self, ds: Dataset, seed: int) -> Dataset:
        return ds.shuffle(seed, self.window) if self.shuffle else ds

    def _unshuffled(self, number: int, rows: int) -> Dataset:
        """Returns so many rows of one stream, as whole passes and then a subset."""
        ds = self.stored[number]
        passes, rest = divmod(rows, len(ds))
        parts = [ds.repeat(passes)]
        if rest:
            parts.append(ds.sample(Subset(rest, self._seed_of(number), self.redraw)))
        return _joined(parts)

    def _seed_of(self, number: int) -> int:
        """Returns a stream's own seed. Streams of equal shape, such as translations, must not be shuffled alike."""
        return derive_key("stream", self.seed, number)


class Subset(Sampler):
    """This sampler picks `size` random rows from all the blocks, and keeps their order. States hold its name."""

    def __init__(self, size: int, seed: int, redraw: bool) -> None:
        self.size, self.seed, self.varies_by_epoch = size, seed, redraw

    def length(self, layout: Layout) -> int:
        return self.size

    def rows(self, layout: Layout, epoch: int, positions: Ints) -> Ints:
        key = derive_key("subset", self.seed, epoch if self.varies_by_epoch else 0)
        chosen, _ = splitting.split(layout, [self.size, layout.rows - self.size], key)
        return chosen.rows(layout, positions)


class Shard(NamedTuple):
    """This tells what an index says of one shard, under the names of Streaming's readers."""

    samples: int
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[int | None]

    @property
    def size(self) -> int:
        return self.samples


def source_of(stream: Dataset) -> MdsSource:
    return cast(MdsSource, sources_of(stage_of(stream))[0])


def shards_of(stream: Dataset) -> list[Shard]:
    catalog = source_of(stream).catalog
    schemas = [(list(each.names), list(each.encodings), list(each.sizes)) for each in catalog.schemas]
    pairs = zip(catalog.rows.tolist(), catalog.schema_ids.tolist(), strict=True)
    return [Shard(rows, *schemas[number]) for rows, number in pairs]


def inherited(keys: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """Returns the stream's own value for each key that has a default, or the dataset's where that is blank."""
    return {name: keys.get(name) or value for name, value in defaults.items()}


def with_same_columns(stored: list[Dataset]) -> list[Dataset]:
    """Gives every stream the columns of all, so that they can be combined. A row still has only its own."""
    columns = list(dict.fromkeys(name for ds in stored for name in ds.columns))
    return [
        ds if len(ds.columns) == len(columns) else Dataset(_WithAbsentColumns(stage_of(ds), columns)) for ds in stored
    ]


def default_window(stored: list[Dataset], algorithm: str, nodes: int | None, block_size: int | None) -> int | None:
    shards_per_block = 1
    if block_size and algorithm in ("py1e", "py1br"):
        shards, rows = sum(stage_of(ds).layout.blocks for ds in stored), sum(map(len, stored))
        shards_per_block = -(-check_int("shuffle_block_size", block_size, 1) * shards // rows)
    return window_for(algorithm, check_int("num_canonical_nodes", nodes or 1, 1), shards_per_block)


def window_for(shuffle_algo: str, canonical_nodes: int, shards_per_shuffle_block: int = 1) -> int | None:
    """Returns about as many shards as Streaming would have in play, rounded up to suit the usual batch sizes."""
    if shuffle_algo == "naive":
        return None
    in_play = canonical_nodes * _SHARDS_PER_NODE.get(shuffle_algo, shards_per_shuffle_block)
    return -(-in_play // _WINDOW_UNIT) * _WINDOW_UNIT


def rows_in(name: str, size: int | float | str) -> int:
    """Parses a number of rows, whose units are decimal: '1.5b' is 1,500,000,000."""
    return _in_units(name, size, _ROWS, "'10m'")


def bytes_in(name: str, size: int | float | str) -> int:
    """Parses a number of bytes, whose units are binary: '1kb' is 1,024."""
    return min(_in_units(name, size, _BYTES, "'200gb'"), 2**62)


def _path(stream: Stream) -> str:
    path = os.fspath(stream.remote or stream.local or "")
    if path.startswith(("azure://", "azure-dl://")):  # Streaming's begin with the account, feedline's do not
        raise ConfigError(
            f"Write {path} as az://container/path, and pass storage_options={{'account_name': ...}} for its account."
        )
    return path


def _storage_options(stream: Stream) -> dict[str, Any]:
    path = _path(stream)
    options: dict[str, Any] = {}
    if stream.download_timeout and path.startswith(_TAKE_A_TIMEOUT):
        options["timeout"] = stream.download_timeout
    if path.startswith("s3://") and (endpoint := os.environ.get("S3_ENDPOINT_URL")):  # Streaming's variable
        options["endpoint"] = endpoint
    return options


def _rows_per_epoch(stream: Stream, size: int) -> int:
    if stream.repeat is not None:
        return int(as_fraction("repeat", stream.repeat) * size)
    return size if stream.choose is None else int(stream.choose)


def _in_units(name: str, size: int | float | str, units: Mapping[str, int], example: str) -> int:
    if not isinstance(size, str):
        return check_int(name, size)
    parts = _SIZE.fullmatch(size.strip().lower())
    if not parts or parts[2] not in units or ("." in parts[1] and units[parts[2]] == 1):
        suffixes = ", ".join(filter(None, units))
        raise ConfigError(f"{name} must be a number, or a size such as {example} ({suffixes}), not {size!r}.")
    return int(Fraction(parts[1]) * units[parts[2]])


def _joined(parts: list[Dataset]) -> Dataset:
    parts = [part for part in parts if len(part)] or parts[:1]
    return concat(parts) if len(parts) > 1 else parts[0]


def _group_size(method: str, batch_size: int, world_size: int) -> int:
    """Returns how many rows in a run come from one stream."""
    return {"stratified": 1, "per_stream": batch_size * world_size, "device_per_stream": batch_size}[method]


def _without_lanes(ds: Dataset) -> Dataset:
    return Dataset(_WithoutLanes(stage_of(ds)))


class _WithinPasses(Reordered):
    """This stage resizes a shuffled stream so that no row comes more often in an epoch than it must.

    Short epochs read on through a pass, and skip its end if that would not fill one. A long epoch begins a new pass.
    """

    op = "within passes"

    def __init__(self, input: Stage, rows: int) -> None:
        repeats_rows = input.traits.repeats_rows or rows > input.length
        super().__init__(input, rows, varies_by_epoch=True, lanes=input.traits.lanes, repeats_rows=repeats_rows)

    @property
    def layout(self) -> Layout:
        return Layout.even(self.length)

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        if epochs_per_pass := self.input.length // self.length:
            return positions + epochs % epochs_per_pass * self.length, epochs // epochs_per_pass
        passes_per_epoch = -(-self.length // self.input.length)
        return positions % self.input.length, positions // self.input.length + epochs * passes_per_epoch

    def settings(self) -> dict[str, Any]:
        return {"rows": self.length}


class _FirstEpoch(Reordered):
    """This stage gives its input's first epoch every time, since a mixture interleaves each epoch in another way."""

    op = "first epoch"

    def __init__(self, input: Stage) -> None:
        super().__init__(input, input.length, varies_by_epoch=False)

    @property
    def layout(self) -> Layout:
        return self.input.layout

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return positions, 0

    def settings(self) -> dict[str, Any]:
        return {}


class _WithoutLanes(Reordered):
    """This stage hides its input's lanes.

    A mixture of such inputs is exact over every period of its weights, not just in each lane.
    """

    op = "without lanes"

    def __init__(self, input: Stage) -> None:
        super().__init__(input, input.length)

    @property
    def layout(self) -> Layout:
        return self.input.layout

    def locate(self, positions: Ints, epochs: Epochs) -> tuple[Ints, Epochs]:
        return positions, epochs

    def settings(self) -> dict[str, Any]:
        return {}


class _WithAbsentColumns(Transformed):
    """This stage lists the other streams' columns too, though none of its rows has them."""

    op = "widen"

    def __init__(self, input: Stage, columns: list[str]) -> None:
        super().__init__(input)
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def read(self, request: Request) -> Table:
        own = self.input.read(request.only(None))
        return {name: own.get(name) or absent(len(request.positions)) for name in request.columns or self._columns}

    def settings(self) -> dict[str, Any]:
        return {}
