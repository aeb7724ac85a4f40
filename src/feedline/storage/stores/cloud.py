"""S3, Google Cloud Storage, Azure and HTTP, through obstore.

Credentials that expire are renewed here, and given to obstore as plain settings. The calls into obstore take and yield
plain data, so that a forked child can have its helper process make them.
"""

from __future__ import annotations

import base64
import functools
import json
import os
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

from feedline._checks import require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.order.keys import digest
from feedline.storage.faults import Denied, FileFault, Missing, NoRanges, Unreachable
from feedline.storage.processes import fork_safe
from feedline.storage.stores.base import CHUNK, Listing, Location, Span, Stat, unversioned, without_hidden
from feedline.storage.stores.remote import RemoteStore, pop_seconds, scrubbed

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

Provider = Callable[[], Mapping[str, Any]]

_SETTING_NAMES = {  # obstore's credential fields, where its settings have other names
    "s3": {"token": "session_token"},
    "gs": {"token": "bearer_token"},
    "az": {"access_key": "account_key", "sas_token": "sas_key"},
}
_LONGEST_MARGIN = 300.0
_ASK_BOTOCORE_EVERY = 30.0  # it renews them itself, well before they expire

_STATUS = re.compile(r"status code: ((\d{3})[ \w]*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_TRANSIENT = ("RequestTimeout", "InternalError", "SlowDown")
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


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
    """Returns the location of an HTTP URL.

    A login or a query in the URL is sent with every request, and shown in no message.
    """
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
    """A bucket, a container or an HTTP server.

    `kind` is "s3", "gs", "az" or "http". `root` is the URL for obstore, and `shown` the one for messages.
    """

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
        """Returns the credentials if they have to be renewed, and otherwise None. A provider's own settings become
        defaults for ours.
        """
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
        """Raises a ConfigError if obstore refuses the settings.

        Building a store makes no request, and is safe after a fork.
        """
        try:
            _build_store(self._settings({}))
            return
        except Exception as error:
            reason = scrubbed(str(error).partition("\n")[0], [self._config, self._client])
        raise ConfigError(f"The storage_options for {self._shown} cannot be used: {reason}")

    def url(self, path: str) -> str:
        return f"{self._shown}/{path}".rstrip("/")

    def key(self, path: str) -> str:
        return f"{self.url(path)} at {self._identity}"

    def stat(self, path: str) -> Stat:
        (found,) = self._call(_head, path)
        return Stat(*found)

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        replies = self._call(_get, path, span)
        return next(replies), replies

    def modified_at(self, found: Stat) -> float:
        words = found.tag.rsplit(" ", 2)
        return float(words[1]) if len(words) == 3 else 0.0

    def children(self, path: str) -> list[str]:
        if self.kind == "http":
            return []
        (names,) = self._call(_children, path)
        return list(names)

    def files(self, path: str) -> Listing:
        if self.kind == "http":
            return []
        (found,) = self._call(_files, path)
        relative = ((name[len(path) :].lstrip("/"), size, tag) for name, size, tag in found)
        return without_hidden(file for file in relative if file[0])

    def _call(self, request: Callable[..., Iterator[Any]], path: str, *args: Any) -> Iterator[Any]:
        url = self.url(path)
        return fork_safe("obstore", url, _call_obstore, self.current_settings(), url, request, path, *args)

    def current_settings(self) -> str:
        """Returns all that a client needs, with the credentials of the moment: [kind, root, config, client options] as
        JSON.
        """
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
    """Returns the one name by which we know a setting, so that none that tells two stores apart escapes the cache's
    keys.
    """
    name = _PREFIX.sub("", str(name).lower())
    return _ALIASES.get(name, name)


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{round(value.total_seconds() * 1000)}ms"
    return value.strip() if isinstance(value, str) else value  # keys read from files end in a newline


# Credentials that expire


class Credentials:
    """The credentials that a provider gives, renewed before they expire."""

    def __init__(self, kind: str, provider: Provider, url: str) -> None:
        self._kind, self._provider, self._url = kind, provider, url
        self._settings: dict[str, str] = {}
        self._renew_at = 0.0
        self._used = threading.local()
        self._lock = ProcessLock()

    def current(self) -> dict[str, str]:
        with self._lock:
            if time.time() >= self._renew_at:
                self._renew()
            self._used.settings = self._settings
            return self._settings

    def replace_refused(self) -> bool:
        """Renews the credentials after a refusal, and returns whether they differ from those that this thread used."""
        with self._lock:
            refused = getattr(self._used, "settings", None)
            if refused == self._settings:
                if isinstance(self._provider, AwsProfile):
                    self._provider.reload()
                self._renew()
            return refused != self._settings

    def _renew(self) -> None:
        try:
            found = dict(self._provider())
        except Exception as error:  # its message may hold a secret
            raise Denied(self._url, f"getting credentials failed with {type(error).__name__}") from None
        expiry, now = found.pop("expires_at", None), time.time()
        if not isinstance(expiry, datetime | None) or not all(isinstance(v, str | None) for v in found.values()):
            raise ConfigError("credential_provider must return strings, and a datetime or None as 'expires_at'.")
        if isinstance(self._provider, AwsProfile):
            self._renew_at = now + _ASK_BOTOCORE_EVERY
        else:
            life = expiry.timestamp() - now if expiry else float("inf")
            self._renew_at = now + life - min(life / 2, _LONGEST_MARGIN)
        names = _SETTING_NAMES[self._kind]
        self._settings = {names.get(name, name): value.strip() for name, value in found.items() if value is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self._kind, self._provider, self._url)


class AwsProfile:
    """Provides the credentials of an AWS profile, with its SSO, roles and processes, which obstore does not know."""

    def __init__(self, name: str | None) -> None:
        require("botocore.session", "s3", "An AWS profile")
        import botocore.exceptions

        self._name = name
        try:
            self.reload()
            scoped = self._session.get_scoped_config()
        except botocore.exceptions.BotoCoreError as error:
            raise ConfigError(f"The AWS profile cannot be used: {error}.") from None
        found = {"region": scoped.get("region"), "endpoint": scoped.get("endpoint_url")}
        self.config = {name: value for name, value in found.items() if value}

    @staticmethod
    def is_configured() -> bool:
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            return False
        files = ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), ("AWS_CONFIG_FILE", "~/.aws/config")
        paths = (os.path.expanduser(os.environ.get(variable, usual)) for variable, usual in files)
        return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, paths))

    def reload(self) -> None:
        """Reads the files again, in case another program has rotated the keys in them."""
        import botocore.session

        self._session = botocore.session.Session(profile=self._name)

    def __call__(self) -> dict[str, Any]:
        found = self._session.get_credentials().get_frozen_credentials()
        return {"access_key_id": found.access_key, "secret_access_key": found.secret_key, "token": found.token}

    def __reduce__(self) -> tuple[Any, ...]:
        return AwsProfile, (self._name,)


