"""The places that hold files: a local disk, object stores through obstore, and any other URL through fsspec."""

from collections.abc import Mapping
from typing import Any

from feedline.storage.stores.base import Location

_OBSTORE_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "azure", "abfs", "abfss", "http", "https")


def connect(url: str, options: Mapping[str, Any]) -> Location:
    """Returns the location that a URL names, without making any request."""
    if url.partition("://")[0].lower() in _OBSTORE_SCHEMES:
        from feedline.storage.stores.cloud import connect_cloud

        return connect_cloud(url, dict(options))
    if url.startswith("hf://datasets/") and "::" not in url:
        from feedline.storage.stores.hub import connect_hub

        return connect_hub(url, dict(options))
    from feedline.storage.stores.fsspec import connect_fsspec

    return connect_fsspec(url, dict(options))
