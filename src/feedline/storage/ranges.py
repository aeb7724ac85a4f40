"""Reading parts of uncompressed files, with no disk."""

import mmap
from collections.abc import Iterator

import numpy as np

from feedline.native import Ints
from feedline.storage.contents import Form
from feedline.storage.faults import FileFault
from feedline.storage.store import Span

_WORTH_BRIDGING = 1 << 15  # a gap that costs less to read than another request would


def read_span(form: Form, span: Span, version: str | None = None) -> tuple[bytes, str]:
    """The bytes and the file's version, which must be `version` if that is given."""

    def read() -> tuple[bytes, str]:
        found, chunks = form.chunks(span)
        if version not in (None, found) and "unversioned" not in found:
            raise FileFault(form.location.url, "it was replaced while it was being read")
        return b"".join(chunks), found

    return form.location.store.with_retries(read)


def joined_spans(starts: Ints, stops: Ints) -> Iterator[Span]:
    """Few spans that cover the given ones."""
    order = np.argsort(starts)
    starts, reached = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] > reached[:-1] + _WORTH_BRIDGING)
    if len(starts):
        yield from zip(starts[np.r_[0, breaks + 1]].tolist(), reached[np.r_[breaks, -1]].tolist(), strict=True)


def blank_copy(size: int) -> mmap.mmap:
    """Zeros in a file's shape, to be filled in where it is read. Only the pages written take memory."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
