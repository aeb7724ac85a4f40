"""Choosing one process in a cluster to do a job.

The locks in storage/ rest on `flock`, which serves a node, but which NFS and Lustre may not honour between nodes.
A claim is a file, created exclusively, whose mtime its holder keeps moving. When that stops, the waiters race to
create the next claim in the series. Claims only save work: the job must be safe to do twice at once.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from feedline.storage.flocks import alive
from feedline.storage.threads import pause

PATIENCE = 15.0  # seconds without a heartbeat; importing from a busy filesystem can stall a live holder
_LONGEST_WAIT = 0.5


@contextlib.contextmanager
def claim_or_wait(stem: str) -> Iterator[bool]:
    """True if the job is now the caller's. False once another's attempt has ended, whatever came of it."""
    number = 0
    while (fd := _create(f"{stem}.claim{number}")) is None:
        if not _was_abandoned(f"{stem}.claim{number}", f"{stem}.claim{number + 1}"):
            yield False
            return
        number += 1
    try:
        with alive(fd):
            yield True
    finally:
        os.close(fd)
        for earlier in range(number + 1):
            with contextlib.suppress(OSError):
                os.unlink(f"{stem}.claim{earlier}")


def _create(path: str) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return None


def _was_abandoned(claim: str, successor: str) -> bool:
    """Waits until a claim is gone or abandoned. It compares no clocks, as those of two machines may differ."""
    last_beat, last_change, wait = None, time.monotonic(), 0.01
    while (beat := _heartbeat(claim)) is not None:
        if beat != last_beat:
            last_beat, last_change = beat, time.monotonic()
        if time.monotonic() - last_change > PATIENCE or os.path.exists(successor):
            return True
        pause(wait)
        wait = min(2 * wait, _LONGEST_WAIT)
    return False


def _heartbeat(claim: str) -> int | None:
    with contextlib.suppress(OSError), open(claim, "rb") as file:  # opening makes NFS ask its server
        return os.fstat(file.fileno()).st_mtime_ns
    try:
        return os.lstat(claim).st_mtime_ns  # another user's, which we may not open
    except OSError:
        return None
