"""`fl.write`. The rest of the package is imported when it is called."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from feedline.dataset.dataset import Dataset


def write(
    ds: Dataset,
    folder: str | os.PathLike[str],
    *,
    format: Literal["mds", "tokens"] = "mds",
    encodings: Mapping[str, str] | None = None,
    compression: str | None = None,
    hashes: str | Iterable[str] | None = None,
    column: str | None = None,
    dtype: Any = None,
    shard_size: int | str | None = None,
    workers: int | None = None,
    ray: bool = False,
    overwrite: bool = False,
    restart: bool = False,
) -> dict[str, Any]:
    """Writes the rows of epoch 0, in order, and returns a report. After a kill, the same call goes on from there.

    The report has the keys `folder`, `format`, `rows`, `files`, `bytes`, `encodings` and `rows_resumed`.

    Args:
        format: MDS, or Megatron's tokens.bin and tokens.idx with a document for each row.
        encodings: For MDS, by column, as in {"input_ids": "ndarray:uint16"}. The others get one that loses nothing.
            Naming one silences its column's warning. "jpeg" and "png" store a file's bytes untouched, and "jpeg" takes
            nothing else.
        compression: For MDS: "zstd", "snappy", "gz", "br" or "bz2", perhaps with a level, as in "zstd:9".
        hashes: For MDS, any that Streaming has, such as ["sha1", "xxh64"], or [] for none. By default xxh3_64.
        column, dtype: For tokens. By default "input_ids", in the first of uint8, uint16, int32 and int64 that holds
            the ids. Other columns are left out, with a warning unless `column` is given.
        shard_size: The most that a shard takes before compression, such as "256MB". By default 64 MiB, or less for
            small data. Token files are made in parts of about this size, and then joined.
        workers: How many processes. By default one for each core; with 0, this process does the work.
        ray: Whether to use the Ray cluster that is running. All its nodes must see the source and the folder. A
            part is a task of one CPU, which Ray runs again if its node is lost, and `workers` limits those in flight.
        overwrite: Whether to replace a dataset in the folder, once the new one is whole. Other files are left alone.
            MDS replaces MDS in one step, so the new shards may get names such as shard-2.00000.mds. Token files do not
            open for the moment of the swap. A merged index, splits in subfolders and other formats are never replaced.
        restart: Whether to discard unfinished work in the folder.

    Examples:
        >>> report = fl.write(fl.range(100), "ids", compression="zstd", workers=0)
        >>> fl.open("ids")[99]
        {'id': 99}
    """
    from feedline.writing.job import job_for, pool_for

    by_format = {"encodings": encodings, "compression": compression, "hashes": hashes, "column": column, "dtype": dtype}
    return job_for(ds, folder, format, by_format, shard_size, overwrite, restart).run(pool_for(workers, ray))
