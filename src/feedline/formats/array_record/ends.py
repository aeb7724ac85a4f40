"""What can be learnt of a file from its two ends, without downloading it."""

from collections.abc import Callable
from typing import TypeVar

from feedline.formats.array_record.reader import Reader
from feedline.order.keys import digest
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile

T = TypeVar("T")

_FIRST_TRY = 1 << 18


def count_of(file: StoredFile) -> int:
    return _ask(file, lambda reader: reader.rows, needs_start=False)


def digest_of(file: StoredFile) -> str:
    """Of the first and the last record."""
    return _ask(file, lambda reader: digest(*reader.read([0, reader.rows - 1]), size=4), needs_start=True)


def _ask(file: StoredFile, ask: Callable[[Reader], T], needs_start: bool) -> T:
    try:
        return ask(Reader.of_file(file)) if file.location.store.is_local else _ask_by_ends(file, ask, needs_start)
    except FileFault as fault:
        raise explained(fault) from fault


def _ask_by_ends(file: StoredFile, ask: Callable[[Reader], T], needs_start: bool) -> T:
    """Shows the library ever more of the file's ends. Its hashes tell when a part is still missing."""
    start, end, length = b"", b"", _FIRST_TRY
    while True:
        end = file.read(max(file.size - length, len(start)), file.size - len(end)) + end
        if needs_start:
            start += file.read(len(start), min(length, file.size - len(end)))
        try:
            return ask(Reader.of_parts([(0, start), (file.size - len(end), end)], file.url))
        except FileFault as fault:
            if len(start) + len(end) == file.size or "Postscript" in fault.reason:  # that is in the last 64 KiB
                raise
        length *= 4
