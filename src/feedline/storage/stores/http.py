"""Files on a web server, which may refuse HEAD, send no length, or serve no byte ranges.

urllib, which accepts any reply, finds out what a server does. obstore, which needs no GIL, then makes the downloads
that it can. A file that is not served by ranges is downloaded once, and its spans are read from that copy.
"""

from __future__ import annotations

import base64
import contextlib
import email.utils
import functools
import http.client
import json
import mmap
import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from feedline._locks import ProcessLock
from feedline.errors import ConfigError
from feedline.storage.cache import Cache, CacheFull, version_of
from feedline.storage.faults import Denied, FileFault, NoRanges, Unreachable, Unsupported, Untrusted
from feedline.storage.processes import fork_safe
from feedline.storage.stores.base import CHUNK, EMPTY_NAME, Listing, Location, Span, Stat, key_of_path
from feedline.storage.stores.cloud import CloudStore, call_obstore, fault_of_status, is_on, pop_section, stat_of
from feedline.storage.stores.credentials import Provider
from feedline.storage.threads import pause

_MOST_IN_MEMORY = 1 << 30  # bytes of whole files that one store keeps, where there is no cache
_UNKNOWN = -1  # a size
_PLAIN_END = re.compile(r"(?:/[\w.~-]+)*$", re.ASCII)  # the names at a path's end that every client spells alike
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


def connect_http(url: str, options: dict[str, Any]) -> Location:
    """Returns the location of an HTTP URL. A login or a query in it is sent with every request, and never shown."""
    try:
        parts = urlsplit(url)
        _ = parts.port  # reading it checks it
    except ValueError:
        scheme = url.partition("://")[0].lower()
        raise ConfigError(f"The {scheme}:// URL is not valid. Percent-encode any / in a password.") from None
    shown, headers = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", pop_section(options, "headers")
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    options["client_options"] = {"default_headers": headers, **pop_section(options, "client_options")}
    written = parts.path.strip("/").split("/") if parts.path.strip("/") else []
    names = [name if "/" in unquote(name) else unquote(name) or EMPTY_NAME for name in written]
    store = HttpStore(f"{shown}/?{parts.query}" if parts.query else shown, shown, options)
    store.spellings = dict(zip(names, map(_escaped, written), strict=True))
    return Location(store, "/".join(names))


def _escaped(text: str) -> str:
    """Escapes what cannot be sent in a URL, and leaves the rest as it is written."""
    return quote(text, safe="%/?:@!$&'()*+,;=[]")


class _Copy(NamedTuple):
    """A whole file, in memory or mapped from the cache."""

    found: Stat
    data: bytes | mmap.mmap

    def replies(self, span: Span | None) -> Iterator[Any]:
        yield self.found
        start, stop = span or (0, self.found.size)
        stop = min(stop, self.found.size)
        yield from (self.data[first : min(first + CHUNK, stop)] for first in range(start, stop, CHUNK))


