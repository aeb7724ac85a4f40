"""The ways to make a dataset: from stored data, from memory, and from other datasets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline._checks import check_flag, check_int, seed_of
from feedline.dataset.concat import Concatenated
from feedline.dataset.dataset import Dataset, input_of
from feedline.dataset.decoding import Undecoded
from feedline.dataset.mix import Mixture
from feedline.dataset.stage import Stage
from feedline.dataset.stored import Stored, UsersObject
from feedline.errors import ConfigError
from feedline.formats.memory import ArraySource, ObjectSource, RangeSource
from feedline.storage.cache import CacheOption, find_cache
from feedline.storage.paths import Paths
from feedline.storage.sharing import logins_for, with_shared_scans

Weights = Mapping[str, float] | Sequence[float]


def open(
    path: Paths,
    *,
    split: str | None = None,
    columns: Iterable[str] | None = None,
    format: str | None = None,
    snapshot: str | os.PathLike[str] | None = None,
    since: str | os.PathLike[str] | None = None,
    decode: bool = True,
    cache: CacheOption = None,
    cache_limit: int | str | None = None,
    scans: str | os.PathLike[str] | None = None,
    offline: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Opens a file, folder or URL, a pattern or a list of them, or a live `datasets.Dataset`, in place.

    The format is detected. `split` is a subfolder, or a word in the files' names. Columns left out of
    `columns` are never decoded. `cache` is the node's folder for what is fetched or derived from the data, or
    False for none, and `cache_limit` its size, such as "200GB". `scans` is a folder or a bucket in which all nodes keep
    indexes and other scans, so that a job makes each once. With `offline=True` no store is asked, and the cache's
    copies are read however old they are. `storage_options` holds a store's endpoint and credentials. The other options
    are the format's own, such as `seq_len` and `dtype` for token files, `version` for Lance and Delta, and
    `dtypes` and `allow_pickle` for MDS. docs/formats.md links to the page of each format.

    For a corpus that grows, `snapshot` is a file in which the first open lists the data's files, and which keeps every
    later one to those. `since` is an earlier snapshot, whose files are left out.

    With `decode=False`, images, audio and video come as their stored bytes. Other columns are read as usual.

    Examples:
        >>> ds = fl.open("data/web", columns=["input_ids"])
        >>> ds[0]["input_ids"].shape
        (256,)
    """
    from feedline.formats.detect import open_source
    from feedline.formats.snapshots import Snapshots

    check_flag("decode", decode)
    logins = logins_for(path, storage_options)
    found = with_shared_scans(find_cache(cache, cache_limit, offline), scans, logins)
    snapshots = None if snapshot is None and since is None else Snapshots(snapshot, since)
    source = open_source(path, split, columns, format, found, storage_options, options, snapshots)
    source.logins = logins
    return Dataset(Stored(source) if decode else Undecoded(Stored(source)))


def range(n: int, block_size: int | None = None) -> Dataset:
    """Returns the column `id` = 0..n-1, stored nowhere. By default it has at most 65,536 blocks.

    n may be up to 2^62. The default `block_size` is max(65,536, ceil(n / 65,536)).

    Examples:
        >>> len(fl.range(10**12)), fl.range(10**12)[-1]
        (1000000000000, {'id': 999999999999})
    """
    return Dataset(Stored(RangeSource(check_int("n", n), _block_size(block_size))))


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Makes a dataset of equally long arrays or lists, by column name. Arrays are not copied, so do not change them.

    Tensors work too. Arrays of h5py or zarr are read from their file if they take over 16 MB, so leave it open. Batches
    are copies, down to the lists, dicts and arrays in their rows.

    Examples:
        >>> fl.from_arrays({"text": ["good", "bad"], "label": np.array([1, 0])}).take([1])
        {'text': ['bad'], 'label': array([0])}
    """
    return Dataset(Stored(ArraySource(arrays)))


def from_source(source: Any, block_size: int | None = None) -> Dataset:
    """Makes a dataset of anything with `__len__` and `__getitem__`.

    A dict's keys are the columns. A tuple gives the columns "0", "1", ..., and any other row "value".
    `block_size` is how many neighbouring rows are cheap to read together. By default, all of them are.

    The object is called from one thread at a time, and may augment its rows at random. For a state, four rows are each
    read four times, and a column that differs between the reads is left out of the fingerprint. An augmentation too
    rare to show there can make ranks' states differ, or a restore fail, so apply such a one in `map`.

    Examples:
        >>> fl.from_source([("good", 1), ("bad", 0)])[1]
        {'0': 'bad', '1': 0}
    """
    return Dataset(UsersObject(ObjectSource(source, _block_size(block_size))))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Gives the rows of each dataset in turn. They must have the same columns.

    Examples:
        >>> [row["id"] for row in fl.concat([fl.range(2), fl.range(3)])]
        [0, 1, 0, 1, 2]
    """
    if isinstance(datasets, Dataset | Mapping) or not isinstance(datasets, Iterable):
        raise ConfigError(f"concat takes a list of datasets, not a {type(datasets).__name__}.")
    numbered = {str(number): dataset for number, dataset in enumerate(datasets)}
    return Dataset(Concatenated(list(_stages("concat", numbered).values())))


