"""A location, as Lance's own client must be told of it."""

import json
import os
from typing import Any

from feedline.errors import ConfigError
from feedline.storage.remote.cloud import CloudStore
from feedline.storage.store import Location

_SCHEMES = {"s3a": "s3", "azure": "az"}
_AZURE_STORAGE = ("account_name", "account_key", "sas_key", "endpoint", "token")
_NO_KEYS = {"aws_access_key_id": "anonymous", "aws_secret_access_key": "anonymous"}


def uri_and_settings(location: Location) -> tuple[str, str]:
    """The settings are JSON, and hold the credentials that are current now."""
    store = location.store
    if store.is_local:
        return location.path, "{}"
    if not isinstance(store, CloudStore) or store.kind == "http":
        raise ConfigError(f"Lance reads local folders, S3, Google Cloud Storage and Azure, but not {location.url}.")
    kind, root, config, client = json.loads(store.current_settings())
    scheme, _, bucket = root.partition("://")
    options = {"s3": _for_s3, "gs": _for_google, "az": _for_azure}[kind](config)
    options |= {**client, "client_max_retries": 0}  # retries are ours, which can be cancelled and renew credentials
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in options.items()}
    return f"{_SCHEMES.get(scheme, scheme)}://{bucket}/{location.path}", json.dumps(texts)


def _for_s3(config: dict[str, Any]) -> dict[str, Any]:
    """Only full names override the environment. Without a region or keys, Lance would ask the instance for them."""
    options = {f"aws_{name}": value for name, value in config.items()}
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if region or "endpoint" in config:
        options.setdefault("aws_region", region or "us-east-1")
    is_unsigned = str(config.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))).lower() in ("1", "true")
    return {**_NO_KEYS, **options, "aws_skip_signature": True} if is_unsigned else options


def _for_google(config: dict[str, Any]) -> dict[str, Any]:
    return {"google_storage_token" if name == "bearer_token" else f"google_{name}": config[name] for name in config}


def _for_azure(config: dict[str, Any]) -> dict[str, Any]:
    return {f"azure_storage_{name}" if name in _AZURE_STORAGE else name: value for name, value in config.items()}
