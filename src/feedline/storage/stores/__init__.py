"""The places that hold files: a local disk, object stores through obstore, and any other URL through fsspec."""

import re
from collections.abc import Mapping
from typing import Any

from feedline._checks import require
from feedline.errors import ConfigError
from feedline.storage.stores.base import Location, path_of_key

_S3, _GOOGLE, _AZURE, _HTTP = ("s3", "s3a"), ("gs", "gcs"), ("az", "azure", "abfs", "abfss"), ("http", "https")


def connect(url: str, options: Mapping[str, Any]) -> Location:
    """Returns the location that a URL names, without making any request."""
    if url.partition("://")[0].lower() in (*_S3, *_GOOGLE, *_AZURE, *_HTTP):
        return _connect_cloud(url, dict(options))
    if url.startswith("hf://datasets/") and "::" not in url:
        from feedline.storage.stores.hub import connect_hub

        return connect_hub(url, dict(options))
    from feedline.storage.stores.fsspec import connect_fsspec

    return connect_fsspec(url, dict(options))


def _connect_cloud(url: str, options: dict[str, Any]) -> Location:
    from feedline.storage.stores import azure, google, http, s3

    scheme, _, rest = url.partition("://")
    require("obstore", "s3" if (scheme := scheme.lower()) in _S3 else "cloud", f"Reading {scheme}:// URLs")
    if scheme in _HTTP:
        return http.connect_http(url, options)
    bucket, _, key = rest.partition("/")
    if ":" in bucket or (scheme not in _AZURE and "@" in bucket) or re.search(r"\?[\w-]+=", rest):
        raise ConfigError(f"A {scheme}:// URL cannot hold credentials. Pass them in storage_options.")
    shown, key = f"{scheme}://{bucket}", key.strip("/")
    if scheme in _S3:
        return Location(s3.S3Store(shown, shown, options), path_of_key(key))
    path = re.sub("/+", "/", key)
    if scheme in _GOOGLE:
        return Location(google.GoogleStore(f"gs://{bucket}", shown, options), path)
    return Location(azure.AzureStore(shown, shown, options), path)
