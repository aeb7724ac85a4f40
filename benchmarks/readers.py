"""The rows of the throughput table: who reads which corpus, with which settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import corpora
from peers import grain, huggingface, lance, litdata, memmap, mosaic, ours, parquet, zephon

FULL = "full"
SHARDED = "feedline, 5,000 shards, 256 open files"
MIXED = "feedline, 100 sources mixed"
WINDOW = f"{ours.WINDOW} blocks of 8 MB"


@dataclass(frozen=True)
class Reader:
    key: str  # for --only and the targets
    name: str
    format: str
    corpus: Callable
    open: Callable
    settings: Sequence[dict] = ({},)  # those that can win, warm or cold; the best one counts
    shuffle: str = FULL
    first_epoch: bool = False  # it keeps what it decodes, so later epochs would time a copy in memory

    @property
    def ours(self):
        return self.name.startswith("feedline")

    @property
    def with_peers(self):
        """Whether it starts with the peers imported. feedline does only when it needs torch."""
        return not self.ours or any(setting.get("output") == "torch" for setting in self.settings)


def each(option, *values, **fixed):
    return [{option: value, **fixed} for value in values]


TOKEN_FILE = "Token file", corpora.flat_tokens
SMALL_TOKEN_FILES = partial(corpora.token_files, count=5000)
MDS = "MDS", corpora.mds_tokens
MDS_COPY = "MDS", corpora.streaming_tokens
ARROW = "Arrow", corpora.arrow_tokens
LANCE = "Lance", corpora.lance_tokens
PARQUET = "Parquet", corpora.parquet_tokens
ARRAY_RECORD = "ArrayRecord", corpora.array_record_tokens
LITDATA = "LitData", corpora.litdata_tokens
WINDOWED = {"settings": each("window", ours.WINDOW), "shuffle": WINDOW}  # it decodes every block in every epoch
OUR_FRAGMENTS, OF_FRAGMENTS = partial(lance.fragment_sampler, module="feedline.compat"), "of fragments"

READERS = [
    Reader("numpy", "NumPy gather", *TOKEN_FILE, memmap.gather),
    Reader("numpy-int64", "NumPy gather, int64 torch tensors", *TOKEN_FILE, memmap.gather_int64),
    Reader("fl-tokens", "feedline", *TOKEN_FILE, ours.token_file),
    Reader("fl-tokens-shards", SHARDED, "Token file", SMALL_TOKEN_FILES, ours.few_open_token_files),
    Reader("fl-tokens-mix", MIXED, "Token file", partial(corpora.token_files, count=100), ours.mixed_token_files),
    Reader("memmap", "Memmap under DataLoader", *TOKEN_FILE, memmap.under_torch, each("workers", 0, 2)),
    Reader("fl-mds", "feedline", *MDS, ours.shuffled),
    Reader("fl-shards", SHARDED, "MDS", corpora.small_shards, ours.few_open_files),
    Reader("fl-mix", MIXED, "MDS", corpora.mds_sources, ours.mixed),
    Reader("fl-torch", "feedline, int64 torch tensors", *MDS, ours.shuffled, each("output", "torch")),
    Reader("fl-inline", "feedline, `prefetch=0`", *MDS, ours.shuffled, each("prefetch", 0)),
    Reader("bare", "Bare MDS reader", *MDS, mosaic.bare, each("workers", 0, 2)),
    Reader("streaming", "MosaicML Streaming", *MDS_COPY, mosaic.streaming, each("workers", 0, 2), "full at this size"),
    Reader("zephon", "Zephon", *MDS_COPY, zephon.shuffled),
    Reader("fl-arrow", "feedline", *ARROW, ours.shuffled),
    Reader("fl-arrow-shards", SHARDED, "Arrow", partial(corpora.arrow_tokens, shards=5000), ours.few_open_files),
    Reader("fl-arrow-mix", MIXED, "Arrow", corpora.arrow_sources, ours.mixed),
    Reader("datasets", "datasets, batched by hand", *ARROW, huggingface.hand_batched, each("workers", 0, 2)),
    Reader("fl-lance-window", "feedline, window", *LANCE, ours.lance, **WINDOWED),
    Reader("fl-lance", "feedline", *LANCE, ours.lance, first_epoch=True),
    Reader(
        "lance-sampler",
        "Lance ShardedBatchSampler",
        *LANCE,
        lance.batch_sampler,
        each("readahead", 16, 64),
        "runs of 64 rows stay whole",
    ),
    Reader("fl-fragments", "feedline, fragment sampler", *LANCE, OUR_FRAGMENTS, shuffle=OF_FRAGMENTS),
    Reader("lance-fragments", "Lance ShardedFragmentSampler", *LANCE, lance.fragment_sampler, shuffle=OF_FRAGMENTS),
    Reader("lance-take", "Lance `take(64)`", *LANCE, lance.take),
    Reader("fl-parquet-window", "feedline, window", *PARQUET, ours.shuffled, **WINDOWED),
    Reader("fl-parquet", "feedline", *PARQUET, ours.shuffled, first_epoch=True),
    Reader("pyarrow", "pyarrow, in stored order", *PARQUET, parquet.sequential, each("scanner", False, True), "none"),
    Reader("fl-array-record", "feedline", *ARRAY_RECORD, ours.array_record),
    Reader("grain", "Grain", *ARRAY_RECORD, grain.shuffled, [{}, {"workers": 2}, {"threads": 16}]),
    Reader("litdata", "LitData TokensLoader", *LITDATA, litdata.shuffled, each("workers", 0, 2), "within 256 rows"),
]