# The calls into obstore


def _call_obstore(settings: str, shown: str, request: Callable[..., Iterator[Any]], *args: Any) -> Iterator[Any]:
    """Makes one of the four requests below, and yields its replies. Its errors become faults that name `shown`."""
    try:
        yield from request(_build_store(settings), *args)
        return
    except Exception as error:
        fault = fault_of(error, shown, settings)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        fault = Denied(shown, "obstore cannot form a request from its settings")
    raise fault  # out here it has no context: obstore's own error quotes URLs and response bodies


def _head(store: Any, path: str) -> Iterator[Stat]:
    yield _stat(store.head(path))


def _get(store: Any, path: str, span: Span | None) -> Iterator[Stat | bytes]:
    """Yields the file's Stat, and then its chunks."""
    result = store.get(path, options={"range": span} if span else {})
    yield _stat(result.meta)
    yield from result.stream(CHUNK)


def _children(store: Any, path: str) -> Iterator[list[str]]:
    found = store.list_with_delimiter(path or None)
    folders = [f"{posixpath.basename(prefix.rstrip('/'))}/" for prefix in found["common_prefixes"]]
    _files = [meta["path"] for meta in found["objects"] if meta["path"] != path]  # a console's marker of the folder
    yield folders + list(map(posixpath.basename, _files))


def _files(store: Any, path: str) -> Iterator[Listing]:
    yield [(meta["path"], *_stat(meta)) for meta in store.list(path or None).collect()]


@functools.lru_cache(64)
def _build_store(settings: str) -> Any:
    """Returns obstore's client for some settings.

    Retries are ours, since obstore's cannot be cancelled and do not renew credentials.
    """
    from obstore import store

    kind, root, config, client = json.loads(settings)
    common: Any = {"client_options": client, "retry_config": {"max_retries": 0, "retry_timeout": timedelta(0)}}
    if kind == "http":
        return store.HTTPStore.from_url(root, **common)
    return store.from_url(root, config=config, **common)


def _stat(meta: Any) -> Stat:
    modified = meta["last_modified"].timestamp()
    if not meta["e_tag"] and not modified:
        return unversioned(meta["size"])
    return Stat(meta["size"], f"{meta['e_tag']} {modified} {meta['version']}")


def fault_of(error: Exception, shown: str, settings: str) -> FileFault:
    text = str(error).partition("\n\nDebug source")[0]
    if status := _STATUS.search(text):
        number, code = int(status[2]), (found[1] if (found := _CODE.search(text)) else "")
        reason = f"the store answered {status[1].strip()}" + (f" ({code})" if code else "")
        if number == 404:
            return Missing(shown, f"the file is missing: {reason}")
        if number in (401, 403) or code in _BAD_CREDENTIALS:
            return Denied(shown, reason)
        if number in (408, 429) or (number >= 500 and number != 501) or code in _TRANSIENT:
            return Unreachable(shown, reason)
        return FileFault(shown, reason) if number == 416 else Denied(shown, reason)
    if "Range request not supported" in text or "non-partial response" in text:
        return NoRanges(shown, "the server does not serve byte ranges")
    if "HTTP error: " in text and "builder error" not in text:
        return Unreachable(shown, "the connection failed, stalled or was cut off")
    return Denied(shown, scrubbed(text, json.loads(settings)[2:]))
