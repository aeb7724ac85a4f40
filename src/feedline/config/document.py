"""Reading a YAML file or a mapping into plain dicts, lists and scalars, and naming the place of any value in it."""

import contextlib
import difflib
import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from feedline._checks import listed
from feedline.errors import ConfigError, FeedlineError, printable

Keys = tuple[Any, ...]

_SECRET_KEYS = {"storage_options", "token"}
_LONGEST_QUOTE = 80

_MOST_BYTES = 4 << 20
_MOST_VALUES = 500_000  # with every alias written out
_DEEPEST = 64

# YAML 1.2's scalars. PyYAML's own are those of 1.1, where `no` is False, 1e6 is text, 010 is 8 and 1:30 is 90.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_DIGITS = r"(?:0|[1-9](?:_?[0-9]){0,60})"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_QUOTED_WORD = re.compile(r""" (?:'[^'<]{2,}'|"[^"]{2,}")""")


class Place(NamedTuple):
    """A place says where in a config a value stands. `place / key` is the place of a value within this one."""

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
        """Returns a value as an error should show it: only its kind, where it may be or hold a secret."""
        if isinstance(value, dict | list):
            return "a mapping" if isinstance(value, dict) else "a list"
        if _SECRET_KEYS.intersection(self.keys) or not isinstance(value, str | int | float | None):
            return f"a value of type {type(value).__name__}"
        return _without_secrets(repr(value))[:_LONGEST_QUOTE]

    def mapping(self, value: Any) -> dict[Any, Any]:
        """Returns a value as a dict, or refuses it. An empty YAML block is a mapping with no keys."""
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
        """Returns a relative path as seen from the config's folder.

        URLs, and values that are no text, stay as they are.
        """
        if not (self.file and isinstance(text, str)) or "://" in text or text.startswith("~"):
            return text
        return os.path.join(os.path.dirname(self.file), text)

    def pattern(self, text: Any) -> Any:
        """Works like `path` for a text that may be a pattern. The folder's own name is never read as one."""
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
                error.args = (f"{printable(str(self))}: {error}",)
            raise


KEYWORDS = Place("from_config's keywords", {})


def load(config: Any) -> tuple[dict[Any, Any], Place]:
    if isinstance(config, Mapping):
        place = Place(None, {})
        return _Walk().plain(config, place), place
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"from_config takes the path of a YAML file, or a dict, not a {type(config).__name__}.")
    if "\n" in (path := os.fspath(config)):
        raise ConfigError("from_config takes the path of a YAML file, not its text.")
    walk = _Walk()
    place = Place(os.path.abspath(os.path.expanduser(path)), walk.lines)
    root = _compose(place)
    return place.mapping(root and walk.value(root, place)), place


class _Composer(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Implies no tag, so any that a node has was written out."""
        return ""


def _compose(place: Place) -> yaml.Node | None:
    """Parses the file into YAML nodes, and never runs a constructor.

    The parser's errors quote the text, and so are not chained.
    """
    try:
        with open(str(place.file), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise place.error(f"it cannot be read ({error.strerror}).") from None
    if len(data) > _MOST_BYTES:
        raise place.error(f"a config may take at most {_MOST_BYTES >> 20} MiB.")
    try:
        node: yaml.Node | None = yaml.compose(data, _Composer)
        return node
    except yaml.MarkedYAMLError as error:
        problem = _QUOTED_WORD.sub("", ", ".join(filter(None, (error.context, error.problem))))
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        raise place.error(f"it is not valid YAML{where}: {problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise place.error("it is not text in UTF-8, or holds characters that YAML forbids.") from None
    except RecursionError:
        raise place.error(f"it is nested more than {_DEEPEST} deep.") from None


class _Walk:
    """A walk passes once over a config. It limits the depth and size, and notes the line of each value."""

    def __init__(self) -> None:
        self.lines: dict[Keys, int] = {}
        self._count = 0

    def plain(self, value: Any, place: Place) -> Any:
        """Returns a copy of any mappings and sequences, OmegaConf's among them. Other objects stay as they are."""
        self._visit(place, len(place.keys))
        if isinstance(value, Mapping):
            return {key: self.plain(_item(value, key, place), place / key) for key in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            return [self.plain(_item(value, index, place), place / index) for index in range(len(value))]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def value(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        """Returns the value of a YAML node. A quoted or block scalar, which has a `style`, is always text."""
        self._visit(place, depth)
        if node.tag:
            raise place.error("YAML tags are not allowed. Put quotes round a text that begins with '!'.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*place.keys, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
            return [self.value(item, place / index, depth + 1) for index, item in enumerate(node.value)]
        return node.value if getattr(node, "style", None) else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[Any, Any]:
        """Returns a YAML mapping with its keys in written order. Those merged in with `<<` give way to the others."""
        found: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            key, line = self.value(key_node, place, depth), key_node.start_mark.line + 1
            if isinstance(key, dict | list):
                raise place.error(f"the key on line {line} is not a plain name.")
            if isinstance(key, str) and ":" in key and not value_node.value and not key_node.style:
                raise place.error(f"on line {line}, a key needs a space after its colon.")
            self.lines[*place.keys, key] = line
            if key in lines:
                raise (place / key).error(f"this key is given twice, first on line {lines[key]}.")
            lines[key] = line
            if key == "<<":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    merged = place.mapping(self.value(base, place, depth))
                    found.update({name: value for name, value in merged.items() if name not in found})
            else:
                found[key] = self.value(value_node, place / key, depth)
        self.lines.update({(*place.keys, key): line for key, line in lines.items()})
        return found

    def _visit(self, place: Place, depth: int) -> None:
        self._count += 1
        if depth > _DEEPEST:
            raise place._replace(keys=()).error(f"it is nested more than {_DEEPEST} deep, or contains itself.")
        if self._count > _MOST_VALUES:
            raise place._replace(keys=()).error(f"with aliases written out, it has over {_MOST_VALUES:,} values.")


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _item(container: Any, key: Any, place: Place) -> Any:
    try:
        return container[key]
    except Exception as error:  # OmegaConf resolves an interpolation when it is read
        raise (place / key).error(f"it has no value ({type(error).__name__}).") from None


def _without_secrets(text: str) -> str:
    from feedline.storage.stores.remote import scrubbed

    return scrubbed(text)
