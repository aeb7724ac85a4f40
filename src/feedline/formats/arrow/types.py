"""Arrow types: how they are described, how those of different files are reconciled, and Hugging Face's features."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.formats.media import ImageFile, NamedFile
from feedline.formats.source import Shape

Schemas = Mapping[str, pa.Schema]
"""By the URL of a file or table that has each."""

LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

_NUMPY_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_LARGE_TEXTS = {"string": pa.large_string(), "binary": pa.large_binary()}
_REMEDY = "Write them with one schema, open them separately, or leave the column out with columns=."

Decoder = Callable[[Any], Any]
"""From a row's value as pyarrow gives it, to its value as `datasets` gives it."""


class MediaDecoder(partial[Any]):
    """This is the decoder of a column with images, audio or video in it. It only wraps each file for `Media`."""


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Returns the type of the values that an extension or a dictionary stands for."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if isinstance(kind, pa.DictionaryType) else kind


def describe_type(kind: pa.DataType) -> str:
    """Returns a type's name, which is equal for types that differ only in storage: offset width, dictionary, view, or
    the name of a list's item.
    """
    kind = plain_type(kind)
    if isinstance(kind, pa.MapType):
        return f"map<{describe_type(kind.key_type)}, {describe_type(kind.item_type)}>"
    if isinstance(kind, LIST_TYPES):
        size = f"[{kind.list_size}]" if isinstance(kind, pa.FixedSizeListType) else ""
        return f"list<{describe_type(kind.value_type)}>{size}"
    if isinstance(kind, pa.StructType):
        return f"struct<{', '.join(f'{field.name}: {describe_type(field.type)}' for field in kind)}>"
    return _NUMPY_NAMES.get(str(kind), str(kind).removeprefix("large_").removesuffix("_view"))


def describe_schema(schema: pa.Schema) -> list[str]:
    """Returns each column's name and type. It is part of a state, so it must never change for the same data."""
    return sorted(f"{field.name}: {describe_type(field.type)}" for field in schema)


def text_type(kind: pa.DataType) -> pa.DataType | None:
    """Returns the type with 64-bit offsets for strings or bytes of this type. None for other types."""
    return _LARGE_TEXTS.get(describe_type(kind))


