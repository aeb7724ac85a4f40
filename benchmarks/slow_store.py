"""An S3 stand-in on loopback that serves a folder, waits before each reply, and counts bytes by bucket.

Any bucket name leads to the same files, so each simulated node uses its own. GET /sent reports and resets the counts.
What is uploaded stays in memory. A bucket whose name begins with "quick" does not wait.
"""

import asyncio
import collections
import contextlib
import functools
import json
import mmap
import os
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy"}
CHUNK = 1 << 20


@contextlib.contextmanager
def slow_store(folder, delay):
    command = [sys.executable, __file__, str(folder), str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def streaming_variables(endpoint):
    """What points MosaicML Streaming at the store."""
    keys = {f"AWS_{key.upper()}": value for key, value in KEYS.items()}
    return dict(keys, S3_ENDPOINT_URL=endpoint, AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")


def bytes_sent(endpoint):
    with urllib.request.urlopen(f"{endpoint}/sent") as reply:
        return json.load(reply)


def listed_at(endpoint):
    """The time of the last reply to a listing."""
    with urllib.request.urlopen(f"{endpoint}/listed") as reply:
        return json.load(reply)


@functools.cache
def listing(folder, prefix):
    """The files of a flat folder, in pages of a thousand."""
    files = sorted(os.scandir(folder / prefix), key=lambda file: file.name) if (folder / prefix).is_dir() else []
    version = '<ETag>"unchanging"</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>'
    items = [f"<Key>{prefix}{file.name}</Key><Size>{file.stat().st_size}</Size>{version}" for file in files]
    pages = [items[start : start + 1000] for start in range(0, len(items), 1000)] or [[]]
    return [
        "<ListBucketResult>"
        + "".join(f"<Contents>{item}</Contents>" for item in page)
        + f"<NextContinuationToken>{number}</NextContinuationToken>" * (number < len(pages))
        + "</ListBucketResult>"
        for number, page in enumerate(pages, start=1)
    ]


def contents(path):
    """A large file is mapped, so that a request for a few of its bytes costs the server little."""
    if path.stat().st_size < 1 << 22:
        return path.read_bytes()
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


async def serve(folder, delay):
    sent, uploaded, listed = collections.Counter(), {}, 0

    def reply_to(method, path, headers, upload):
        nonlocal listed
        if path == "/listed":
            return "200 OK", "", json.dumps(listed).encode()
        if "list-type" in (query := dict(urllib.parse.parse_qsl(path.partition("?")[2]))):
            page, listed = (
                listing(folder, query.get("prefix", ""))[int(query.get("continuation-token", 0))],
                time.time(),
            )
            return "200 OK", "", page.encode()
        if path == "/sent":
            counts = json.dumps(sent).encode()
            sent.clear()
            return "200 OK", "", counts
        _, bucket, key = path.split("/", 2)
        if method == "PUT":
            uploaded[key] = upload
            return "200 OK", 'ETag: "unchanging"\r\n', b""
        try:
            body = uploaded.get(key) or contents(folder / key)
        except OSError:
            return "404 Not Found", "", b""
        status, extra = "200 OK", 'ETag: "unchanging"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
        if span := headers.get("range"):
            first, last = (int(end or len(body) - 1) for end in span.removeprefix("bytes=").split("-"))
            last = min(last, len(body) - 1)
            status, extra = "206 Partial Content", f"{extra}Content-Range: bytes {first}-{last}/{len(body)}\r\n"
            body = body[first : last + 1]
        sent[bucket] += len(body) * (method == "GET")
        return status, extra, body

    async def talk(reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                method, path, _ = start.split()
                headers = dict(line.lower().split(": ", 1) for line in lines)
                upload = await reader.readexactly(int(headers.get("content-length", 0)))
                await asyncio.sleep(0 if path.startswith("/quick") else delay)
                status, extra, body = reply_to(method, path, headers, upload)
                if path.endswith("index.json"):  # or Streaming's forked workers would share its connection
                    extra += "Connection: close\r\n"
                head = f"HTTP/1.1 {status}\r\n{extra}Content-Length: {len(body)}\r\n\r\n".encode()
                writer.write(head + (body[:CHUNK] if method == "GET" else b""))
                for start in range(CHUNK, len(body) * (method == "GET"), CHUNK):
                    await writer.drain()
                    writer.write(body[start : start + CHUNK])
                await writer.drain()

    server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
