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

    Args:
        format: MDS, or Megatron's tokens.bin and tokens.idx with a document for each row.
        encodings: For MDS, by column, as in {"input_ids": "ndarray:uint16"}. The others get one that loses nothing.
        compression, hashes: For MDS, such as "zstd" or "zstd:9", and ["sha1", "xxh64"]. The default hash is xxh3_64.
        column, dtype: For tokens. By default "input_ids", in the narrowest type that holds the ids.
        shard_size: The most that a shard takes before compression, such as "256MB". By default 64 MiB, or less for
            small data. Token files are made in parts of about this size, and then joined.
        workers: How many processes. By default one for each core; with 0, this process does the work.
        ray: Whether to use the Ray cluster that is running. All its nodes must see the source and the folder.
        overwrite: Whether to replace a dataset in the folder, once the new one is whole. Other files are left alone.
        restart: Whether to discard unfinished work in the folder.
    """
    from feedline.writing.job import job_for, pool_for

    by_format = {"encodings": encodings, "compression": compression, "hashes": hashes, "column": column, "dtype": dtype}
    return job_for(ds, folder, format, by_format, shard_size, overwrite, restart).run(pool_for(workers, ray))
