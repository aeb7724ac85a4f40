"""Progress bars for long work."""

import sys
import threading
from typing import Any

from feedline.errors import printable


def progress_bar(doing: str, total: float, unit: str = " rows", done: int = 0, **options: Any) -> Any:
    """Returns a tqdm bar on stderr, which appears only if the work takes over a second."""
    from tqdm import tqdm

    if not hasattr(tqdm, "_lock"):  # its default lock is a named semaphore, in shared memory
        tqdm.set_lock(threading.RLock())
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()  # a script may have replaced it with a logger
    timing = {"delay": 1, "mininterval": 0.1 if is_terminal else 1, "smoothing": 0}  # a log needs fewer lines
    return tqdm(total=total, initial=done, desc=printable(doing), unit=unit, unit_scale=True, **timing, **options)