def mix(
    datasets: Mapping[str, Dataset] | Sequence[Dataset],
    weights: Weights | Sequence[tuple[int, Weights]] | None = None,
    *,
    epoch_size: int | None = None,
    seed: int = 0,
    redraw: bool = True,
    group_size: int = 1,
    distinct: bool = False,
) -> Dataset:
    """Interleaves named sources in exact proportion. It never shuffles them: shuffle each one first.

    Each source costs some time in every read, unless the mixture can be read as one dataset. It can if its sources are
    only shuffled or selected from, are uncompressed local files, and are all one of these:

    - MDS with the same columns.
    - Arrow files or saved Hugging Face datasets with the same types, none of them an image or JSON.
    - Token files of one dtype, as windows of one length or as Megatron's sequences.

    Args:
        datasets: Sources by name. Those of a list are named "0", "1", ...
        weights: By name, in any scale, or a schedule [(first_row, weights), ...] in rows of the run. A source that a
            phase leaves out has weight 0 in it. By default, the sizes.
        epoch_size: Rows in an epoch. By default, the sum of the sizes.
        seed: Moves the pattern of sources.
        redraw: Whether a source reads on from epoch to epoch, or gives the same rows in each, as with `resize`. The
            latter needs constant weights.
        group_size: Rows drawn together from one source. The global batch size gives one source a step. A rank's batch
            size gives one source a batch, if no source has lanes. `epoch_size` and a schedule's first rows must be
            multiples of it.
        distinct: Whether to keep a row from coming twice in a group. Where a source's passes meet, a row that would
            repeat waits for the next group. Each source needs at least `group_size` rows, and no repeats of its own.

    Examples:
        >>> web, code = (fl.from_arrays({"kind": [name] * 100}) for name in ("web", "code"))
        >>> fl.mix({"web": web, "code": code}, {"web": 0.75, "code": 0.25}).take(range(4))
        {'kind': ['web', 'web', 'web', 'code']}
    """
    if isinstance(datasets, list | tuple):
        datasets = {str(number): dataset for number, dataset in enumerate(datasets)}
    if not isinstance(datasets, Mapping) or not all(isinstance(name, str) and name for name in datasets):
        raise ConfigError("mix takes a dict of datasets by name, such as {'web': web, 'code': code}.")
    inputs, group_size = _stages("mix", datasets), check_int("group_size", group_size, 1)
    return Dataset(Mixture(inputs, weights, epoch_size, seed_of(seed), bool(redraw), group_size, bool(distinct)))


def _stages(op: str, datasets: Mapping[str, Dataset]) -> dict[str, Stage]:
    for name, dataset in datasets.items():
        if not isinstance(dataset, Dataset):
            raise ConfigError(f"Source {name!r} of {op} is a {type(dataset).__name__}, not a feedline dataset.")
    return {name: input_of(dataset) for name, dataset in datasets.items()}


def _block_size(given: int | None) -> int | None:
    return None if given is None else check_int("block_size", given, 1)
