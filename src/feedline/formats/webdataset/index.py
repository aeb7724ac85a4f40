"""Where the samples of some shards lie, and the reading of their stored bytes.

A shard is one of three kinds. Most are indexed here, in one pass over their headers, which is kept. One that wids has
counted is indexed in the same way, but only when it is first read. One with Energon's offsets is never indexed: a
sample's headers are walked each time that it is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice, pairwise

import msgspec
import numpy as np

from feedline._checks import listed
from feedline.formats.spans import KeptArrays, cut_files
from feedline.formats.webdataset.sidecars import Sidecar
from feedline.formats.webdataset.tar import END_MARKER, HEADER, BadTar, Reader, is_padding, samples
from feedline.formats.webdataset.walking import tar_in, walking
from feedline.native import Ints, locate
from feedline.order.grouping import groups
from feedline.order.keys import as_bytes, digest
from feedline.order.layout import Layout, cumulative
from feedline.storage.cache import Cache
from feedline.storage.derived import Bar, Derived, Progress, derived_arrays, find_derived_arrays
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.ranges import ByteRanges, ComputedFile, share_out
from feedline.storage.threads import in_parallel

KEY = "__key__"

_VERSION = 2  # of all that is kept; raise it when a pass would find something else
_MOST_FIELDS = 4096
_FIRST_SAMPLES, _DIGESTED_BYTES = 16, 1 << 10
_MEMORY_PER_SCAN = 16 << 20
_OFFSET = np.dtype("<i8")

Fields = dict[str, list[bytes | None]]
"""The stored bytes of some fields, for each row of a read. A sample that lacks a field has None."""

_RECORDS = msgspec.json.Decoder(list[tuple[str, dict[str, tuple[int, int]]]])


class WrongIndex(FileFault):
    """Another tool's index disagrees with its shard."""

    remedy = "Make that index again, or pass use_index=False to do without it."


class Unsorted(FileFault):
    """The files of a shard's samples are not next to each other, so each would pass for a whole sample."""

    remedy = "Make the shards again with `tar --sort=name`, which puts each sample's files together."


class Head(msgspec.Struct, array_like=True):
    """What the first samples of a shard show."""

    fields: list[list[str]]  # of each sample
    digest: str


class Summary(msgspec.Struct, array_like=True):
    """All that must be known of a shard before its rows have numbers."""

    block_rows: list[int]
    block_bounds: list[int]  # in the tar, once it is decompressed
    fields: list[str] | None = None  # None unless the shard has been indexed
    is_compressed: bool = False
    has_offsets: bool = False  # whether Energon's fit it


def head_of(shard: StoredFile, cache: Cache | None) -> Head:
    """Returns a shard's `Head`, at the cost of a few small reads."""

    def look() -> list[np.ndarray]:
        with walking(shard) as (reader, _):
            first = list(islice(samples(reader, data_size=_DIGESTED_BYTES), _FIRST_SAMPLES))
        contents = repr([(sample.key, sorted(sample.data.items())) for sample in first])
        return [_packed(Head([list(sample.spans) for sample in first], digest(contents, size=4)))]

    kept = derived_arrays(f"tar head {_VERSION} {shard.identity}", look, cache=cache)
    return msgspec.json.decode(kept[0].data, type=Head)


