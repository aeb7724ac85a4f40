"""The errors that feedline raises, and what keeps their messages safe to show."""

import errno
import re
from collections.abc import Iterable

JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian, in Indic scripts and in emoji

URL_AS_PATH = re.compile(r"\b([a-zA-Z][a-zA-Z0-9+]+):/(?!/)(?:[^/\s]*:\S*@|[^/\s]*@)?([^\s?]*)(?:\?\S*)?")
"""This matches a URL whose two slashes pathlib has made one. Its groups are the scheme, and the host with the path."""


def printable(text: str, keep: str = "") -> str:
    """Writes out control, direction and other invisible characters as Python would, but for those in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in JOINERS + keep else ascii(char)[1:-1] for char in text)


class FeedlineError(Exception):
    """This is the base of every error that feedline raises.

    Messages quote paths, names and values from the data, so here they are made unable to act on a terminal.

    Examples:
        >>> try:
        ...     fl.range(-1)
        ... except fl.FeedlineError as error:
        ...     print(error)
        n must be at least 0, not -1.
    """

    def __init__(self, message: object = "", *details: object) -> None:
        super().__init__(printable(URL_AS_PATH.sub(r"\1:/\2", str(message)), keep="\n\t"), *details)


class DataError(FeedlineError):
    """Data is damaged or cannot be read.

    Examples:
        >>> try:
        ...     fl.from_arrays({"input_ids": [[1, 2], None]}).pack(4)
        ... except fl.DataError as error:
        ...     print(error)
        Column 'input_ids' of row 1 of arrays: it is null, and cannot be packed.
    """


class StateError(FeedlineError):
    """A loader state is malformed, or was saved for other data or another pipeline.

    Examples:
        >>> fl.Loader(fl.range(8), 2).load_state_dict(fl.Loader(fl.range(9), 2).state_dict())
        Traceback (most recent call last):
        feedline.errors.StateError: The state is for other data or another pipeline: range had rows=9, ...
    """


class ConfigError(FeedlineError, ValueError):
    """An argument, or a combination of them, cannot work.

    Examples:
        >>> fl.Loader(fl.range(8), batch_size=0)
        Traceback (most recent call last):
        feedline.errors.ConfigError: batch_size must be at least 1, not 0.
    """


class PositionError(ConfigError, IndexError):
    """A position lies outside its dataset. Being an IndexError, it ends `for row in ds`."""


class MissingExtraError(ConfigError, ImportError):
    """An optional dependency is not installed, or is too old."""


class SplitNeededError(ConfigError):
    """A dataset has several splits, and none was chosen. `splits` names them all."""

    def __init__(self, message: str, splits: Iterable[str] = ()) -> None:  # unpickling passes only the message
        super().__init__(message)
        self.splits = list(splits)


class ShortStepError(ConfigError):
    """An epoch's last step is too short to divide. `problem` says so without the remedy, which a trainer may reword."""

    def __init__(self, message: str, problem: str = "") -> None:  # unpickling passes only the message
        super().__init__(message)
        self.problem = problem


class StoreDownError(DataError):
    """A store did not answer before its deadline. It says nothing about any one row."""


class NoIndexError(DataError):
    """A folder has no MDS index, so it may hold another format."""


class RowError(DataError):
    """One row's bytes arrived whole, but do not decode. Only such a row may be masked; an I/O failure may not."""


def error_for_row(context: str, error: Exception) -> DataError:
    """Wraps what users' code raised on a row, as a RowError unless the fault lies in I/O or in the code itself.

    Pillow raises OSError for a bad image too, but with no errno. PyAV gives every error an errno.
    """
    is_bad_row = not isinstance(error, ImportError | NameError) and not _is_io(error)
    return (RowError if is_bad_row else DataError)(f"{context}: {type(error).__name__}: {error}")


# Packages whose errors are about reaching data, and not about its contents.
_CLIENTS = ("aiohttp", "azure", "botocore", "feedline", "http", "httpx", "obstore", "requests", "urllib", "urllib3")
_ABOUT_CONTENTS = (None, 0, errno.EINVAL, errno.EILSEQ, errno.ERANGE)  # a damaged offset makes a seek invalid
_NO_FILE = re.compile(r"None|<none>|\w+\(\)")  # what PyAV names in place of a file, for bytes in memory


def _is_io(error: BaseException, depth: int = 0) -> bool:
    """Tells whether an error is a failure to reach data, or was raised from one."""
    if isinstance(error, RowError):
        return False
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    # FFmpeg reports a clip that is cut short as EIO, and many a damaged frame as EPERM.
    is_ffmpegs_own = "av" in packages and getattr(error, "errno", None) in (errno.EIO, errno.EPERM)
    if is_ffmpegs_own and _NO_FILE.fullmatch(str(getattr(error, "filename", None))):
        return False
    if isinstance(error, ConnectionError | TimeoutError | MemoryError | FileNotFoundError | PermissionError):
        return True
    if (isinstance(error, OSError) and error.errno not in _ABOUT_CONTENTS) or not packages.isdisjoint(_CLIENTS):
        return True
    return error.__cause__ is not None and depth < 16 and _is_io(error.__cause__, depth + 1)
