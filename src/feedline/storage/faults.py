"""What can go wrong with a file. Callers turn these into errors that name the row as well."""

from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import DataError, StoreDownError


class FileFault(Exception):
    """A file cannot be read. `remedy` says what the user can do about it."""

    remedy = "Restore the file, or write it again."
    blamed: int | None = None  # see `blaming`

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return self.reason


class Missing(FileFault):
    """The file does not exist."""

    remedy = "Restore the file, or check the path."


class Denied(FileFault):
    """The store refuses the request, so trying again with the same credentials is of no use."""

    remedy = "Check the credentials and storage_options."


class WrongRegion(Denied):
    """The store refuses the request in a way that may mean that the bucket is in another region."""


class Untrusted(Denied):
    """The server's certificate is not one that this machine trusts."""

    remedy = "If a private authority signed it, pass that one's PEM file as storage_options={'verify': path}."


class Unsupported(Denied):
    """The store has a key, or sends a header, that its client cannot parse."""

    remedy = "Give that object a plain name and ASCII metadata, or name other files to read."


class NoRanges(FileFault):
    """The server gives only whole files."""

    remedy = "Pass fetch='blocks' to read whole files."


class Garbled(FileFault):
    """The contents do not match their hash, which a second download may mend."""


class Unreachable(FileFault):
    """The store did not answer, or asked us to come back later."""

    remedy = "Check the network and the store, or allow more time with storage_options={'deadline': seconds}."


class NoToken(Unreachable):
    """The service that gives credentials did not answer."""


class OutOfTime(Unreachable):
    """The retries have reached their deadline."""


class NotCached(Unreachable):
    """The store would have to be asked, and the user has ruled that out."""

    remedy = "Read it once without offline=True, with the same cache and a cache_limit that holds the data."


class Changed(FileFault):
    """The file is not the one that the dataset was opened with."""

    remedy = "Open the dataset again, once nothing is writing to it."


@contextmanager
def blaming(number: int) -> Iterator[None]:
    """Notes on a fault which shard or region was being opened, from which a read of many can tell the row."""
    try:
        yield
    except FileFault as fault:
        fault.blamed = number
        raise


def explained(fault: FileFault, row: int | None = None) -> DataError:
    """Turns a fault into the error that users see, which names the file, the row and the remedy."""
    kind = StoreDownError if isinstance(fault, Unreachable) else DataError
    return kind(f"Cannot read {'' if row is None else f'row {row} of '}{fault.path}: {fault}. {fault.remedy}")


@contextmanager
def explaining_faults() -> Iterator[None]:
    """Raises any fault as the error that users see."""
    try:
        yield
    except FileFault as fault:
        raise explained(fault) from fault


def file_changed(path: str) -> FileFault:
    return Changed(path, "it has changed since the dataset was opened")


def wrong_size(path: str, size: int, expected: int) -> FileFault:
    kind = "truncated" if size < expected else "too long"
    return FileFault(path, f"the file is {kind}: it has {size:,} bytes, where the index says {expected:,}")
