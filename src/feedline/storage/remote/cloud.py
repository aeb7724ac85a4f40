"""S3, Google Cloud Storage, Azure and HTTP."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

from feedline._checks import require
from feedline.errors import ConfigError
from feedline.order.keys import digest
from feedline.storage.relay import fork_safe
from feedline.storage.remote import client
from feedline.storage.remote.credentials import AwsProfile, Credentials
from feedline.storage.remote.retries import RemoteStore, pop_seconds
from feedline.storage.remote.secrets import scrubbed
from feedline.storage.store import Listing, Location, Span, Stat, is_hidden

_KINDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "http"}
_ALIASES = {  # the names that users know from s3fs and boto3
    "anon": "skip_signature",
    "anonymous": "skip_signature",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "region_name": "region",
}
_PREFIX = re.compile("^(aws|azure_storage|azure|google)_")  # obstore takes its settings with or without
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}


def connect_cloud(url: str, options: dict[str, Any]) -> Location:
    scheme, _, rest = url.partition("://")
    kind = _KINDS.get(scheme := scheme.lower(), "az")
    require("obstore", "s3" if kind == "s3" else "cloud", f"Reading {scheme}:// URLs")
    if kind == "http":
        return _connect_http(url, scheme, options)
    bucket, _, path = rest.partition("/")
    if ":" in bucket or (kind != "az" and "@" in bucket) or re.search(r"\?[\w-]+=", rest):
        raise ConfigError(f"A {scheme}:// URL cannot hold credentials. Pass them in storage_options.")
    root = f"{'gs' if kind == 'gs' else scheme}://{bucket}"
    return Location(CloudStore(kind, root, f"{scheme}://{bucket}", options), path.strip("/"))


def _connect_http(url: str, scheme: str, options: dict[str, Any]) -> Location:
    """A login or a query in the URL is sent with every request, and shown in no message."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # reading it checks it
    except ValueError:
        raise ConfigError(f"The {scheme}:// URL is not valid. Percent-encode any / in a password.") from None
    shown, headers = f"{scheme}://{parts.netloc.rpartition('@')[2]}", _pop_section(options, "headers")
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    options["client_options"] = {"default_headers": headers, **_pop_section(options, "client_options")}
    root = f"{shown}/?{parts.query}" if parts.query else shown
    return Location(CloudStore("http", root, shown, options), unquote(parts.path).strip("/"))


class CloudStore(RemoteStore):
    """`kind` is "s3", "gs", "az" or "http". `root` is the URL for obstore, and `shown` the one for messages."""

    def __init__(self, kind: str, root: str, shown: str, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.kind, self._root, self._shown = kind, root, shown
        stall = f"{round(pop_seconds(options, 'timeout', 30) * 1000) or 1}ms"
        given = {name: _plain(value) for name, value in _pop_section(options, "client_options").items()}
        options = {**_pop_section(options, "client_kwargs"), **options}
        self._config = {_canonical(name): _plain(value) for name, value in options.items() if value is not None}
        if kind == "s3" and "token" in self._config:
            self._config["session_token"] = self._config.pop("token")
        variables = (os.environ.get(name) for name in _ENDPOINT_VARIABLES.get(kind, ()))
        if default_endpoint := next(filter(None, variables), None):
            self._config.setdefault("endpoint", default_endpoint)
        self._credentials = self._find_credentials()
        if kind == "gs" and "endpoint" in self._config:
            self._config["base_url"] = self._config.pop("endpoint")
        elif kind == "http" and self._config:
            raise ConfigError(f"An HTTP URL has no storage option {next(iter(self._config))!r}.")
        endpoint = str(self._config.get("endpoint") or self._config.get("base_url") or "")
        if endpoint and not re.fullmatch(r"https?://[^\s/]+\S*", endpoint):
            raise ConfigError("The endpoint must be a URL that begins with https:// or http://.")
        # A stall is a pause between bytes. The whole request may take as long as a large shard needs.
        self._client = {"read_timeout": stall, "connect_timeout": stall, "timeout": "24h", **given}
        if root.startswith("http://") or endpoint.startswith("http://"):
            self._client["allow_http"] = True
        account = self._config.get("account_name") or (kind == "az" and os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"))
        self._identity = digest(json.dumps([root, endpoint, account, given.get("default_headers")]))
        self._check()

    def _find_credentials(self) -> Credentials | None:
        """None unless they have to be renewed. A provider's own settings become defaults for ours."""
        config = self._config
        provider, profile = config.pop("credential_provider", None), config.pop("profile", None)
        unsigned = config.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        needs_aws_keys = self.kind == "s3" and not (provider or unsigned or "access_key_id" in config)
        if needs_aws_keys and (profile or AwsProfile.is_configured()):
            provider = AwsProfile(profile)
        if provider is None:
            return None
        if not callable(provider) or self.kind == "http":
            raise ConfigError("credential_provider must be a function that returns credentials for an object store.")
        defaults = dict(getattr(provider, "config", {}))
        if os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
            defaults.pop("region", None)
        self._config = {**defaults, **config}
        return Credentials(self.kind, provider, self._shown)

    def _check(self) -> None:
        """Building a store makes no request, and is safe after a fork."""
        try:
            client.build(self._settings({}))
            return
        except Exception as error:
            reason = scrubbed(str(error).partition("\n")[0], [self._config, self._client])
        raise ConfigError(f"The storage_options for {self._shown} cannot be used: {reason}")

    def url(self, path: str) -> str:
        return f"{self._shown}/{path}".rstrip("/")

    def key(self, path: str) -> str:
        return f"{self.url(path)} at {self._identity}"

    def stat(self, path: str) -> Stat:
        (found,) = self._call(client.head, path)
        return Stat(*found)

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        replies = self._call(client.get, path, span)
        return next(replies), replies

    def children(self, path: str) -> list[str]:
        if self.kind == "http":
            return []
        (names,) = self._call(client.children, path)
        return list(names)

    def files(self, path: str) -> Listing:
        if self.kind == "http":
            return []
        (found,) = self._call(client.files, path)
        relative = ((name[len(path) :].lstrip("/"), size, tag) for name, size, tag in found)
        return [file for file in relative if file[0] and not is_hidden(file[0])]

    def _call(self, request: Callable[..., Iterator[Any]], path: str, *args: Any) -> Iterator[Any]:
        url = self.url(path)
        return fork_safe("obstore", url, client.call, self.current_settings(), url, request, path, *args)

    def current_settings(self) -> str:
        """All that a client needs, with the credentials of the moment: [kind, root, config, client options] as JSON."""
        return self._settings(self._credentials.current() if self._credentials else {})

    def _settings(self, credentials: dict[str, str]) -> str:
        return json.dumps([self.kind, self._root, {**self._config, **credentials}, self._client])

    def _has_new_credentials(self) -> bool:
        return self._credentials is not None and self._credentials.replace_refused()


def _pop_section(options: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := options.pop(name, None), Mapping | None):
        raise ConfigError(f"storage_options[{name!r}] must be a dict.")
    return dict(section or {})


def _canonical(name: str) -> str:
    """One name for each setting, so that none that tells two stores apart escapes the cache's keys."""
    name = _PREFIX.sub("", str(name).lower())
    return _ALIASES.get(name, name)


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{round(value.total_seconds() * 1000)}ms"
    return value.strip() if isinstance(value, str) else value  # keys read from files end in a newline
