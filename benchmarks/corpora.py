"""The benchmarks' data, written once, each format by its own library's writer."""

import itertools
import json
import os
import shutil
import sysconfig
from pathlib import Path

import numpy as np
from harness import DATA, import_streaming

TOKENS = 1024
ROW_GROUP = 4096  # 8 MB, like feedline's blocks of Lance
RAW_FILES = 16  # that differ
LINKS_PER_FILE = 50_000  # ext4 allows 65,000


def token_rows(rows):
    """Seeded uint16 rows of 2 KB, a thousand at a time."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, 1000):
        yield from rng.integers(0, 50_000, (min(1000, rows - start), TOKENS), np.uint16)


def made(name, make):
    """The folder `name`, filled by `make` unless an earlier run finished doing so."""
    folder = DATA / name
    if not folder.exists():
        partial = DATA / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return str(folder)


def write_mds(folder, numbered_rows, **options):
    columns = {"id": "int", "input_ids": "ndarray:uint16"}
    with import_streaming().MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for number, tokens in numbered_rows:
            writer.write({"id": number, "input_ids": tokens})


def mds_tokens(rows, shard_bytes=1 << 26, compression=None):
    def make(folder):
        write_mds(folder, enumerate(token_rows(rows)), size_limit=shard_bytes, compression=compression)

    return made(f"mds-{rows}-{shard_bytes}-{compression}", make)


def small_shards(rows):
    """MDS in about 5,000 shards."""
    return mds_tokens(rows, shard_bytes=max(rows // 5000, 1) * (2 * TOKENS + 32) + 256)


def mds_sources(rows):
    """The corpus dealt into 100 MDS datasets, each in a subfolder."""

    def make(folder):
        numbered = enumerate(token_rows(rows))
        for source in range(100):
            write_mds(folder / f"{source:02}", itertools.islice(numbered, (rows + source) // 100))

    return made(f"sources-{rows}", make)


def flat_tokens(rows):
    def make(folder):
        with open(folder / "tokens.bin", "wb") as file:
            file.writelines(tokens.tobytes() for tokens in token_rows(rows))

    return made(f"flat-{rows}", make) + "/tokens.bin"


def token_files(rows, count):
    """The corpus cut into several files."""

    def make(folder):
        tokens = np.fromfile(flat_tokens(rows), np.uint16).reshape(rows, TOKENS)
        for number, part in enumerate(np.array_split(tokens, count)):
            part.tofile(folder / f"{number:04}.bin")

    return made(f"flat-{rows}-{count}", make)


def token_table(rows):
    import pyarrow as pa

    tokens = np.fromfile(flat_tokens(rows), np.uint16)
    return pa.table({"id": np.arange(rows), "input_ids": pa.FixedSizeListArray.from_arrays(tokens, TOKENS)})


def arrow_tokens(rows, shards=1):
    def make(folder):
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset(token_table(rows), fingerprint="tokens").save_to_disk(folder, num_shards=shards)

    return made(f"arrow-{rows}-{shards}", make)


def arrow_sources(rows):
    """The corpus cut into 100 saved datasets, each in a subfolder."""

    def make(folder):
        import datasets

        whole = datasets.load_from_disk(arrow_tokens(rows))
        datasets.disable_progress_bars()
        for source in range(100):
            whole.shard(100, source).save_to_disk(folder / f"{source:02}")

    return made(f"arrow-sources-{rows}", make)


def lance_tokens(rows):
    def make(folder):
        import lance

        lance.write_dataset(token_table(rows), folder / "tokens.lance")

    return made(f"lance-{rows}", make) + "/tokens.lance"


def parquet_tokens(rows, files=1):
    def make(folder):
        import pyarrow.parquet as pq

        table = token_table(rows)
        for file in range(files):
            part = table[file * rows // files : (file + 1) * rows // files]
            pq.write_table(part, folder / f"{file:05}.parquet", row_group_size=ROW_GROUP)

    return made(f"parquet-{rows}-{files}", make)


def array_record_tokens(rows):
    """A record is a row's tokens, with no id."""

    def make(folder):
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(folder / "tokens.array_record"), "group_size:1,uncompressed")
        for tokens in token_rows(rows):
            writer.write(tokens.tobytes())
        writer.close()

    return made(f"array-record-{rows}", make) + "/tokens.array_record"


