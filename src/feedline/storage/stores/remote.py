"""What all remote stores share: retries with backoff and a deadline, and messages that hold no secret.

The backoff does not heed Retry-After, since obstore does not pass that header on.
"""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from feedline.errors import ConfigError
from feedline.storage.faults import Denied, Garbled, NotCached, OutOfTime, Unreachable
from feedline.storage.stores.base import Store
from feedline.storage.threads import pause, waiting_since

T = TypeVar("T")

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0
_MOST_TRIES = 3  # when credentials are refused, or a download is garbled

_jitter = random.SystemRandom()  # ranks seed the global generator alike, and would retry in step

_USER_AND_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?[^\s:]*=\S*?(?=::|\s|$)")
_HARMLESS = ("endpoint", "region", "host", "port", "account_name", "protocol")
_SHORTEST_SECRET = 4


def pop_seconds(options: dict[str, Any], name: str, default: float) -> float:
    value = options.pop(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 10**8:
        raise ConfigError(f"storage_options[{name!r}] must be a positive number of seconds.")
    return float(value)


class RemoteStore(Store):
    """A store whose requests may fail for a while, and are tried again until a deadline."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._deadline = pop_seconds(options, "deadline", 300)

    def with_retries(self, attempt: Callable[[], T], url: str = "") -> T:
        if self.is_offline:
            raise NotCached(url or self.url(""), "the cache has no copy, and offline=True rules out asking the store")
        began = waiting_since()
        # A long download may outlast the deadline and then fail, and it still gets a second try.
        fewest_tries = 2 if time.monotonic() - began < self._deadline else 1
        wait, tries, garbled, denied = _FIRST_WAIT, 0, 0, 0
        while True:
            tries += 1
            try:
                return attempt()
            except Denied as refusal:
                denied += 1
                if denied == _MOST_TRIES or not self._mend(refusal):
                    raise
            except Garbled:
                garbled += 1
                if garbled == _MOST_TRIES:
                    raise
            except OutOfTime:  # the rest of a download has retries of its own
                raise
            except Unreachable as fault:
                spent = time.monotonic() - began
                if spent >= self._deadline and tries >= fewest_tries:
                    raise OutOfTime(fault.path, f"{fault}, still after {spent:.0f} s of retries") from None
                pause(min(wait * _jitter.uniform(0.5, 1), self._deadline - spent))
                wait, denied = min(2 * wait, _LONGEST_WAIT), 0

    def _mend(self, refusal: Denied) -> bool:
        """Returns whether there are other credentials, or another region, to try after this thread was refused."""
        return False


# Keeping secrets out of messages


def scrubbed(text: str, options: Any = None) -> str:
    """Returns a text without the values of the options, and without the passwords and queries of URLs."""
    for secret in sorted(_values(options), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _USER_AND_QUERY.sub("", text)


def _values(options: Any) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            if name not in _HARMLESS:
                yield from _values(value)
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _values(value)
    elif isinstance(options, str) and len(options) >= _SHORTEST_SECRET:
        yield options
