"""The formats that `fl.open` knows: the built-in ones, and those that other packages have installed.

A package adds one by naming a `Format` under the entry point group `feedline.formats`. Finding entry points takes
time, so they are loaded only when the built-in formats do not account for a name or for a file whose size suggests
that it holds rows.
"""

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.errors import ConfigError
from feedline.formats.source import Source

ENTRY_POINT_GROUP = "feedline.formats"
MDS_MARKER = "index.json"
HF_MARKERS = ("state.json", "dataset_info.json", "dataset_dict.json")
LFS_POINTER = b"version https://git-lfs"  # how a file begins in a clone that has not fetched its data

_SUFFIX = re.compile(r"(\.[a-z0-9_-]+?)(?:-\d+-of-\d+)?$")
_CODECS = {"gz", "gzip", "zst", "zstd", "bz2", "xz"}


class Format(NamedTuple):
    """How to recognise a format, and how to open it.

    Attributes:
        name: What `format=` calls it.
        opener: A function or a class that takes `(files, columns, cache)` and returns a `Source`. Its keyword-only
            parameters are the format's options. Give it as "module:name" to import it only on use.
        suffixes: The ends of its files' names, such as ".rec", in lower case.
        markers: The names of files that mark a folder as being in this format.
        magic: The bytes that its files may begin with, which tell it where a name does not.
        title: What errors call it, by default its name.
        may_be_compressed: Whether the opener takes files with a suffix such as ".gz". If not, they are refused.
        opens_folders: Only for built-in formats, whose opener then takes `(locations, split, columns, cache)`.

    Examples:
        >>> from feedline.sources import Format
        >>> FASTA = Format("fasta", "feedline_fasta:FastaSource", suffixes=(".fasta", ".fa"))
    """

    name: str
    opener: Callable[..., Source] | str
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    magic: tuple[bytes, ...] = ()
    title: str = ""
    may_be_compressed: bool = False
    opens_folders: bool = False

    def load_opener(self) -> Callable[..., Source]:
        if not isinstance(self.opener, str):
            return self.opener
        module, _, name = self.opener.partition(":")
        opener: Callable[..., Source] = getattr(importlib.import_module(module), name)
        return opener

    def unknown_options(self, options: Mapping[str, Any]) -> list[str]:
        """Returns the names of those options that the opener does not take."""
        parameters = inspect.getfullargspec(self.load_opener())
        return [] if parameters.varkw else sorted(options.keys() - set(parameters.kwonlyargs))

    def check_options(self, options: Mapping[str, Any], subject: str = "") -> None:
        """Raises a ConfigError, whose message begins with `subject`, if the opener lacks any of the options."""
        if unknown := self.unknown_options(options):
            known = listed(inspect.getfullargspec(self.load_opener()).kwonlyargs) or "none"
            raise ConfigError(
                f"{subject or f'The format {self.name!r}'} has no option {listed(unknown)}. It has {known}."
            )


def _built_in(name: str, opener: str, title: str, *suffixes: str, **more: Any) -> Format:
    return Format(name, f"feedline.formats.{opener}", suffixes, title=title, **more)


_TEXT = (
    _built_in("jsonl", "text.source:open_jsonl", "JSON Lines", ".jsonl", ".ndjson", ".json", may_be_compressed=True),
    _built_in("csv", "text.source:open_csv", "CSV", ".csv", may_be_compressed=True),
    _built_in("tsv", "text.source:open_tsv", "TSV", ".tsv", ".tab", may_be_compressed=True),
    _built_in("text", "text.source:open_lines", "text", ".txt", may_be_compressed=True),
)
_BINARY = (
    _built_in("mds", "mds.source:open_mds", "MDS", markers=(MDS_MARKER,), opens_folders=True),
    _built_in("hf", "hf:open_hf", "Hugging Face datasets", markers=HF_MARKERS, opens_folders=True),
    _built_in(
        "arrow", "arrow:open_arrow", "Arrow", ".arrow", ".arrows", ".feather", ".ipc", magic=(b"ARROW1", b"\xff" * 4)
    ),
    _built_in("lance", "lance:open_lance", "Lance", opens_folders=True),
    _built_in("delta", "delta:open_delta", "Delta tables", opens_folders=True),
    # pandas names a Parquet file .gzip for what is within it.
    _built_in(
        "parquet",
        "parquet:open_parquet",
        "Parquet",
        ".parquet",
        ".parq",
        ".pq",
        magic=(b"PAR1",),
        may_be_compressed=True,
    ),
    _built_in(
        "array_record",
        "array_record:open_array_record",
        "ArrayRecord",
        ".array_record",
        ".arrayrecord",
        ".array-record",
        ".riegeli",
    ),
    _built_in("tokens", "tokens.groups:open_tokens", "token files", ".bin", ".idx", ".npy", magic=(b"\x93NUMPY",)),
    _built_in("webdataset", "webdataset.source:ListedShards", "WebDataset", ".tar", ".tgz", may_be_compressed=True),
    _built_in("imagefolder", "folders.source:open_images", "folders of images", opens_folders=True),
    _built_in("audiofolder", "folders.source:open_audio", "folders of audio", opens_folders=True),
    _built_in("videofolder", "folders.source:open_videos", "folders of videos", opens_folders=True),
)
BUILT_IN = {format.name: format for format in (*_BINARY, *_TEXT)}
TEXT_FORMATS = tuple(format.name for format in _TEXT)

