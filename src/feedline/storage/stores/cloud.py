"""What S3, Google Cloud Storage, Azure and HTTP share: their options, and the requests that obstore makes for them.

The calls into obstore take and yield plain data, so that a helper process can make them.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from feedline.errors import ConfigError
from feedline.order.keys import digest
from feedline.storage.faults import (
    Denied,
    FileFault,
    Garbled,
    Missing,
    NoRanges,
    NoToken,
    Unreachable,
    Unsupported,
    Untrusted,
    WrongRegion,
)
from feedline.storage.processes import Environment, fork_safe
from feedline.storage.stores.base import CHUNK, Listing, Span, Stat, key_of_path, unversioned, without_hidden
from feedline.storage.stores.credentials import Credentials, Provider
from feedline.storage.stores.remote import RemoteStore, pop_seconds, scrubbed

_ALIASES = {"anon": "skip_signature", "anonymous": "skip_signature", "endpoint_url": "endpoint"}
_PREFIX = re.compile("^(aws|azure_storage|azure|google)_")  # obstore takes its settings with or without
_ON, _OFF = ("1", "true", "on", "yes", "y"), ("0", "false", "off", "no", "n")
_CHUNKS_AFTER_CUTS = (128 << 10, 0)  # obstore drops the chunk that it was filling, so large ones may never arrive

_STATUS = re.compile(r"status code: (\d{3})([ \w]*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_BAD_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)|invalid peer certificate: (\w+)")
_CONNECTION_FAILED = re.compile(r"(?<!Generic )HTTP error: ")  # "Generic HTTP error" begins any of a web server's
_TRANSIENT = ("RequestTimeout", "InternalError", "SlowDown")
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_OTHER_REGION = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")  # HEAD gets no code


class CloudStore(RemoteStore):
    """A bucket, a container or an HTTP server. `root` is its URL for obstore, and `shown` the one for messages."""

    kind: ClassVar[str]
    aliases: ClassVar[Mapping[str, str]] = {}  # for the names that users know from other libraries
    refused: ClassVar[Mapping[str, str]] = {}  # such names with no equal here, and what to use instead
    credential_names: ClassVar[Mapping[str, str]] = {}  # for a provider's fields, where the settings' names differ

    def __init__(self, root: str, shown: str, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._root, self._shown = root, shown
        self._timeout = pop_seconds(options, "timeout", 30)
        given = {name: _plain(value) for name, value in pop_section(options, "client_options").items()}
        options = {**pop_section(options, "client_kwargs"), **options}
        self._config = {self._canonical(name): _plain(value) for name, value in options.items() if value is not None}
        # A stall is a pause between bytes. The whole request may take as long as a large shard needs.
        stall = in_milliseconds(self._timeout)
        self._client: dict[str, Any] = {"read_timeout": stall, "connect_timeout": stall, "timeout": "24h"}
        if not re.fullmatch(r"https?://[^\s/]+\S*", str(self._config.get("endpoint", "https://default"))):
            raise ConfigError("The endpoint must be a URL that begins with https:// or http://.")
        if str(self._config.get("skip_signature", False)).lower() not in (*_ON, *_OFF):
            raise ConfigError("storage_options['anonymous'] must be True or False.")
        if not callable(provider := self._config.pop("credential_provider", None)) and provider is not None:
            raise ConfigError("credential_provider must be a function that returns credentials for an object store.")
        provider = self._resolve(provider)
        self._credentials = Credentials(provider, self.credential_names, shown) if provider else None
        self._ca_bundle = self._apply_verify(self._config.pop("verify", True))
        self._client |= given
        endpoint = str(self._config.get("endpoint") or self._config.get("base_url") or "")
        if root.startswith("http://") or endpoint.startswith("http://"):
            self._client["allow_http"] = True
        account = self._config.get("account_name", False)
        self._identity = digest(json.dumps([root, endpoint, account, given.get("default_headers")]))
        self._check()

    def _canonical(self, given: str) -> str:
        """Returns the one name by which we know a setting, so that none that tells two stores apart escapes the cache's
        keys.
        """
        name = _PREFIX.sub("", str(given).lower())
        if name in self.refused:
            raise ConfigError(f"feedline has no storage option {given!r}. Use {self.refused[name]}.")
        return self.aliases.get(name) or _ALIASES.get(name, name)

    def _resolve(self, provider: Provider | None) -> Provider | None:
        """Completes the settings from the environment, and returns the provider of credentials, if one is needed."""
        return provider

    def _apply_verify(self, verify: Any) -> str | None:
        """Sets which certificates are trusted, and returns the path of their bundle if there is one."""
        if isinstance(verify, bool):
            self._client |= {} if verify else {"allow_invalid_certificates": True}
            return None
        try:
            path = Path(verify).expanduser().absolute()
            self._client["root_certificate"] = path.read_text(errors="replace")
        except (OSError, TypeError) as error:
            raise ConfigError(f"The CA bundle cannot be read: {error}. Pass a PEM file's path as 'verify'.") from None
        return str(path)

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
        return f"{self._shown}/{key_of_path(path)}".rstrip("/")

    def key(self, path: str) -> str:
        return f"{self.url(path)} at {self._identity}"

    def stat(self, path: str) -> Stat:
        (found,) = self._call("head", path)
        return Stat(*found)

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        replies = self._call("get", path, span, CHUNK)
        found = next(replies)
        return found, self._resuming(path, found, span or (0, found.size), replies)

    def _resuming(self, path: str, found: Stat, span: Span, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yields a download's chunks. When it is cut off, the rest of the same version is requested."""
        start, stop = span[0], min(span[1], found.size)
        chunk_sizes = list(_CHUNKS_AFTER_CUTS)

        def request_rest() -> tuple[bytes, Iterator[bytes]]:
            replies = self._call("get", path, (start, stop), chunk_sizes[0])
            if (now := next(replies)).size != found.size or not now.has_tag(found.tag):
                raise Garbled(self.url(path), "it was replaced during the download")
            try:
                return next(replies, b""), replies
            except Unreachable:
                del chunk_sizes[:-1]
                raise

        while True:
            try:
                for chunk in chunks:
                    start += len(chunk)
                    yield chunk
                return
            except Unreachable:
                if start == stop:
                    return
                if not (found.is_versioned and self.serves_ranges):  # the rest could be of another version
                    raise
            first, chunks = self.with_retries(request_rest)
            start += len(first)
            yield first

    def modified_at(self, found: Stat) -> float:
        words = found.tag.rsplit(" ", 2)
        return float(words[1]) if len(words) == 3 else 0.0

    def children(self, path: str) -> list[str]:
        ((folders, files),) = self._call("children", path)
        names = [f"{posixpath.basename(folder)}/" for folder in folders]
        return names + [posixpath.basename(file) for file in files if file != path]  # less a console's marker

    def files(self, path: str) -> Listing:
        (found,) = self._call("files", path)
        relative = ((name[len(path) :].lstrip("/"), size, tag) for name, size, tag in found)
        return without_hidden(file for file in relative if file[0])

    def put(self, path: str, contents: bytes, replaces: bool) -> bool:
        """Writes an object, and returns True. Unless it `replaces` one that exists, it returns False then."""
        (is_written,) = self._call("put", path, contents, "overwrite" if replaces else "create")
        return bool(is_written)

    def upload(self, path: str, file: str) -> None:
        (_,) = self._call("put", path, Path(file), "overwrite")

    def delete(self, path: str) -> None:
        with contextlib.suppress(Missing):
            (_,) = self._call("delete", path)

    def _call(self, request: str, path: str, *args: Any) -> Iterator[Any]:
        """Makes one of the `_REQUESTS`, and yields its replies."""
        url, settings = self.url(path), self.current_settings()
        changes = self._overruled(json.loads(settings)[2])
        return fork_safe("obstore", url, call_obstore, settings, url, request, path, *args, environment=changes)

    def current_settings(self) -> str:
        """Returns all that a client needs, with the credentials of the moment: [kind, root, config, client options] as
        JSON.
        """
        return self._settings(self._credentials.current() if self._credentials else {})

    def library_environment(self) -> Environment:
        """Returns the changes to the environment that Lance and deltalake need, to do just as the settings say."""
        trusted = (("SSL_CERT_FILE", self._ca_bundle),) if self._ca_bundle else ()  # they have no setting for it
        return (*self._overruled(json.loads(self.current_settings())[2]), *trusted)

    def _overruled(self, config: Mapping[str, Any]) -> Environment:
        """Returns the variables that a client must not see, since it would put them before the settings."""
        return ()

    def _settings(self, credentials: dict[str, str]) -> str:
        return json.dumps([self.kind, self._root, {**self._config, **credentials}, self._client])

    def _mend(self, refusal: Denied) -> bool:
        return self._credentials is not None and self._credentials.replace_refused()


