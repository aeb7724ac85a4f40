"""A stand-in for the Hugging Face Hub on loopback: as much of its API as `datasets` needs to load a repository."""

import hashlib
import http.server
import io
import json
import re
import textwrap
import threading
import time
from urllib.parse import parse_qs, unquote, urlsplit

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
        status, headers, body = self.answer(urlsplit(self.path), posted)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def answer(self, url, posted):
        route = _ROUTE.fullmatch(url.path)
        _, name, action, revision, path = (unquote(part or "") for part in route.groups()) if route else [""] * 5
        token = self.server.tokens.get(name)
        if name not in self.server.branches or (token and self.headers["Authorization"] != f"Bearer {token}"):
            return 401, {"X-Error-Code": "RepoNotFound"}, {"error": "Repository not found"}
        commit = self.server.branches[name].get(revision or "main", revision)
        if (files := self.server.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {"error": "Revision not found"}
        absent = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {"error": "Entry not found"}
        entries = _entries(files)
        if action == "resolve":
            return self.contents(files[path], commit) if path in files else absent
        if action == "paths-info":
            wanted = json.loads(posted)["paths"] if posted.startswith("{") else parse_qs(posted)["paths"]
            return 200, {}, [entries[each] for each in wanted if each in entries]
        if action == "tree":
            deep = "recursive=true" in url.query.lower()
            inside = {
                each: each[len(path) :].lstrip("/") for each in entries if not path or each.startswith(f"{path}/")
            }
            return (
                (200, {}, [entries[each] for each, rest in inside.items() if deep or "/" not in rest])
                if inside
                else absent
            )
        return 200, {}, {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}

    def contents(self, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, data
        start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
        return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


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
    """`requests` records what it was asked. Data files are served only while `serving` is set."""

    def __init__(self, delay=0.0):
        self.delay, self.branches, self.commits, self.tokens = delay, {}, {}, {}
        self.serving = threading.Event()
        self.serving.set()
        super().__init__(_Api)

    def push(self, name, files, branch="main"):
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {"README.md": b"---\npretty_name: Example\n---\n", **files}
        self.branches.setdefault(name, {})[branch] = commit
        return commit

    def is_data(self, request):
        return "/resolve/" in request.path and request.name.endswith((".parquet", ".jsonl", ".png"))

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
        super().stop()
