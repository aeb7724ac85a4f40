"""Finding where a file's documents start and stop. The result is shaped [document, 2], and counts tokens."""

import gzip
import io
import re
import zlib
from collections.abc import Callable

import numpy as np

from feedline.errors import DataError
from feedline.native import Ints
from feedline.storage.faults import FileFault, explained
from feedline.storage.listing import StoredFile
from feedline.storage.store import CHUNK

Progress = Callable[[int], object]

_OFFSETS = re.compile(rb"^(\d{1,18}), ?(\d{1,18})(?![^,\r\n])", re.MULTILINE)


def scan_for_eos(file: StoredFile, start: int, dtype: np.dtype, eos_id: int, progress: Progress) -> Ints:
    """A document ends with its EOS. Whatever follows the last one is a document too."""
    stops, tokens = [np.array([0])], 0
    for offset in range(start, file.size, CHUNK):
        chunk = np.frombuffer(file.read(offset, offset + CHUNK), dtype)
        stops.append(tokens + np.flatnonzero(chunk == eos_id) + 1)
        tokens += len(chunk)
        progress(chunk.nbytes)
    edges = np.concatenate(stops)
    if edges[-1] < tokens:
        edges = np.append(edges, tokens)
    return np.stack([edges[:-1], edges[1:]], axis=1)


def read_offsets(offsets: StoredFile, file: StoredFile, tokens: int, progress: Progress) -> Ints:
    """OLMo's .csv.gz has a line for each document, which begins with its start and its stop."""
    parts, lines_read = [np.empty((0, 2), np.int64)], 0
    try:
        with gzip.open(io.BytesIO(offsets.read(0, offsets.size))) as text:
            while lines := text.readlines(CHUNK):
                parts.append(_parsed(lines, lines_read, offsets))
                lines_read += len(lines)
    except (OSError, EOFError, zlib.error) as error:
        raise explained(FileFault(offsets.url, f"it is not a complete gzip file ({error})")) from error
    progress(offsets.size)
    spans = np.concatenate(parts)
    if len(backwards := np.flatnonzero(np.diff(spans.ravel()) < 0)):
        reason = f"document {(backwards[0] + 1) // 2:,} runs backwards, or overlaps the one before it"
        raise explained(FileFault(offsets.url, reason))
    if len(spans) and spans[-1, 1] > tokens:
        raise DataError(
            f"The documents in {offsets.url} end at token {spans[-1, 1]:,}, and {file.url} has only {tokens:,}. "
            "Check dtype=, and that the file's writer finished."
        )
    return spans


def _parsed(lines: list[bytes], lines_before: int, offsets: StoredFile) -> Ints:
    pairs = _OFFSETS.findall(b"".join(lines))
    if len(pairs) < len(lines):
        for number, line in enumerate(lines, lines_before + 1):
            if line.strip() and not _OFFSETS.match(line):
                reason = f"line {number:,} does not begin with a document's start and end: {line[:60]!r}"
                raise explained(FileFault(offsets.url, reason))
    return np.array(pairs, "S18").reshape(-1, 2).astype(np.int64)