def pop_section(options: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := options.pop(name, None), Mapping | None):
        raise ConfigError(f"storage_options[{name!r}] must be a dict.")
    return dict(section or {})


def is_on(setting: Any) -> bool:
    """Returns whether a setting is true, as a bool or as text."""
    return str(setting).lower() in _ON


def in_milliseconds(seconds: float) -> str:
    return f"{round(seconds * 1000) or 1}ms"


def unset(*names: str) -> Environment:
    """Returns the changes that remove those of some variables that are set."""
    return tuple((name, None) for name in names if name in os.environ)


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return in_milliseconds(value.total_seconds())
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    return value.strip() if isinstance(value, str) else value  # keys read from files end in a newline


# The calls into obstore


def call_obstore(settings: str, shown: str, request: str, *args: Any) -> Iterator[Any]:
    """Makes one of the `_REQUESTS`, and yields its replies. Its errors become faults that name `shown`."""
    try:
        yield from _REQUESTS[request](_build_store(settings), *args)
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


def _get(store: Any, path: str, span: Span | None, chunk_size: int) -> Iterator[Stat | bytes]:
    """Yields the file's Stat, and then its chunks."""
    result = store.get(path, options={"range": span} if span else {})
    yield _stat(result.meta)
    yield from result.stream(chunk_size)


