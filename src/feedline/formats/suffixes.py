"""What the names of files say of their format, and so which of a folder's files hold its rows."""

import posixpath
import re
from collections.abc import Collection, Mapping
from statistics import median_low

from feedline._checks import listed
from feedline.errors import DataError
from feedline.storage.cache import Cache
from feedline.storage.listing import StoredFile

FILE_FORMATS = {
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "parquet": ("parquet", "parq", "pq"),
    "array_record": ("array_record", "arrayrecord", "array-record", "riegeli"),
    "tokens": ("bin", "idx", "npy"),
    "jsonl": ("jsonl", "ndjson", "json"),
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "text": ("txt",),
}
TEXT_FORMATS = ("jsonl", "csv", "tsv", "text")
HF_MARKERS = ("state.json", "dataset_info.json", "dataset_dict.json")
MDS_MARKER = "index.json"
LFS_POINTER = b"version https://git-lfs"  # how a file begins in a clone that has not fetched its data

_BY_SUFFIX = {suffix: format for format, suffixes in FILE_FORMATS.items() for suffix in suffixes}
_SUFFIX = re.compile(r"\.([a-z_-]+?)(?:-\d+-of-\d+)?$")
_CODEC = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUMPY": "tokens"}
_LARGEST_NOTE = 1 << 20  # a larger file may hold rows, however large the others are


def format_of(path: str) -> str | None:
    name = without_codec(posixpath.basename(path)).lower()
    suffix = _SUFFIX.search(name)
    return _BY_SUFFIX.get(suffix[1]) if suffix and name != MDS_MARKER else None


def without_codec(path: str) -> str:
    return _CODEC.sub("", path)


def sniffed(file: StoredFile, cache: Cache | None) -> str | None:
    """The format that its first bytes tell."""
    start = file.read(0, 8, cache)
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), None)


def formats_among(files: Collection[StoredFile], cache: Cache | None) -> dict[str | None, StoredFile]:
    """With an example of each. Beside binary files, text files are notes. Beside other text files, so is .json."""
    known = [(format, file) for file in files if (format := format_of(file.name))][::-1]
    if not known and (first := next(iter(files), None)) and (format := sniffed(first, cache)):
        return {format: first}
    binary = [(format, file) for format, file in known if format not in TEXT_FORMATS]
    lines = [(format, file) for format, file in known if not _is_plain_json(file.name)]
    return dict(binary or lines or known)


def of_format(paths: Collection[str], format: str, format_is_given: bool, where: str) -> list[str]:
    """If no file has the format's suffix, those with no known suffix, or else all if they have the same one."""
    formats = {path: format_of(path) for path in paths}
    kept = [path for path in paths if formats[path] == format] or [path for path in paths if not formats[path]]
    if not kept and format_is_given and len(set(formats.values())) == 1:
        return list(paths)
    if not kept:
        raise DataError(f"There are no {format} files in {where}, only {listed(paths, 5) or 'notes'}.")
    return [path for path in kept if not _is_plain_json(path)] or kept


def overlooked(files: Mapping[str, StoredFile], kept: Collection[str], format: str, format_is_given: bool) -> list[str]:
    """Of the files that are passed over, those whose name and size suggest that they hold rows too."""

    def may_hold_rows(name: str) -> bool:
        if other := format_of(name):  # beside tokens lie their offsets, and the text that they were made from
            return other == format or not (format_is_given or format == "tokens")
        suffixes = name.lower().split(".")[1:]
        return not suffixes or any(suffix in FILE_FORMATS[format] for suffix in suffixes)

    least = min(median_low(files[path].size for path in kept) // 2 + 1, _LARGEST_NOTE)
    others = sorted(files.keys() - set(kept))
    return [path for path in others if files[path].size >= least and may_hold_rows(files[path].name)]


def _is_plain_json(path: str) -> bool:
    return path.lower().endswith(".json")