def litdata_tokens(rows):
    """In its layout for tokens, which is its quickest and has no id, by the writer that `litdata.optimize` runs."""

    def make(folder):
        from litdata import TokensLoader
        from litdata.streaming.cache import Cache

        writer = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, tokens in enumerate(token_rows(rows)):
            writer[number] = tokens
        writer.done()
        writer.merge()

    return made(f"litdata-tokens-{rows}", make)


def python_documents(mean, spread):
    """Python's manual, library and tests, some 30 MB of prose and code, in documents of log-normal length."""
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in library.rglob("*.py") if "site-packages" not in file.relative_to(library).parts)
    text = "".join([*topics.values(), *(file.read_text("utf-8", "replace") for file in files)])
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - spread**2 / 2, spread, len(text) // mean)
    bounds = np.cumsum(lengths).astype(np.int64)
    return [text[start:stop] for start, stop in itertools.pairwise(bounds[bounds < len(text)].tolist())]


def raw_text(suffix, files):
    """Links to a few files of 1 to 3 MB of text, as "jsonl.zst" or "parquet". The documents have 4 KB on average."""

    def make(folder):
        import pyarrow as pa
        import pyarrow.parquet as pq
        from backports import zstd

        documents, rng = python_documents(4096, 1), np.random.default_rng(0)
        rows = [{"text": documents[number], "id": number} for number in rng.permutation(len(documents)).tolist()]
        ends = np.cumsum(rng.uniform(1, 3, RAW_FILES))
        bounds = itertools.pairwise([0, *(ends / ends[-1] * len(rows)).astype(int)])
        paths = [folder / f"{number:06}.{suffix}" for number in range(files)]
        for path, (start, stop) in zip(paths, bounds, strict=False):
            if suffix == "parquet":
                pq.write_table(pa.Table.from_pylist(rows[start:stop]), path, compression="zstd")
            else:
                path.write_bytes(zstd.compress("".join(json.dumps(row) + "\n" for row in rows[start:stop]).encode()))
        for number in range(RAW_FILES, files):
            os.link(paths[number % RAW_FILES], paths[number])

    return made(f"raw-{files}-{suffix.replace('.', '-')}", make)


def linked_copies(path, copies):
    """Many times the data at no cost in disk: the paths of `copies` links to a corpus, a folder or a file."""
    inside = Path(path).relative_to(DATA)

    def make(folder):
        for copy in range(copies):
            shutil.copytree(DATA / inside.parts[0], folder / str(copy), copy_function=os.link)

    folder = made(f"{inside.parts[0]}-times-{copies}", make)
    return [str(Path(folder, str(copy), *inside.parts[1:])) for copy in range(copies)]


def streaming_tokens(rows):
    return copy_for_streaming(mds_tokens(rows))


def copy_for_streaming(folder):
    """Streaming writes to and deletes from the folder that it reads, so it gets its own links to the files."""
    source = DATA / folder
    return made(
        f"{source.name}-copy", lambda copy: shutil.copytree(source, copy, copy_function=os.link, dirs_exist_ok=True)
    )


def linked_shards(name, shards, rows_per_shard):
    """A large dataset at no cost in disk: one shard by Streaming's writer, linked under many names."""

    def make(folder):
        with import_streaming().MDSWriter(out=str(folder), columns={"id": "int"}, size_limit=None) as writer:
            for number in range(rows_per_shard):
                writer.write({"id": number})
        (entry,) = json.loads((folder / "index.json").read_text())["shards"]
        names = [f"shard.{number:05}.mds" for number in range(shards)]
        for number, link in enumerate(names[1:], start=1):
            if number % LINKS_PER_FILE:
                os.link(folder / names[number - number % LINKS_PER_FILE], folder / link)
            else:
                shutil.copy(folder / names[0], folder / link)
        entries = [{**entry, "raw_data": {**entry["raw_data"], "basename": link}} for link in names]
        (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}, sort_keys=True))

    return made(f"{name}-{shards}x{rows_per_shard}", make)
