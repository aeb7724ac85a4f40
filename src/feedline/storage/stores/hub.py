"""The files of a dataset on the Hugging Face Hub, as they are at one commit.

The Hub allows few API calls, so a filesystem makes them once. Each repository has a folder `datasets--owner--name`.
There `<revision>.pin` holds the commit that a branch or tag stood for when it was first opened, and `files.<commit>`
lists that commit's files. A commit never changes, so from then on the Hub is asked only for bytes.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from feedline._checks import listed, require
from feedline._locks import ProcessLock
from feedline.errors import ConfigError, DataError
from feedline.order.keys import digest
from feedline.storage.faults import Denied, FileFault, Missing, NoRanges, Unreachable, explained
from feedline.storage.permissions import make_folder, open_private
from feedline.storage.stores.base import CHUNK, Listing, Location, Span, Stat, without_hidden
from feedline.storage.stores.remote import RemoteStore, pop_seconds, scrubbed
from feedline.storage.threads import one_deadline, pause

T = TypeVar("T")
Token = str | bool | None

PREFIX = "hf://datasets/"
NAME = r"\w[\w.-]{0,95}"  # of an owner or a repository
PATIENCE = 15.0  # seconds without a heartbeat; importing from a busy filesystem can stall a live downloader
POLL_SECONDS = 0.5

_URL = re.compile(rf"({NAME}/{NAME})(?:@(refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(.*))?", re.ASCII | re.DOTALL)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OPTIONS = ("token", "revision", "endpoint", "timeout", "deadline")
_SECONDS_TO_RESET = re.compile(r"\bt\s*=\s*(\d+)")  # in a RateLimit header, such as "api";r=0;t=55
_MOST_CONNECTIONS = 64
_MOST_SIGNED_URLS = 4096

_unwritten: dict[Path, tuple[str, dict[str, Stat]]] = {}  # by pin, the commits and listings that no disk would take


def connect_hub(url: str, options: dict[str, Any]) -> Location:
    if not (parts := _URL.fullmatch(url.removeprefix(PREFIX))):
        raise ConfigError(f"{scrubbed(url)!r} does not name files on the Hub, as {PREFIX}owner/name/data/* does.")
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise ConfigError(f"The Hub has no storage option {listed(unknown)}. It has {listed(_OPTIONS)}.")
    revision = chosen_revision(url, unquote(parts[2] or ""), options.get("revision"))
    root = default_root()
    if (endpoint := str(options.get("endpoint") or _default_endpoint()).rstrip("/")) != _default_endpoint():
        root /= file_name("endpoint", endpoint)  # another Hub may have another repository of this name
    return Location(HubStore(parts[1], revision, root, options), (parts[3] or "").strip("/"))


def chosen_revision(url: str, in_url: str, given: Any) -> str | None:
    """Returns the revision that a URL names after its @, or else the one that `revision=` gives."""
    if given is not None and not (isinstance(given, str) and given):
        raise ConfigError(f"revision must be a text or None, not {given!r}.")
    names = {"refs/convert/parquet" if name == "~parquet" else name for name in (in_url, given) if name}
    if len(names) > 1:
        raise ConfigError(f"{url!r} names a revision, and revision={given!r} names another. Give one.")
    return next(iter(names), None)


def _default_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


class HubStore(RemoteStore):
    """A repository at the commit that is pinned in `root` when the store is first used. It stays at that commit."""

    def __init__(self, repository: str, revision: str | None, root: Path, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.repository, self._revision = repository, revision or "main"
        self._shown = PREFIX + repository + (f"@{quote(revision, safe='')}" if revision else "")
        self._pin = Pin(root, repository, revision)
        self._client = _Client(options)
        self.commit = ""  # until the files are first asked for
        self._tree: dict[str, Stat] | None = None
        self._lock = ProcessLock()

    def url(self, path: str) -> str:
        return f"{self._shown}/{path}".rstrip("/")

    def key(self, path: str) -> str:
        if not self.commit:
            self.tree()
        return f"{PREFIX}{self.repository}/{path} at {self.commit}"

    def stat(self, path: str) -> Stat:
        if found := self.tree().get(path):
            return found
        raise Missing(self.url(path), f"the file is missing from the commit {self.commit}")

    def get(self, path: str, span: Span | None = None) -> tuple[Stat, Iterator[bytes]]:
        found = self.stat(path)
        url = f"{self._client.endpoint}/datasets/{self.repository}/resolve/{self.commit}/{quote(path)}"
        return found, self._client.download(url, span, found.size, self.url(path))

    def children(self, path: str) -> list[str]:
        return list({"".join(name.partition("/")[:2]) for name, _ in self._under(path)})

    def files(self, path: str) -> Listing:
        return without_hidden((name, *found) for name, found in self._under(path))

    def _under(self, folder: str) -> list[tuple[str, Stat]]:
        prefix = f"{folder}/" if folder else ""
        return [(path[len(prefix) :], found) for path, found in self.tree().items() if path.startswith(prefix)]

    def with_retries(self, attempt: Callable[[], T], url: str = "") -> T:
        """Also waits for the end of a rate limit, and makes no request meanwhile."""
        waited = 0
        while True:
            try:
                return super().with_retries(attempt, url)
            except _RateLimited as limit:
                if max(waited, limit.seconds) > self._deadline:
                    remedy = "Log in for a higher limit, or wait longer with storage_options={'deadline': seconds}."
                    raise _fault(Unreachable, limit.path, limit.reason, remedy) from None
                pause(limit.seconds + 1)  # the Hub counts in whole seconds
                waited += limit.seconds + 1

    def latest_commit(self) -> str:
        """Asks the Hub which commit the revision stands for now."""
        url = f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha"
        with self._explaining():
            commit = self._ask(url)[0]["sha"]
            if not _COMMIT.fullmatch(commit):
                raise ValueError(commit)
            return str(commit)

    def tree(self) -> dict[str, Stat]:
        """Returns all files of the commit by their paths. The tag of each is its hash in Git."""
        with self._lock:
            if self._tree is None:
                self.commit, self._tree = self._kept() or self._list_or_wait()
            return self._tree

    def _kept(self) -> tuple[str, dict[str, Stat]] | None:
        if commit := self.commit or self._pin.read():
            with contextlib.suppress(OSError, ValueError, TypeError):  # a damaged listing is made again
                return commit, _read_tree(self._tree_file(commit))
        in_memory = _unwritten.get(self._pin.path)
        return in_memory if in_memory and commit in (None, in_memory[0]) else None

    def _list_or_wait(self) -> tuple[str, dict[str, Stat]]:
        """Lets one process of a cluster list the files, while the others wait for its listing."""
        require("filelock", "hub", f"Reading {self._shown}")
        import filelock

        lease = filelock.SoftFileLease(f"{self._pin.path}.claim", lease_duration=PATIENCE)
        with contextlib.ExitStack() as stack:
            stack.enter_context(one_deadline())
            stack.callback(lease.release)
            with contextlib.suppress(OSError):  # where nothing can be kept, each process lists for itself
                make_folder(self._pin.path.parent)
                while not (self._kept() or lease.is_locked):
                    pause()
                    with contextlib.suppress(filelock.Timeout):
                        lease.acquire(timeout=POLL_SECONDS, poll_interval=POLL_SECONDS)
            return self._kept() or self._list()

    def _list(self) -> tuple[str, dict[str, Stat]]:
        commit = self.commit or self._pin.read()
        if not commit:
            commit = self.latest_commit()
            with contextlib.suppress(OSError):
                commit = self._pin.write(commit, overwrite=False)
        tree: dict[str, Stat] = {}
        url = f"{self._api}/tree/{commit}?recursive=true"
        with self._explaining():
            while url:
                page, url = self._ask(url)
                tree |= {each["path"]: Stat(each["size"], each["oid"]) for each in page if each["type"] == "file"}
        try:
            write_atomically(self._tree_file(commit), json.dumps(tree), overwrite=True)
        except OSError:
            _unwritten[self._pin.path] = commit, tree
        return commit, tree

    def _tree_file(self, commit: str) -> Path:
        return self._pin.path.with_name(f"files.{commit}")

    @property
    def _api(self) -> str:
        return f"{self._client.endpoint}/api/datasets/{self.repository}"

    def _ask(self, url: str) -> tuple[Any, str]:
        return self.with_retries(lambda: self._client.page(url, self._shown), self._shown)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Makes the faults of API calls final, since they have had their retries."""
        try:
            yield
        except FileFault as fault:
            raise explained(fault) from fault
        except ConfigError:
            raise
        except (ValueError, LookupError, TypeError):
            raise DataError(f"Cannot read {self._shown}: the answer is not the Hub's. Check HF_ENDPOINT.") from None

    def __getstate__(self) -> dict[str, Any]:
        is_kept = self._tree_file(self.commit).exists()
        return {**vars(self), "_tree": None if is_kept else self._tree}