def has_text_views(kind: pa.DataType) -> bool:
    """Returns whether a type has views of strings or bytes at any depth. pyarrow cannot `take` from those."""
    kind = plain_type(kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_string_view(kind) or pa.types.is_binary_view(kind) or any(map(has_text_views, inner))


def numbers_in(kind: pa.DataType) -> tuple[np.dtype, tuple[int, ...]] | None:
    """Returns the dtype and shape (-1 where it may vary) of numbers, or of lists of them. None for other types."""
    kind = plain_type(kind)
    if isinstance(kind, LIST_TYPES) and not isinstance(kind, pa.MapType):
        inner = numbers_in(kind.value_type)
        return inner and (inner[0], (getattr(kind, "list_size", -1), *inner[1]))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return np.dtype(describe_type(kind)), ()
    return None


def shapes_of(schema: pa.Schema) -> set[Shape]:
    shapes = {field.name: numeric[1] for field in schema if (numeric := numbers_in(field.type))}
    return {(name, None if -1 in shape else shape) for name, shape in shapes.items()}


def names_in(schemas: Schemas) -> tuple[str, ...]:
    """Returns the columns that any of them has, in order of appearance."""
    return tuple(dict.fromkeys(name for schema in schemas.values() for name in schema.names))


def joint_schema(schemas: Schemas, names: Sequence[str]) -> pa.Schema:
    """Returns the named columns, in types that every schema can be cast to without loss."""
    fields = [(name, _joint_column(schemas, name)) for name in names]
    _check_classes(schemas, names)
    return pa.schema(fields, next((schema.metadata for schema in schemas.values() if schema.metadata), None))


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Returns the array in its column's joint type."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    return (array.storage if isinstance(array, pa.ExtensionArray) else array).cast(kind)


def _check_classes(schemas: Schemas, columns: Sequence[str]) -> None:
    """Raises a DataError if files disagree on their class labels.

    Labels are stored as numbers, which must stand for the same classes in every file.
    """
    first_seen: dict[tuple[str, int], tuple[str, str]] = {}
    for url, schema in schemas.items() if len(schemas) > 1 else ():
        features = features_of(schema)
        for column in columns:
            for number, name in enumerate(class_names(features.get(column))):
                other_name, other_url = first_seen.setdefault((column, number), (name, url))
                if name != other_name:
                    raise DataError(
                        f"The labels conflict: {number} in column {column!r} means {other_name!r} in {other_url}, "
                        f"and {name!r} in {url}. {_REMEDY}"
                    )


def _joint_column(schemas: Schemas, name: str) -> pa.DataType:
    types = {}
    for url, schema in schemas.items():
        indices = schema.get_all_field_indices(name)
        if len(indices) > 1:
            raise DataError(f"{url} has several columns named {name!r}. Rename them, or leave them out with columns=.")
        if not indices:
            other_url = next(url for url, other in schemas.items() if name in other.names)
            raise DataError(f"The schemas conflict: {other_url} has a column {name!r}, and {url} has none. {_REMEDY}")
        types[url] = schema.field(name).type
    joint = pa.null()
    for url, kind in types.items():
        if (joint := _joint_type(joint, kind)) is None:
            other_url = next(url for url, other in types.items() if _joint_type(other, kind) is None)
            raise DataError(
                f"The schemas conflict: column {name!r} is {describe_type(types[other_url])} in {other_url}, and "
                f"{describe_type(kind)} in {url}. {_REMEDY}"
            )
    return joint


def _joint_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Returns a type that holds the values of both, or None if they conflict. The result has no dictionary or view,
    since rows cannot be joined cheaply in those.
    """
    if pa.types.is_null(a):  # values that are all null have no type of their own
        a = b
    elif pa.types.is_null(b):
        b = a
    if a == b and "dictionary<" not in str(a) and "_view" not in str(a):
        return a
    a, b = plain_type(a), plain_type(b)
    if isinstance(a, pa.MapType) and isinstance(b, pa.MapType):
        key, item = _joint_type(a.key_type, b.key_type), _joint_type(a.item_type, b.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if isinstance(a, pa.MapType) or isinstance(b, pa.MapType):
        return None
    if isinstance(a, LIST_TYPES) and isinstance(b, LIST_TYPES):
        return _joint_list(a, b)
    if isinstance(a, pa.StructType) and isinstance(b, pa.StructType):
        return _joint_struct(a, b)
    return (text_type(a) or a) if describe_type(a) == describe_type(b) else None


def _joint_list(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if (item := _joint_type(a.value_type, b.value_type)) is None:
        return None
    if isinstance(a, pa.FixedSizeListType) and isinstance(b, pa.FixedSizeListType):
        return pa.list_(item, a.list_size) if a.list_size == b.list_size else None
    return pa.large_list(item)


def _joint_struct(a: pa.StructType, b: pa.StructType) -> pa.DataType | None:
    """Returns a struct type that holds both, or None. Fields are matched by name, and keep the order of `a`."""
    names, other_names = [field.name for field in a], [field.name for field in b]
    if names != other_names:
        if sorted(names) != sorted(other_names) or len(set(names)) < len(names):
            return None
        b = pa.struct([b.field(name) for name in names])
    fields = [(ours.name, _joint_type(ours.type, theirs.type)) for ours, theirs in zip(a, b, strict=True)]
    return None if any(kind is None for _, kind in fields) else pa.struct(fields)


# Hugging Face features


def decoders_of(schema: Any, features: Mapping[str, Any] | None) -> dict[str, Decoder]:
    """Returns picklable decoders for those of a schema's columns that need one. Features default to its metadata's."""
    features = features_of(schema) if features is None else features
    found = {name: _decoder(features.get(name)) for name in schema.names}
    return {name: decoder for name, decoder in found.items() if decoder}


def features_of(schema: Any) -> Mapping[str, Any]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}
    return features if isinstance(features, dict) else {}


def class_names(feature: Any) -> list[str]:
    """Returns the names of a ClassLabel, or of a list of them. Any other feature has none."""
    if isinstance(feature, list) and len(feature) == 1:
        return class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return names if isinstance(names := feature.get("names"), list) else []
    return class_names(feature.get("feature"))


def _decoder(feature: Any) -> Decoder | None:
    if isinstance(feature, list) and len(feature) == 1:  # a list, as written before datasets 4
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if not isinstance(kind := feature.get("_type"), str):
        fields = {name: decoder for name, inner in feature.items() if (decoder := _decoder(inner))}
        has_media = any(isinstance(decoder, MediaDecoder) for decoder in fields.values())
        return (MediaDecoder if has_media else partial)(_nested, partial(_fields, fields)) if fields else None
    if "feature" in feature:
        return _decoder(feature["feature"])  # every decoder looks into lists
    if kind == "Image" and feature.get("decode", True):
        return MediaDecoder(_nested, partial(_image, feature.get("mode")))
    if kind in ("Image", "Audio", "Video", "Pdf"):
        return MediaDecoder(_nested, NamedFile)
    return partial(_nested, json.loads) if kind == "Json" and feature.get("decode", True) else None


def _nested(decode: Decoder, value: Any) -> Any:
    """Decodes a value, or each value within lists.

    Lists are found in the values, not in the features: an old `Sequence` of structs is a struct of lists.
    """
    if isinstance(value, list):
        return [_nested(decode, item) for item in value]
    return None if value is None else decode(value)


def _fields(decoders: Mapping[str, Decoder], value: dict[str, Any]) -> dict[str, Any]:
    return {name: decoders[name](item) if name in decoders else item for name, item in value.items()}


def _image(mode: str | None, value: dict[str, Any]) -> ImageFile:
    return ImageFile(NamedFile(value).stored(), mode)