class ShardIndex:
    """The blocks of some shards, and each sample's place in them. Making one indexes the shards that need it."""

    def __init__(self, shards: Sequence[StoredFile], sidecars: Sequence[Sidecar], cache: Cache | None) -> None:
        self._shards, self._sidecars, self._cache = shards, sidecars, cache
        pairs = list(zip(shards, sidecars, strict=True))
        self._names = [f"{shard.identity} {digest(*sorted(sidecar.excluded))}" for shard, sidecar in pairs]
        self._is_unchecked = np.zeros(len(shards), bool)  # whether wids' count has yet to be compared with the shard
        self._tables = Derived(f"tar index {_VERSION}", self._names, self._table_of, cache)
        self._records = KeptArrays(self._tables, [shard.url for shard in shards])
        self._copies = Derived("tar offsets", [_identity(each.offsets) for each in sidecars], self._offsets_of, cache)
        self._offsets = KeptArrays(self._copies, [shard.url for shard in shards])

        self._summaries = summaries = self._summarise()
        self._has_offsets = np.array([summary.has_offsets for summary in summaries])
        self._is_compressed = np.array([summary.is_compressed for summary in summaries], np.int64)
        self._is_unchecked = np.array([summary.fields is None for summary in summaries]) & ~self._has_offsets
        self._first_blocks = cumulative(np.array([len(summary.block_rows) for summary in summaries]))
        self.layout = Layout([rows for summary in summaries for rows in summary.block_rows])
        self.first_rows = self.layout.starts[self._first_blocks]  # of each shard, and then the number of rows
        self.ranges = _ShardRanges(shards, summaries, self.layout, cache)
        self.largest_rows = int((self.ranges.sizes // self.layout.sizes).max(initial=0))

    def fields(self, index_all: bool) -> list[str]:
        """Returns the fields of the shards that have been indexed, or with `index_all`, of every shard."""
        summaries = self._summaries
        if index_all and (others := [n for n, summary in enumerate(summaries) if summary.fields is None]):
            summaries = [*summaries, *self._indexed(others)]
        return list(dict.fromkeys(field for summary in summaries for field in summary.fields or ()))

    def read(self, rows: Ints, wanted: Sequence[str]) -> tuple[list[str], Fields, set[str]]:
        """Returns the rows' keys, the wanted fields, and the names of all the fields that these rows have."""
        shards, in_shard = locate(self.first_rows, rows)
        blocks = self.layout.locate(rows)[0]
        keys, seen = [""] * len(rows), set[str]()
        fields: Fields = {name: [None] * len(rows) for name in wanted}
        # Compressed shards are read apart from plain ones, which may be read by request where those cannot.
        for _, items in groups(2 * self._is_compressed[shards] + self._has_offsets[shards]):
            read = self._read_by_offsets if self._has_offsets[shards[items[0]]] else self._read_by_index
            read(shards[items], blocks[items], in_shard[items], items.tolist(), keys, fields, seen)
        return keys, fields, seen

    def _read_by_index(
        self, shards: Ints, blocks: Ints, rows: Ints, items: list[int], keys: list[str], fields: Fields, seen: set[str]
    ) -> None:
        if (is_unchecked := self._is_unchecked[shards]).any():
            in_parallel(self._check_count, np.unique(shards[is_unchecked]).tolist(), self.ranges.block_size)
        starts, stops = self._records.pairs(shards, rows * _OFFSET.itemsize)
        records = _RECORDS.decode(b"[%b]" % self._records.gather(shards, starts, stops - starts)[:-1].tobytes())
        found: list[int] = []  # for each member to read, its number among these rows, its start and its length
        places: list[tuple[list[bytes | None], int]] = []
        for number, (item, (key, spans)) in enumerate(zip(items, records, strict=True)):
            keys[item] = key
            seen.update(spans)
            for name, span in spans.items():
                if name in fields:
                    found += (number, *span)
                    places.append((fields[name], item))
        numbers, starts, lengths = np.array(found, np.int64).reshape(-1, 3).T
        members = self.ranges.gather_bytes(blocks[numbers], starts, lengths, rows[numbers])
        for (values, item), data in zip(places, members, strict=True):
            values[item] = data

    def _read_by_offsets(
        self, shards: Ints, blocks: Ints, rows: Ints, items: list[int], keys: list[str], fields: Fields, seen: set[str]
    ) -> None:
        starts, stops = self._offsets.pairs(shards, rows * _OFFSET.itemsize)
        for number, piece in enumerate(self.ranges.gather_bytes(blocks, starts, stops - starts, rows)):
            try:
                found = list(samples(Reader.of_bytes(piece), len(piece)))
                if len(found) != 1:
                    raise BadTar(f"there are {len(found)} samples")
            except BadTar as error:
                reason = f"its .idx gives bytes {starts[number]:,} to {stops[number]:,}, in which {error}"
                raise explained(WrongIndex(self._shards[shards[number]].url, reason), int(rows[number])) from None
            keys[items[number]] = found[0].key
            seen.update(found[0].spans)
            for name, (start, length) in found[0].spans.items():
                if name in fields:
                    fields[name][items[number]] = piece[start : start + length]

    # Counting

    def _summarise(self) -> list[Summary]:
        """Returns each shard's summary. They are kept together too, so that a later start reads one entry."""
        noted = (f"{_identity(sidecar.offsets)} {sidecar.samples}" for sidecar in self._sidecars)
        key = f"tar summaries {_VERSION} {digest(*self._names, *noted, size=16)}"
        if not (kept := find_derived_arrays(key, cache=self._cache)):
            summaries: list[Summary | None] = [None] * len(self._shards)
            if any(sidecar.offsets or sidecar.samples for sidecar in self._sidecars):
                summaries = in_parallel(self._by_sidecar, range(len(summaries)))
            others = [number for number, summary in enumerate(summaries) if summary is None]
            for number, summary in zip(others, self._indexed(others), strict=True):
                summaries[number] = summary
            kept = derived_arrays(key, lambda: [_packed(summaries)], cache=self._cache)
        return msgspec.json.decode(kept[0].data, type=list[Summary])

    def _by_sidecar(self, number: int) -> Summary | None:
        """Returns what another tool's index says of a shard, or None if it has none that fits."""
        shard, sidecar = self._shards[number], self._sidecars[number]
        if not shard.name.lower().endswith(".tar"):
            return None
        if sidecar.offsets is None:  # its samples may lie anywhere, so it is one block
            return Summary([sidecar.samples], [0, shard.size]) if 0 < sidecar.samples <= shard.size // HEADER else None
        count, rest = divmod(sidecar.offsets.size - _OFFSET.itemsize, _OFFSET.itemsize)
        if rest or not 0 < count <= shard.size // HEADER:
            return None
        offsets = self._copies[number][0]
        end = int(offsets[-1])
        if offsets[0] < 0 or (np.diff(offsets) <= 0).any() or (offsets % HEADER).any():
            return None
        if not is_padding(shard.size - end, shard.size) or shard.read(end, end + END_MARKER).strip(b"\0"):
            return None
        return Summary(*_blocks(offsets[:-1], shard.size), has_offsets=True)

    def _offsets_of(self, number: int, advance: Progress) -> list[np.ndarray]:
        file = self._sidecars[number].offsets
        assert file
        return [np.frombuffer(file.read(0, file.size), _OFFSET)]

    def _indexed(self, numbers: list[int]) -> list[Summary]:
        """Indexes some shards, sharing the work with the job's other processes."""
        self._tables.complete(Bar("Indexing", [shard.size for shard in self._shards], "B"), _MEMORY_PER_SCAN, numbers)
        return [msgspec.json.decode(self._tables[number][1].data, type=Summary) for number in numbers]

    def _check_count(self, number: int) -> None:
        """Indexes a shard that wids has counted, and compares the counts."""
        count = sum(msgspec.json.decode(self._tables[number][1].data, type=Summary).block_rows)
        if count != (stated := self._sidecars[number].samples):
            reason = f"it has {count:,} samples, and its wids index says {stated:,}"
            raise explained(WrongIndex(self._shards[number].url, reason))
        self._is_unchecked[number] = False

    def _table_of(self, number: int, advance: Progress) -> list[np.ndarray]:
        """Indexes a shard. Its table is where each row's record starts, and then the records: a key and its spans."""
        shard, excluded = self._shards[number], self._sidecars[number].excluded
        starts, records, fields, keys, parted = [], [], dict[str, object](), set[str](), list[str]()
        with walking(shard, self._cache, advance, self._is_unchecked[number]) as (reader, is_compressed):
            for key, start, spans, _ in samples(reader):
                if key in excluded:
                    continue
                if key in keys and len(spans) == 1:
                    parted.append(key)
                keys.add(key)
                starts.append(start)
                records.append(msgspec.json.encode((key, spans)) + b",")
                fields.update(spans)
                if len(fields) > _MOST_FIELDS:
                    raise BadTar(f"it has over {_MOST_FIELDS:,} fields, such as {listed(fields, 3)}")
        # The format lets a key come back as a new sample. Where most do, they are the pieces of an unsorted tar.
        if len(fields) > 1 and len(parted) > max(len(keys) // 2, 1):
            raise explained(Unsorted(shard.url, f"the files of most samples, such as {parted[0]!r}, lie apart"))
        # A compressed shard is reached only from its start, so it is one block.
        blocks = ([len(starts)], [0, reader.end]) if is_compressed and starts else _blocks(np.array(starts), shard.size)
        offsets = cumulative(np.array(list(map(len, records)), np.int64)) + (len(records) + 1) * _OFFSET.itemsize
        table = np.frombuffer(b"".join([as_bytes(offsets.astype(_OFFSET)).data, *records]), np.uint8)
        return [table, _packed(Summary(*blocks, list(fields), is_compressed))]


class _ShardRanges(ByteRanges):
    """The blocks of shards as ranges of bytes. A compressed shard is fetched as the tar that it holds."""

    def __init__(
        self, shards: Sequence[StoredFile], summaries: Sequence[Summary], layout: Layout, cache: Cache | None
    ) -> None:
        spans = [(n, *span) for n, summary in enumerate(summaries) for span in pairwise(summary.block_bounds)]
        shard_of, starts, stops = np.array(spans, np.int64).reshape(-1, 3).T
        self.sizes = stops - starts
        self._downloads = share_out(np.array([shard.size for shard in shards]), shard_of, self.sizes)
        files = [
            ComputedFile.of(shard, summary.block_bounds[-1], f"tar in {shard.identity}", partial(tar_in, shard, cache))
            if summary.is_compressed and summary.block_rows
            else shard
            for shard, summary in zip(shards, summaries, strict=True)
        ]
        super().__init__(files, shard_of, starts, stops, np.arange(len(spans)), layout.starts, cache)

    def download_sizes(self) -> Ints:
        return self._downloads


def _blocks(starts: Ints, size: int) -> tuple[list[int], list[int]]:
    """Cuts a plain shard into blocks, given where its samples start. Returns their rows, and their bounds."""
    rows = cut_files(np.array([len(starts)]), np.array([size]))[1]
    return rows.tolist(), [0, *starts[cumulative(rows)[1:-1]].tolist(), size] if len(rows) else []


def _identity(file: StoredFile | None) -> str:
    return file.identity if file else ""


def _packed(value: object) -> np.ndarray:
    return np.frombuffer(msgspec.json.encode(value), np.uint8)
