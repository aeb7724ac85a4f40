"""Noticing that ranks may have listed different files of a growing corpus, without their talking.

Once a trainer has finished a step, every rank has opened the data. If any of them saw a file that this one did not, a
new listing now shows it. The converse does not hold, as the file may have come after them all, so this only warns.
"""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from feedline.dataset.pipeline import sources_of
from feedline.dataset.stage import Stage
from feedline.errors import FeedlineError, printable
from feedline.loader.prefetch import Prefetcher
from feedline.storage.faults import FileFault

T = TypeVar("T")

_STEPS = 3  # a trainer may take a step's batches before it has finished the step before

_log = logging.getLogger("feedline")


class GrowthCheck:
    """This lists a loader's data once more, a few steps into its run."""

    def __init__(self, stage: Stage) -> None:
        self._sources = [source for source in sources_of(stage) if source.has_grown]
        self._steps: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._sources)

    def before(self, take: Callable[[], T], prefetcher: Prefetcher) -> T:
        """Returns what `take` does, and first checks the data if that is due."""
        if self._sources:
            self._steps.add(prefetcher.cursor.step)
            if len(self._steps) > _STEPS:
                self._check()
        return take()

    def _check(self) -> None:
        sources, self._sources = self._sources, []
        for source in sources:
            with contextlib.suppress(FeedlineError, FileFault):  # the reads report any trouble that matters
                if source.has_grown and source.has_grown():
                    _log.warning(
                        "%s has grown since this rank opened it. If another rank opened it later, their batches do not "
                        "fit together: rows come twice or never. Start again with fl.open(..., snapshot=FILE), which "
                        "keeps all ranks on the same files.",
                        printable(source.name),
                    )