# These two are told by what `fl.open` is given, and have no name that `format=` takes.
HUB = _built_in("hub", "hf.hub:open_hub", "A Hub dataset", opens_folders=True)
LIVE = _built_in("live", "hf:open_live", "A Hugging Face dataset", opens_folders=True)

_BY_SUFFIX = {suffix: format.name for format in BUILT_IN.values() for suffix in format.suffixes}


def all_formats() -> Iterator[Format]:
    """Yields the built-in formats, and only then looks for installed ones."""
    yield from BUILT_IN.values()
    yield from installed_formats()


def format_named(name: Any) -> Format:
    """Returns the format that `format=` names, or raises a ConfigError that lists them all."""
    if found := next((format for format in all_formats() if format.name == name), None):
        return found
    raise ConfigError(f"format must be one of {listed(format.name for format in all_formats())}, not {name!r}.")


def supported_formats() -> str:
    """Lists the titles of all formats, for an error."""
    *others, last = (format.title or format.name for format in all_formats())
    return f"{', '.join(others)} and {last}"


@functools.cache
def installed_formats() -> tuple[Format, ...]:
    """Returns the formats of other packages. A broken one is left out with a warning, so the others still work."""
    from importlib.metadata import entry_points

    found: dict[str, Format] = {}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: (entry.name, entry.value)):
        try:
            if not isinstance(format := entry.load(), Format):
                raise TypeError(f"it is a {type(format).__name__}, not a feedline.sources.Format")
            if format.name in BUILT_IN or found.get(format.name, format) != format:
                raise ValueError(f"another format is already named {format.name!r}")
            if isinstance(format.suffixes, str) or any(suffix_of(f"a{each}") != each for each in format.suffixes):
                raise ValueError(f"its suffixes must be a tuple such as ('.rec',), not {format.suffixes!r}")
            if format.opens_folders:
                raise ValueError("only built-in formats may set opens_folders")
            found[format.name] = format
        except Exception as error:  # importing another package can raise anything
            problem = f"{type(error).__name__}: {error}"
            warnings.warn(f"The format {entry.value} cannot be used ({problem}). Mend or uninstall it.", stacklevel=2)
    return tuple(found.values())


def format_of(path: str) -> str | None:
    """Returns the name of the built-in format that a file's suffix stands for."""
    return _BY_SUFFIX.get(suffix_of(path))


def installed_format_of(path: str) -> str | None:
    """Returns the name of the installed format that a file's suffix stands for."""
    suffix = suffix_of(path)
    names = [format.name for format in installed_formats() if suffix in format.suffixes] if suffix else []
    if len(names) > 1:
        raise ConfigError(f"The formats {listed(names)} all read files such as {path!r}. Choose one with format=.")
    return names[0] if names else None


def suffix_of(path: str) -> str:
    """Returns a file's suffix in lower case, less any for compression or an ending such as -00001-of-00004."""
    name = without_codec(path).rpartition("/")[2].lower()
    return "" if name == MDS_MARKER else _as_suffix(name[name.rfind(".") :])


def suffixes_of(paths: Iterable[str]) -> Iterator[str]:
    """Yields `suffix_of` each path. It is several times as quick where one path ends like the one before."""
    ending, suffix = "\0", ""
    for path in paths:
        if not path.endswith(ending) or (suffix == ".json" and "index" in path.lower()):
            suffix = suffix_of(path)
            ending = path[without_codec(path).rfind(".") :] if suffix else "\0"
        yield suffix


def formats_of(paths: Iterable[str]) -> Iterator[str | None]:
    return map(_BY_SUFFIX.get, suffixes_of(paths))


@functools.lru_cache(maxsize=64)
def _as_suffix(ending: str) -> str:
    return found[1] if (found := _SUFFIX.match(ending)) else ""


def without_codec(path: str) -> str:
    stem, dot, last = path.rpartition(".")
    return stem if dot and last.lower() in _CODECS else path