class HttpStore(CloudStore):
    """A web server. It cannot list folders.

    `spellings` has the names in the URL as the user escaped them, since a signature or a router may depend on that.
    """

    kind = "http"

    def __init__(self, root: str, shown: str, options: dict[str, Any]) -> None:
        super().__init__(root, shown, options)
        self.spellings: dict[str, str] = {}
        self._opened_at = time.time()
        self._answers_head = self._suits_obstore = True
        self._has_served_range = False
        self._in_memory: dict[str, _Copy] = {}
        self._lock = ProcessLock()

    def _resolve(self, provider: Provider | None) -> None:
        given = [*self._config, "credential_provider"] if provider else self._config
        if unknown := [name for name in given if name != "verify"]:
            raise ConfigError(
                f"An HTTP URL has no storage option {unknown[0]!r}. Pass a login or a token in 'headers'."
            )

    def key(self, path: str) -> str:
        return super().key(path) + (f" as {self._spelled(path)}" if "%" in path else "")

    def children(self, path: str) -> list[str]:
        return []

    def files(self, path: str) -> Listing:
        return []

    def stat(self, path: str) -> Stat:
        found = self._headers_of(path)
        if found.size == _UNKNOWN:  # only a download can tell
            with contextlib.closing(self._get_once(path, None, must_keep=True)) as replies:
                found = next(replies)
        return found

    def _headers_of(self, path: str) -> Stat:
        """Returns what the headers tell of a file. A presigned URL, for one, allows GET but not HEAD."""
        was_refused = False
        if self._answers_head:
            try:
                with self._request(path, "HEAD") as reply:
                    if (found := _stat(reply)).size != _UNKNOWN:
                        return found
            except FileFault as fault:
                was_refused = not isinstance(fault, Unreachable)
        with self._request(path, "GET", (0, 1)) as reply:
            self._answers_head &= not was_refused
            return _stat(reply)

    def _call(self, request: str, path: str, *args: Any) -> Iterator[Any]:
        span, chunk_size = args
        if self._suits_obstore and self.serves_ranges and (self._has_served_range or not span):
            replies = self._get_with_obstore(path, span, chunk_size)
            try:
                found = next(replies)
            except NoRanges:
                pass
            except Unsupported:
                self._suits_obstore = False  # it insists on a length, and on headers in ASCII
            else:
                yield found
                yield from replies
                return
        yield from self._get_once(path, span)

    def _get_with_obstore(self, path: str, span: Span | None, chunk_size: int) -> Iterator[Any]:
        # obstore escapes a path in its own way, but leaves its root as it is.
        spelled, url = self._spelled(path), self.url(path)
        end = _PLAIN_END.search(spelled)
        assert end
        settings = json.dumps([self.kind, self._address(spelled[: end.start()] or "/"), {}, self._client])
        return fork_safe("obstore", url, call_obstore, settings, url, "get", end[0][1:], span, chunk_size)

    def _get_once(self, path: str, span: Span | None, must_keep: bool = False) -> Any:
        """Yields a file's Stat and the span's chunks. A reply that has to be read whole is kept for later spans."""
        cache = None if self.cache is None or self.cache.is_failing else self.cache
        may_keep = must_keep or not (self._has_served_range and self.serves_ranges)
        lock = cache.locked(self._copy_key(path)) if cache else self._lock
        with contextlib.ExitStack() as stack:
            with lock if may_keep else contextlib.nullcontext():
                copy = self._in_memory.get(path) or (cache and self._cached_copy(cache, path))
                if not copy:
                    reply = stack.enter_context(self._request(path, "GET", span))
                    found, is_span = _stat(reply), reply.status == http.HTTPStatus.PARTIAL_CONTENT
                    self._has_served_range |= is_span
                    if span and not is_span and span != (0, found.size):
                        self.serves_ranges = False
                    if not is_span and (span or found.size == _UNKNOWN):
                        copy = self._keep(cache, path, found, self._body(path, reply))
            if copy:
                self._suits_obstore = False  # it would download the file again
                yield from copy.replies(span)
            else:
                yield found
                yield from self._body(path, reply)

    # Copies of whole files

    def _copy_key(self, path: str) -> str:
        return f"whole {self.key(path)}"

    def _cached_copy(self, cache: Cache, path: str) -> _Copy | None:
        """Returns the cache's copy of a file, if it has been found current since the dataset was opened."""
        if not (entry := cache.open(key := self._copy_key(path))):
            return None
        with entry:
            data = mmap.mmap(entry.file.fileno(), entry.size, access=mmap.ACCESS_READ)
            size = data.rfind(b"\n")  # the tag follows the contents
            found = Stat(size, data[size + 1 :].decode())
            if not self._opened_at <= entry.checked_at <= (began := time.time()):
                now = self._headers_of(path)
                if now.size not in (size, _UNKNOWN) or version_of(now.tag) != entry.version:
                    return None
                cache.confirm(key, entry, began)
            return _Copy(found, data)

    def _keep(self, cache: Cache | None, path: str, found: Stat, chunks: Iterator[bytes]) -> _Copy:
        """Downloads a file into the cache, or else into memory."""

        def write(file: BinaryIO) -> str:
            file.writelines(chunks)
            file.write(f"\n{found.tag}".encode())
            return found.tag

        if cache:
            try:
                with cache.store(self._copy_key(path), max(found.size, 0), write) as entry:
                    data = mmap.mmap(entry.file.fileno(), entry.size, access=mmap.ACCESS_READ)
                if found.size == _UNKNOWN:  # no room was reserved for it
                    cache.quota.recount()
                    cache.quota.trim()
                return _Copy(found._replace(size=data.rfind(b"\n")), data)
            except CacheFull:
                pass
            except OSError as error:
                cache.complain(error)
                raise Unreachable(self.url(path), "its copy could not be written to the cache") from None
        if found.size > _MOST_IN_MEMORY:
            raise NoRanges(self.url(path), "the server does not serve byte ranges")
        contents = b"".join(chunks)
        copy = _Copy(found._replace(size=len(contents)), contents)
        kept = [*self._in_memory.items(), (path, copy)]
        while len(kept) > 1 and sum(each.found.size for _, each in kept) > _MOST_IN_MEMORY:
            del kept[0]
        self._in_memory = dict(kept)
        return copy

    # Requests through urllib

    def _spelled(self, path: str) -> str:
        return "".join(f"/{self.spellings.get(name) or quote(key_of_path(name))}" for name in path.split("/"))

    def _address(self, spelled: str) -> str:
        _, mark, query = self._root.partition("?")
        return f"{self._shown}{spelled}{mark}{_escaped(query)}"

    def _request(self, path: str, method: str, span: Span | None = None) -> http.client.HTTPResponse:
        client = self._client
        headers = {"User-Agent": client.get("user_agent", "feedline"), **client["default_headers"]}
        headers |= {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        request = urllib.request.Request(self._address(self._spelled(path)), headers=headers, method=method)
        is_trusting = is_on(client.get("allow_invalid_certificates"))
        proxies = dict.fromkeys(("http", "https"), client["proxy_url"]) if "proxy_url" in client else None
        opener = urllib.request.build_opener(
            _Redirects,
            urllib.request.ProxyHandler(proxies),
            urllib.request.HTTPSHandler(context=_tls_context(client.get("root_certificate"), is_trusting)),
        )
        try:
            reply: http.client.HTTPResponse = opener.open(request, timeout=self._timeout)
        except (OSError, ValueError, http.client.HTTPException) as error:
            fault, status = _fault_of(error, self.url(path)), getattr(error, "code", None)
        else:
            served = _CONTENT_RANGE.fullmatch(reply.headers["Content-Range"] or "")
            if reply.status == http.HTTPStatus.OK or (span and served and int(served[1]) == span[0]):
                return reply
            reply.close()
            fault = Denied(self.url(path), f"the store answered {reply.status}, but not with the file")
            status = reply.status
        if span and status in (206, 416):  # it sent another range, or has none, as for an empty file
            return self._request(path, method)
        raise fault  # out here it has no context: urllib's own error may quote the URL

    def _body(self, path: str, reply: http.client.HTTPResponse) -> Iterator[bytes]:
        with contextlib.suppress(OSError, http.client.HTTPException):
            while chunk := reply.read(CHUNK):
                pause()
                yield chunk
            if not reply.length:  # the bytes that are still due
                return
        raise Unreachable(self.url(path), "the connection failed, stalled or was cut off")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_in_memory": {}}


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Follows redirects with the same method, and gives no login to another server."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **options: Any) -> Any:
        if following := super().redirect_request(req, *args, **options):
            following.method = req.get_method()
            if urlsplit(following.full_url)[:2] != urlsplit(req.full_url)[:2]:
                following.remove_header("Authorization")
                following.remove_header("Cookie")
        return following


@functools.lru_cache(8)
def _tls_context(root_certificate: str | None, is_trusting: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it refuses private authorities that obstore accepts
    if root_certificate:
        context.load_verify_locations(cadata=root_certificate.encode("ascii", "ignore").decode())
    if is_trusting:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _stat(reply: http.client.HTTPResponse) -> Stat:
    """Returns the whole file's size, which may be `_UNKNOWN`, and its version."""
    headers, served = reply.headers, _CONTENT_RANGE.fullmatch(reply.headers["Content-Range"] or "")
    size = served[2] if served else "" if headers["Transfer-Encoding"] else headers["Content-Length"] or ""
    modified = email.utils.parsedate_tz(headers["Last-Modified"] or "")
    seconds = float(email.utils.mktime_tz(modified)) if modified else 0.0
    return stat_of(int(size) if size.isdigit() else _UNKNOWN, headers["ETag"], seconds)


def _fault_of(error: Exception, shown: str) -> FileFault:
    """Turns an error of urllib's into a fault that holds no secret."""
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        if 300 <= error.code < 400:
            return Denied(shown, "the server redirects without end, or to no valid URL")
        return fault_of_status(shown, error.code, http.client.responses.get(error.code, ""))
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Untrusted(shown, f"the server's certificate is not valid ({cause.verify_message})")
    if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return Denied(shown, "the server does not speak TLS, so its URL must begin with http://")
    if isinstance(cause, ValueError | http.client.InvalidURL | str):
        return Denied(shown, "no request can be formed from the URL and the headers")
    detail = f" ({cause.strerror})" if isinstance(cause, OSError) and cause.strerror else ""
    return Unreachable(shown, f"the connection failed, stalled or was cut off{detail}")
