"""What must be the same for a run to go on from another's unfinished work."""

import json
import pickle
import types
import zlib
from collections.abc import Iterator
from typing import Any

from feedline.dataset.base import Dataset
from feedline.dataset.cached import code_of
from feedline.dataset.difference import difference
from feedline.dataset.mapped import Mapped
from feedline.formats.memory import ArraySource
from feedline.formats.source import Source, portable_key
from feedline.order import ORDER_VERSION
from feedline.order.keys import digest_of_value
from feedline.writing.format import Format
from feedline.writing.parts import Sample

_VERSION = 1  # of the work folder, and of how parts are cut and encoded
_SIMPLE = (int, float, str, bytes, type(None))


def fingerprint_of(ds: Dataset, format: Format, sample: Sample, shard_size: int | None) -> Any:
    """As JSON. Files' paths and URLs are only hashed."""
    sources = [[None if s.in_memory else s.cache_key(), portable_key(s), _checksum(s)] for s in ds._sources_read()]
    functions = [[stage._seed, *_function(stage._fn)] for stage in ds._stages() if isinstance(stage, Mapped)]
    fingerprint = {
        "version": [_VERSION, ORDER_VERSION],
        "options": {"format": format.name, "shard_size": shard_size, **format.settings()},
        "pipeline": ds._describe(),
        "sources": digest_of_value(sources),
        "functions": digest_of_value(functions),
        "sample": sample.digest,
    }
    return json.loads(json.dumps(fingerprint))


class _Checksum:
    """A file for a pickler to write to."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle holds its address in memory."""
        is_tensor = type(value).__module__ == "torch" and hasattr(value, "numpy") and not isinstance(value, type)
        return (list, (value.numpy(),)) if is_tensor else NotImplemented


def _checksum(source: Source) -> int | str | None:
    """Of data in memory. The source's own digest visits each number in Python, which takes longer than writing it."""
    if not isinstance(source, ArraySource):
        return None
    pickler = _Pickler(checksum := _Checksum(), 5)
    pickler.fast = True  # no memo, so that it does not matter which equal values are one object
    try:
        pickler.dump(source.arrays)
    except Exception:  # an object's own code may raise anything
        return source.cache_key()
    return checksum.value


def _function(fn: Any) -> Iterator[Any]:
    """Its own code, and the numbers and strings that it names. What it calls shows only in the sampled rows."""
    yield from code_of(fn)
    if isinstance(fn, types.FunctionType):
        named = [fn.__globals__.get(name) for name in fn.__code__.co_names]
        yield [value for value in [*named, *map(_contents, fn.__closure__ or ())] if isinstance(value, _SIMPLE)]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def difference_between(saved: Any, fingerprint: Any) -> str | None:
    """The first, in words."""
    if not isinstance(saved, dict) or saved.get("version") != fingerprint["version"]:
        return "it was begun by another version of feedline"
    for name, value in fingerprint["options"].items():
        if (was := saved["options"].get(name)) != value:
            return f"{name} was {was!r}, and is now {value!r}"
    reasons = {
        "sources": "the source is another, or has changed",
        "functions": "a function of the pipeline has changed",
        "sample": "the same rows come out differently now",
    }
    differing = (reason for key, reason in reasons.items() if saved[key] != fingerprint[key])
    return difference(saved["pipeline"], fingerprint["pipeline"]) or next(differing, None)
