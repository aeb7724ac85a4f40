"""A stand-in for the Hugging Face Hub on loopback: as much of its API as `datasets` needs to load a repository.

As on the Hub, listings come in pages, requests are counted towards rate limits, and data files lie on a second server,
behind signed URLs that expire.
"""

import functools
import hashlib
import http.server
import io
import json
import math
import re
import textwrap
import threading
import time
from urllib.parse import parse_qs, quote, unquote, urlsplit

from servers import Server, _Recording

KEEP_TO_LOOPBACK = """
import sys
def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"looked up {arguments[0]}")
sys.addaudithook(refuse_other_hosts)
"""

# `datasets` would also ask the dataset viewer, which lives on a host of its own.
IMPORT_DATASETS = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False
"""

_LARGE = (".parquet", ".jsonl", ".png", ".mds", ".bin", ".gz")
_ROUTE = re.compile(
    r"/(api/)?(?:datasets/|models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree|paths-info)/([^/]+)(?:/(.*))?)?"
)


def client_code(code, cold=True):
    return KEEP_TO_LOOPBACK + (IMPORT_DATASETS if cold else "") + textwrap.dedent(code)


def parquet(table):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file)
    return file.getvalue()


class _Api(_Recording, http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        request = self.record()
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        time.sleep(self.server.delay)
        if self.command == "GET" and self.server.is_data(request):
            self.server.serving.wait(120)
        refusal = self.server.fault(request) or self.server.over_limit(request)
        self.reply(*refusal or self.answer(urlsplit(self.path), posted))

    def reply(self, status, headers, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        self.close_connection |= headers.get("Content-Length", len(body)) != len(body)

    do_HEAD = do_POST = do_GET

    def answer(self, url, posted):
        hub, route = self.server, _ROUTE.fullmatch(url.path)
        _, name, action, revision, path = (unquote(part or "") for part in route.groups()) if route else [""] * 5
        if name in hub.renamed:
            return 307, {"Location": self.path.replace(name, hub.renamed[name], 1)}, b""
        login = self.headers["Authorization"]
        if name not in hub.branches or (name in hub.tokens and login != f"Bearer {hub.tokens[name]}"):
            return 404 if login else 401, {"X-Error-Code": "RepoNotFound"}, {"error": "Repository not found"}
        if action == "resolve" and path != "README.md" and name in hub.gates and login != f"Bearer {hub.gates[name]}":
            return 403 if login else 401, {"X-Error-Code": "GatedRepo"}, {"error": "Access is restricted"}
        commit = hub.branches[name].get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {"error": "Revision not found"}
        absent = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {"error": "Entry not found"}
        if action == "resolve":
            return self.resolve(commit, path) if path in files else absent
        entries, query = hub.entries(commit), parse_qs(url.query.lower())
        if action == "paths-info":
            wanted = json.loads(posted)["paths"] if posted.startswith("{") else parse_qs(posted)["paths"]
            return 200, {}, [entries[each] for each in wanted if each in entries]
        if action == "tree":
            prefix, deep = f"{path}/" if path else "", query.get("recursive") == ["true"]
            inside = [each for each in entries if each.startswith(prefix) and (deep or "/" not in each[len(prefix) :])]
            return self.page([entries[each] for each in inside], query) if inside else absent
        siblings = {} if "expand" in query else {"siblings": [{"rfilename": each} for each in files]}
        return 200, {}, {"id": name, "sha": commit, **siblings}

    def page(self, entries, query):
        start = int(query.get("cursor", [0])[0])
        stop = start + (50 if query.get("expand") == ["true"] else 1000)
        following = f"{self.server.url}{self.path.partition('&cursor=')[0]}&cursor={stop}"
        return 200, {"Link": f'<{following}>; rel="next"'} if stop < len(entries) else {}, entries[start:stop]

    def resolve(self, commit, path):
        data = self.server.commits[commit][path]
        if not path.endswith(_LARGE):
            return self.contents(data, commit)
        signed = f"{self.server.storage.url}/{commit}/{quote(path)}?Signature={self.server.signature}"
        linked = {"X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return 302, {"Location": signed, "X-Repo-Commit": commit, **linked}, b""

    def contents(self, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, data
        start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
        if start >= stop:
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


class _Storage(_Api):
    """The server to which the Hub redirects. It refuses a request that brings a token."""

    def do_GET(self):
        request, hub, url = self.record(), self.server.hub, urlsplit(self.path)
        commit, _, path = unquote(url.path[1:]).partition("/")
        if "authorization" in request.headers or url.query != f"Signature={hub.signature}":
            return self.reply(403, {}, b"")
        return self.reply(*self.server.fault(request) or self.contents(hub.commits[commit][path], commit))

    do_HEAD = do_GET


def _entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return {
        **{path: {"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)},
        **{
            path: {"type": "file", "path": path, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
            for path, data in files.items()
        },
    }


class Hub(Server):
    """`requests` records what it was asked. Data files are served only while `serving` is set.

    `tokens` makes a repository private, and `gates` makes it gated. `limits` gives the requests of a kind, "api" or
    "resolvers", that are allowed in `window` seconds. `fault(request)` may return (status, headers, body) to send.
    """

    def __init__(self, delay=0.0):
        self.delay, self.branches, self.commits, self.tokens, self.gates, self.renamed = delay, {}, {}, {}, {}, {}
        self.limits, self.window, self.refused = {"api": 1000, "resolvers": math.inf}, 300, 0
        self._windows, self._lock = {}, threading.Lock()
        self.entries = functools.cache(lambda commit: _entries(self.commits[commit]))
        self.serving = threading.Event()
        self.serving.set()
        self.storage, self.signature = Server(_Storage), "first-signature"
        self.storage.hub = self
        self.fault = self.storage.fault = lambda request: None
        super().__init__(_Api)

    def over_limit(self, request):
        kind, now = "resolvers" if "/resolve/" in request.path else "api", time.monotonic()
        with self._lock:
            end, used = self._windows.get(kind, (0, 0))
            self._windows[kind] = end, used = (end, used + 1) if now < end else (now + self.window, 1)
            if used <= self.limits[kind]:
                return None
            self.refused += 1
        policy = f'"fixed window";"{kind}";q={self.limits[kind]};w={self.window}'
        return 429, {"RateLimit": f'"{kind}";r=0;t={math.ceil(end - now)}', "RateLimit-Policy": policy}, b""

    def api_calls(self):
        return [request.path for request in self.requests if "/resolve/" not in request.path]

    def push(self, name, files, branch="main"):
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {"README.md": b"---\npretty_name: Example\n---\n", **files}
        self.branches.setdefault(name, {})[branch] = commit
        return commit

    def is_data(self, request):
        return "/resolve/" in request.path and request.name.endswith(_LARGE)

    def downloads(self):
        return sorted(request.name for request in self.requests if request.method == "GET" and self.is_data(request))

    def environment(self, home):
        """For a client process. The libraries read these when they are imported."""
        folders = {"HF_HOME": home, "HF_HUB_CACHE": f"{home}/hub", "HF_DATASETS_CACHE": f"{home}/datasets"}
        quiet = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY")
        return {
            **{name: str(folder) for name, folder in folders.items()},
            **dict.fromkeys((*quiet, "HF_HUB_DISABLE_XET"), "1"),
            **dict.fromkeys(("HF_UPDATE_DOWNLOAD_COUNTS", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"), "0"),
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "",
        }

    def stop(self):
        self.serving.set()
        self.storage.stop()
        super().stop()