def _children(store: Any, path: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the paths of the folders, and those of the files, that lie directly in a folder."""
    found = store.list_with_delimiter(path or None)
    yield [prefix.rstrip("/") for prefix in found["common_prefixes"]], [meta["path"] for meta in found["objects"]]


def _files(store: Any, path: str) -> Iterator[Listing]:
    yield [(meta["path"], *_stat(meta)) for meta in store.list(path or None).collect()]


def _put(store: Any, path: str, contents: bytes | Path, mode: str) -> Iterator[bool]:
    from obstore.exceptions import AlreadyExistsError

    try:
        store.put(path, contents, mode=mode)
    except AlreadyExistsError:
        yield False
    else:
        yield True


def _delete(store: Any, path: str) -> Iterator[None]:
    yield store.delete(path)


_REQUESTS: dict[str, Callable[..., Iterator[Any]]] = {
    "head": _head,
    "get": _get,
    "children": _children,
    "files": _files,
    "put": _put,
    "delete": _delete,
}


def _build_store(settings: str) -> Any:
    """Returns obstore's client for some settings. It is kept only while the environment is the same."""
    variables = tuple(map(os.environ.get, ("AWS_SESSION_TOKEN", "AWS_TOKEN", "AWS_ENDPOINT_URL_S3")))
    return _store_for(settings, variables)


@functools.lru_cache(64)
def _store_for(settings: str, variables: tuple[str | None, ...]) -> Any:
    from obstore import store

    kind, root, config, client = json.loads(settings)
    # Retries are ours, since obstore's cannot be cancelled and do not renew credentials.
    common: Any = {"client_options": client, "retry_config": {"max_retries": 0, "retry_timeout": timedelta(0)}}
    if kind == "http":
        return store.HTTPStore.from_url(root, **common)
    return store.from_url(root, config=config, **common)


def _stat(meta: Any) -> Stat:
    return stat_of(meta["size"], meta["e_tag"], meta["last_modified"].timestamp(), meta["version"])


def stat_of(size: int, etag: str | None, modified: float, version: str | None = None) -> Stat:
    return Stat(size, f"{etag} {modified} {version}") if etag or modified else unversioned(size)


# Errors


def fault_of(error: Exception, shown: str, settings: str) -> FileFault:
    """Turns an error of obstore's into a fault that holds no secret."""
    text, _, details = str(error).partition("\n\nDebug source")
    if certificate := _BAD_CERTIFICATE.search(str(error)):
        return Untrusted(shown, f"the server's certificate is not valid ({certificate[1] or certificate[2]})")
    if "redirect without LOCATION" in text:
        return WrongRegion(shown, "the store answered that the bucket is in another region")
    if status := _STATUS.search(text):
        fault = fault_of_status(shown, int(status[1]), status[2], found[1] if (found := _CODE.search(text)) else "")
        if "token request" in text and not isinstance(fault, Unreachable):  # so a 404 says nothing of the file
            fault = Denied(shown, f"the service that gives credentials answered {status[1]}")
            fault.remedy = "Check the credentials, or for public data pass storage_options={'anonymous': True}."
        return fault
    if "Range request not supported" in text or "non-partial response" in text:
        return NoRanges(shown, "the server does not serve byte ranges")
    if "InvalidContentType" in details:
        return Denied(shown, "the server does not speak TLS, so its URL must begin with http://")
    if "TooManyRedirects" in details:
        return Denied(shown, "the server redirects without end")
    if _CONNECTION_FAILED.search(text) and "builder error" not in text:
        if "token request" in text:
            return NoToken(shown, "the service that gives credentials did not answer")
        is_unknown = "dns error" in details
        cause = "the server's name was not found" if is_unknown else "the connection failed, stalled or was cut off"
        return Unreachable(shown, cause)
    kind = Unsupported if type(error).__name__ == "InvalidPathError" or "header" in text.lower() else Denied
    return kind(shown, scrubbed(text, json.loads(settings)[2:]))


def fault_of_status(shown: str, status: int, phrase: str, code: str = "") -> FileFault:
    """Returns the fault that an HTTP status stands for. `code` is the store's own name for the error."""
    reason = f"the store answered {status} {phrase.strip()}".strip() + (f" ({code})" if code else "")
    if status == 404:
        return Missing(shown, f"the file is missing: {reason}")
    if status in (401, 403) or code in _BAD_CREDENTIALS:
        return Denied(shown, reason)
    if status in (408, 429) or (status >= 500 and status not in (501, 505)) or code in _TRANSIENT:
        return Unreachable(shown, reason)
    if status == 400 and code in _OTHER_REGION:
        return WrongRegion(shown, reason)
    return FileFault(shown, reason) if status == 416 else Denied(shown, reason)