# What a filesystem keeps


class Pin:
    """The file that says which commit a branch or a tag stands for on this filesystem."""

    def __init__(self, root: Path, repository: str, revision: str | None) -> None:
        self._revision = revision or "main"
        folder = root / f"datasets--{repository.replace('/', '--')}"
        self.path = folder / f"{file_name(self._revision, self._revision)}.pin"

    def read(self) -> str | None:
        """Returns the commit, or None if there is no pin yet. A commit needs none, and stands for itself."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            commit = self.path.read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if not _COMMIT.fullmatch(commit):
            raise DataError(f"{self.path} should hold the commit of {self._revision!r}, but is damaged. Delete it.")
        return commit

    def write(self, commit: str, overwrite: bool) -> str:
        """Pins a commit, and returns the one that is then pinned. Without `overwrite`, the first writer wins."""
        if (pinned := self.read()) != commit and (overwrite or not pinned):
            write_atomically(self.path, commit, overwrite)
        return self.read() or commit


def default_root() -> Path:
    """Returns the folder that holds the pins, listings and copies of all repositories."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expandvars(home), "feedline").expanduser().absolute()


def file_name(hint: str, identity: str) -> str:
    """Returns a name that is safe on any filesystem, and distinct for each identity."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', hint)[:60]}-{digest(identity, size=6)}"


def write_atomically(path: Path, text: str, overwrite: bool) -> None:
    """Writes a file so that it appears whole. Without `overwrite`, the first of several writers wins."""
    partial = Path(f"{path}.{os.urandom(6).hex()}.part")
    try:
        with open(partial, "x", opener=open_private) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            with contextlib.suppress(OSError):  # it exists, or the filesystem has no hard links
                os.link(partial, path)
        if overwrite or not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.lru_cache(16)  # each URL of a list has a store of its own
def _read_tree(file: Path) -> dict[str, Stat]:
    return {path: Stat(*found) for path, found in dict(json.loads(file.read_bytes())).items()}


# Requests


class _RateLimited(FileFault):
    """The Hub takes no more requests of this kind for a number of `seconds`."""

    seconds = 0


class _Client:
    """Makes one attempt at a request, and turns its errors into faults that hold no token and no signed URL.

    The Hub's own client is asked only for the token, since it retries by rules of its own and cannot be cancelled.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.endpoint = str(options.get("endpoint") or _default_endpoint()).rstrip("/")
        self._timeout = pop_seconds(options, "timeout", 30)
        token = options.get("token")
        if not isinstance(token, str | bool | None):
            raise ConfigError(f"token must be a text, True, False or None, not a {type(token).__name__}.")
        self._token = (token.strip() or None) if isinstance(token, str) else token
        self._signed: dict[str, str] = {}  # where the Hub has redirected the URLs of files

    def page(self, url: str, shown: str) -> tuple[Any, str]:
        """Returns the answer to an API call, and the URL of its next page if there is one."""
        with _as_faults(shown), self._request(url, {}, shown) as response:
            return json.loads(response.content), response.links.get("next", {}).get("url", "")

    def download(self, url: str, span: Span | None, size: int, shown: str) -> Iterator[bytes]:
        """Yields the bytes of a span of a file that has `size` bytes, or all of them."""
        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})}
        with _as_faults(shown):
            response = self._request_file(url, headers, shown)
        if span and response.status_code != 206 and span != (0, size):
            response.close()
            raise NoRanges(shown, "the server does not serve byte ranges")
        return _chunks(response, shown)

    def _request_file(self, url: str, headers: dict[str, str], shown: str) -> Any:
        """Goes straight to where the Hub has sent us before, which does not count towards its rate limit."""
        if signed := self._signed.get(url):
            with contextlib.suppress(FileFault, OSError):
                return self._request(signed, headers, shown)
            self._signed.pop(url, None)  # its signature may have expired
        response = self._request(url, headers, shown)
        if len(self._signed) >= _MOST_SIGNED_URLS:
            self._signed.clear()
        if not self._is_hub(response.url):
            self._signed[url] = response.url
        return response

    def _request(self, url: str, headers: dict[str, str], shown: str) -> Any:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
            raise _fault(Denied, shown, "HF_HUB_OFFLINE rules out asking the Hub", "Read it once without that.")
        login = self._login() if self._is_hub(url) else {}
        # requests drops the token when it follows a redirect to another host.
        response = _session(os.getpid()).get(url, headers=login | headers, stream=True, timeout=self._timeout)
        if response.status_code in (200, 206):
            return response
        response.close()
        raise _fault_of(response, shown, self._is_hub(response.url))

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def _login(self) -> dict[str, str]:
        with _importing:
            require("huggingface_hub.utils", "hub", "Reading from the Hub")
            from huggingface_hub.utils import build_hf_headers
        try:
            return dict(build_hf_headers(token=self._token, library_name="feedline"))
        except OSError:
            raise ConfigError("No token for the Hub was found. Log in, set HF_TOKEN, or pass it as token=.") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_signed": {}}


