"""Where in a config a value stands, for errors and for relative paths."""

import contextlib
import difflib
import glob
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from feedline._checks import listed
from feedline.errors import ConfigError, FeedlineError

Keys = tuple[Any, ...]

_SECRET_KEYS = {"storage_options", "token"}
_LONGEST_QUOTE = 80


class Place(NamedTuple):
    """`place / key` is the place of a value within this one."""

    file: str | None  # None for a dict
    lines: Mapping[Keys, int]  # of every value in the file
    keys: Keys = ()  # from the top of the config to this value

    def __truediv__(self, key: Any) -> "Place":
        return self._replace(keys=(*self.keys, key))

    def __str__(self) -> str:
        parts = [self.file or "The config"]
        enclosing = (self.keys[:end] for end in range(len(self.keys), 0, -1))  # from the innermost
        if line := next((self.lines[keys] for keys in enclosing if keys in self.lines), None):
            parts.append(f"line {line}")
        if path := "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix("."):
            parts.append(f"at {path}")
        return ", ".join(parts)

    def error(self, message: str) -> ConfigError:
        return ConfigError(_without_secrets(f"{self}: {message}"))

    def quote(self, value: Any) -> str:
        """A value, for an error. Only its kind, where it may be or hold a secret."""
        if isinstance(value, dict | list):
            return "a mapping" if isinstance(value, dict) else "a list"
        if _SECRET_KEYS.intersection(self.keys) or not isinstance(value, str | int | float | None):
            return f"a value of type {type(value).__name__}"
        return _without_secrets(repr(value))[:_LONGEST_QUOTE]

    def mapping(self, value: Any) -> dict[Any, Any]:
        """An empty YAML block is a mapping with no keys."""
        if not isinstance(value, dict | None):
            raise self.error(f"this must be a mapping of keys to values, not {self.quote(value)}.")
        return dict(value or {})

    def require_known(self, given: Collection[Any], known: Collection[str], what: str = "key") -> None:
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, 1)
                hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
                raise (self / key).error(f"there is no such {what}. {hint}The {what}s here are {listed(known)}.")

    def path(self, text: Any) -> Any:
        """A relative path as seen from the config's folder. URLs, and values that are no text, stay as they are."""
        if not (self.file and isinstance(text, str)) or "://" in text or text.startswith("~"):
            return text
        return os.path.join(os.path.dirname(self.file), text)

    def pattern(self, text: Any) -> Any:
        """Like `path`, for a text that may be a pattern, which the folder's own name is not."""
        path = self.path(text)
        if self.file and path != text and glob.has_magic(text) and not os.path.exists(path):
            return os.path.join(glob.escape(os.path.dirname(self.file)), text)
        return path

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this place to the errors raised within."""
        try:
            yield
        except FeedlineError as error:
            if self.file or self.keys:
                error.args = (f"{self}: {error}",)
            raise


KEYWORDS = Place("from_config's keywords", {})


def _without_secrets(text: str) -> str:
    from feedline.storage.stores.remote import scrubbed  # its package costs import time

    return scrubbed(text)
