"""Hugging Face features whose values are not what Arrow stores: images and JSON."""

import io
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from feedline._checks import require
from feedline.errors import DataError

Decoder = Callable[[Any], Any]
"""From a row's value as pyarrow gives it, to its value as `datasets` gives it."""


def decoders_of(schema: Any, features: Mapping[str, Any] | None) -> dict[str, Decoder]:
    """Picklable decoders for those of a schema's columns that need one. Features default to its metadata's."""
    features = features_of(schema) if features is None else features
    found = {name: _decoder(features.get(name), name) for name in schema.names}
    return {name: decoder for name, decoder in found.items() if decoder}


def features_of(schema: Any) -> Mapping[str, Any]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}
    return features if isinstance(features, dict) else {}


def class_names(feature: Any) -> list[str]:
    """Those of a ClassLabel, or of a list of them. Empty for any other feature."""
    if isinstance(feature, list) and len(feature) == 1:
        return class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return names if isinstance(names := feature.get("names"), list) else []
    return class_names(feature.get("feature"))


def _decoder(feature: Any, column: str) -> Decoder | None:
    if isinstance(feature, list) and len(feature) == 1:  # a list, as written before datasets 4
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if not isinstance(kind := feature.get("_type"), str):
        fields = {name: decoder for name, inner in feature.items() if (decoder := _decoder(inner, column))}
        return partial(_nested, partial(_fields, fields)) if fields else None
    if "feature" in feature:
        return _decoder(feature["feature"], column)  # every decoder looks into lists
    if kind == "Image" and feature.get("decode", True):
        require("PIL.Image", "images", f"Reading the image column {column!r}")
        return partial(_nested, partial(_image, feature.get("mode")))
    return partial(_nested, json.loads) if kind == "Json" and feature.get("decode", True) else None


def _nested(decode: Decoder, value: Any) -> Any:
    """Lists are found in the values, not in the features: an old `Sequence` of structs is a struct of lists."""
    if isinstance(value, list):
        return [_nested(decode, item) for item in value]
    return None if value is None else decode(value)


def _fields(decoders: Mapping[str, Decoder], value: dict[str, Any]) -> dict[str, Any]:
    return {name: decoders[name](item) if name in decoders else item for name, item in value.items()}


def _image(mode: str | None, value: dict[str, Any]) -> Any:
    from PIL import ExifTags, Image, ImageOps

    data = value["bytes"]
    image: Image.Image = Image.open(io.BytesIO(_image_file(value["path"]) if data is None else data))
    image.load()  # now, while damage can still be traced to its file and row
    if image.getexif().get(ExifTags.Base.Orientation) is not None:
        image = ImageOps.exif_transpose(image)
    return image.convert(mode) if mode and mode != image.mode else image


def _image_file(path: str | None) -> bytes:
    if path is None:
        raise ValueError("the image has neither bytes nor a path")
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise DataError(
            f"Cannot read the image {path}, which the dataset names but does not hold: {error.strerror}. "
            "Saving the dataset with save_to_disk where that file exists embeds its images."
        ) from error