_importing = ProcessLock()  # several threads that import a package at once may see it half made


@functools.cache
def _session(pid: int) -> Any:
    """Returns the pool of connections of a process, which must not share them with its parent."""
    from urllib.request import getproxies

    import requests

    session = requests.Session()
    # Searching the environment for proxies takes half of a request's CPU time, so that is done only if it has some.
    session.trust_env = bool(getproxies().keys() - {"no"})
    session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True
    session.auth = lambda request: request  # else a login in ~/.netrc would replace the token
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_MOST_CONNECTIONS))
    return session


def _chunks(response: Any, shown: str) -> Iterator[bytes]:
    with _as_faults(shown), response:
        yield from response.iter_content(CHUNK)


@contextlib.contextmanager
def _as_faults(shown: str) -> Iterator[None]:
    """Turns the errors of requests into faults. Their own messages may quote a token or a signed URL."""
    with _importing:
        require("requests", "hub", "Reading from the Hub")
        import requests

    try:
        yield
    except (requests.RequestException, UnicodeError) as error:
        if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "Name the certificates to trust in REQUESTS_CA_BUNDLE."
            raise _fault(Denied, shown, "the server's certificate is not trusted", remedy) from None
        if isinstance(error, ValueError | requests.TooManyRedirects):
            reason = f"the request fails with {type(error).__name__}"
            raise _fault(Denied, shown, reason, "Check the token and HF_ENDPOINT.") from None
        raise Unreachable(shown, "the connection failed, stalled or was cut off") from None


def _fault_of(response: Any, shown: str, is_from_hub: bool) -> FileFault:
    status, headers = response.status_code, response.headers
    code, reason = headers.get("X-Error-Code"), f"the Hub answered {status} {response.reason}"
    if code == "GatedRepo":
        remedy = "Ask for access on its page on the Hub, and then log in, set HF_TOKEN or pass token=."
        return _fault(Denied, shown, "the dataset is gated, and this login has no access", remedy)
    if code == "RevisionNotFound":
        remedy = "Check revision=. If the Hub has dropped a commit that is pinned here, run feedline.hf.refresh."
        return _fault(Denied, shown, "the repository has no such revision", remedy)
    if code == "EgressLimitReached":
        return _fault(Denied, shown, "the Hub's limit on downloaded bytes is reached", "Check your plan on the Hub.")
    if status == 429 and (seconds := _seconds_to_wait(headers)) is not None:
        limit = _RateLimited(shown, f"the Hub's rate limit is reached for another {seconds} s")
        limit.seconds = seconds
        return limit
    if status in (408, 429) or status >= 500:
        return Unreachable(shown, reason)
    if not is_from_hub:
        return Denied(shown, f"the server that holds the Hub's files answered {status} {response.reason}")
    message = scrubbed(headers.get("X-Error-Message", ""), response.request.headers.get("Authorization", "").split())
    if code == "RepoNotFound" or (status == 401 and "Invalid credentials" not in message):
        remedy = "Check the name. A private dataset needs HF_TOKEN or token=."
        return _fault(Denied, shown, "the repository does not exist, or is private", remedy)
    if code == "EntryNotFound":
        return Missing(shown, f"the file is missing: {reason}")
    reason += f" ({message.rstrip('.')})" if message else ""
    return _fault(Denied, shown, reason, "Check the token, and the dataset's page on the Hub.")


def _seconds_to_wait(headers: Any) -> int | None:
    if reset := _SECONDS_TO_RESET.search(headers.get("RateLimit", "")):
        return int(reset[1])
    return int(after) if (after := headers.get("Retry-After", "")).isdecimal() else None


def _fault(kind: type[FileFault], shown: str, reason: str, remedy: str) -> FileFault:
    fault = kind(shown, reason)
    fault.remedy = remedy
    return fault
