"""Servers on loopback: moto, a proxy that injects faults, a plain file server, and a folder served as S3."""

import contextlib
import email.utils
import functools
import http.client
import http.server
import os
import re
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse
import zlib
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

KEYS = {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}


@contextlib.contextmanager
def moto_server():
    code = """if True:
        import logging, sys
        from moto.server import ThreadedMotoServer
        logging.disable()
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        print(server.get_host_and_port()[1], flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict

    @property
    def name(self):
        return self.path.partition("?")[0].rpartition("/")[2]

    @property
    def is_whole_shard(self):
        return self.method == "GET" and self.name.startswith("shard.") and "range" not in self.headers


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.requests, self.stopped = f"http://127.0.0.1:{self.server_port}", [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def __exit__(self, *exception):
        self.stop()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients are killed and time out on purpose
            super().handle_error(request, client_address)


class _Recording:
    disable_nagle_algorithm = True

    def record(self):
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.requests.append(request)
        return request

    def log_message(self, *args):
        pass


class _Files(_Recording, http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        self.record()
        return super().send_head()


def file_server(folder):
    """Python's own, which knows nothing of ranges or ETags."""
    return Server(functools.partial(_Files, directory=folder))


class _Objects(_Recording, http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path, query = self.target(), dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        if "list-type" in query:
            return self.reply(200, self.listing(path, query.get("prefix", ""), "delimiter" in query))
        try:
            with path.open("rb") as file:
                body, status = file.read(), os.fstat(file.fileno())
        except OSError:
            return self.reply(404, b"")
        headers = {"ETag": self.etag(status), "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True)}
        if "range" not in self.headers:
            return self.reply(200, body, headers)
        first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
        if first >= len(body):
            return self.reply(416, b"")
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return self.reply(206, body[first : last + 1], headers)

    do_HEAD = do_GET

    def do_PUT(self):
        path, body = self.target(), self.rfile.read(int(self.headers["content-length"]))
        path.parent.mkdir(parents=True, exist_ok=True)
        (new := self.server.folder / f".{threading.get_ident()}").write_bytes(body)
        try:
            (os.link if "if-none-match" in self.headers else os.replace)(new, path)
        except FileExistsError:
            return self.reply(412, b"")
        finally:
            new.unlink(missing_ok=True)
        return self.reply(200, b"", {"ETag": '"new"'})

    def do_DELETE(self):
        self.target().unlink(missing_ok=True)
        self.reply(204, b"")

    def do_POST(self):
        """Deletes objects, which obstore does in bulk."""
        bucket, body = self.target(), self.rfile.read(int(self.headers["content-length"])).decode()
        keys = re.findall("<Key>(.*?)</Key>", body)
        for key in keys:
            (bucket / key).unlink(missing_ok=True)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self.reply(200, f"<DeleteResult>{deleted}</DeleteResult>".encode())

    def target(self):
        return self.server.folder / urllib.parse.unquote(urllib.parse.urlsplit(self.record().path).path)[1:]

    def etag(self, status):
        return f'"{status.st_mtime_ns}-{status.st_size}"'

    def listing(self, bucket, prefix, one_level):
        items = {}
        for file in sorted(filter(Path.is_file, (bucket / prefix).rglob("*"))):
            try:
                key, status = str(file.relative_to(bucket)), file.stat()
            except FileNotFoundError:  # it was deleted meanwhile
                continue
            name, is_deeper, _ = key.removeprefix(prefix).partition("/")
            if one_level and is_deeper:
                items[name] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            else:
                when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
                fields = {"Key": key, "Size": status.st_size, "ETag": self.etag(status), "LastModified": when}
                items[key] = f"<Contents>{''.join(f'<{k}>{v}</{k}>' for k, v in fields.items())}</Contents>"
        return f"<ListBucketResult>{''.join(sorted(items.values()))}</ListBucketResult>".encode()

    def reply(self, status, body, headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def folder_as_store(folder):
    """Each subfolder is a bucket, for s3:// and http:// alike. It is far quicker than moto."""
    server = Server(_Objects)
    server.folder = folder
    return server


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""

    def with_headers(self, changes):
        """None removes a header."""
        return self._replace(headers={k: v for k, v in {**self.headers, **changes}.items() if v is not None})


def reply_of(status, body=b"", headers=None):
    return Reply(status, {"Content-Length": len(body), **(headers or {})}, body)


def s3_error(status, code, headers=None):
    return reply_of(status, f"<Error><Code>{code}</Code></Error>".encode(), headers)


class _Edited(_Recording, http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        request = self.record()
        self.rfile.read(int(request.headers.get("content-length", 0)))
        reply = self.server.edit(request, self.server.reply_to(request))
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            is_chunked = "Transfer-Encoding" in reply.headers
            self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(reply.body), reply.body) if is_chunked else reply.body)
            self.close_connection = reply.headers.get("Content-Length") != len(reply.body)

    do_HEAD = do_POST = do_GET


class ObjectServer(Server):
    """Serves a dict as any bucket, whatever its keys. `edit(request, reply)` returns the reply to send instead."""

    def __init__(self, objects, edit=lambda request, reply: reply, tls=None):
        self.objects, self.edit, self.tls, self.has_ranges = objects, edit, tls, True
        super().__init__(_Edited)
        self.url = self.url.replace("http", "https") if tls else self.url
        self.options = {"endpoint": self.url, "deadline": 20, **KEYS}

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def reply_to(self, request):
        path, _, query = request.path.partition("?")
        key, query = urllib.parse.unquote(path)[1:].partition("/")[2], dict(urllib.parse.parse_qsl(query))
        if "list-type" in query:
            return reply_of(200, self.listing(query.get("prefix", ""), "delimiter" in query))
        if (body := self.objects.get(key)) is None:
            return s3_error(404, "NoSuchKey")
        headers = {"ETag": f'"{zlib.crc32(body)}"', "Last-Modified": "Mon, 02 Jun 2025 00:00:00 GMT"}
        if "range" not in request.headers or not self.has_ranges:
            return reply_of(200, body, headers)
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
        return reply_of(206, body[first : last + 1], headers) if first < len(body) else reply_of(416)

    def listing(self, prefix, one_level):
        items = {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            name, is_deeper, _ = key.removeprefix(prefix).partition("/")
            if one_level and is_deeper:
                items[f"{name}/"] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            else:
                body = self.objects[key]
                fields = f'<Key>{escape(key)}</Key><Size>{len(body)}</Size><ETag>"{zlib.crc32(body)}"</ETag>'
                items[key] = f"<Contents>{fields}<LastModified>2025-06-02T00:00:00Z</LastModified></Contents>"
        return f"<ListBucketResult>{''.join(items.values())}</ListBucketResult>".encode()


class Authority(NamedTuple):
    bundle: str
    tls: ssl.SSLContext


def private_authority(folder):
    """Makes a certificate for 127.0.0.1. The one that signed it comes second in the bundle."""

    def certificate(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return (folder / f"{name}.pem").read_text()

    (folder / "bundle.pem").write_text(certificate("other") + certificate("root"))
    leaf = "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"
    certificate("server", "-CA", "root.pem", "-CAkey", "root.key", *leaf)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem", folder / "server.key")
    return Authority(str(folder / "bundle.pem"), tls)


def jsonl(ids):
    return b"".join(b'{"id": %d}\n' % each for each in ids)


def objects_of(kind, folder, rows=30):
    """Writes a dataset with an `id` column, and returns its files by their keys under "data"."""
    import pyarrow as pa

    table = pa.table({"id": range(rows)})
    if kind == "lance":
        import lance

        lance.write_dataset(table, folder)
    elif kind == "delta":
        import deltalake

        deltalake.write_deltalake(folder, table)
    else:
        import pyarrow.parquet as pq

        folder.mkdir(exist_ok=True)
        pq.write_table(table, folder / "a.parquet", row_group_size=rows // 3)
    return {f"data/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Forwarding(_Recording, http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.close_connection = self.server.stopped.is_set()
        fault = "drop" if self.close_connection else self.server.fault(self.record())
        if fault in ("stall", "drop"):
            self.server.stopped.wait(60 if fault == "stall" else 0)
            self.close_connection = True
            return
        status, headers, body = self.refusal(*fault) if isinstance(fault, tuple) else self.forward()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if fault == "garble":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall in the body") else body)
        if fault in ("cut", "stall in the body"):
            self.server.stopped.wait(0 if fault == "cut" else 60)
            self.close_connection = True

    do_HEAD = do_GET

    def refusal(self, status, code):
        """Like S3's, the body quotes the request's credentials."""
        quoted = f"{self.headers['Authorization']} {self.headers['x-amz-security-token']}"
        body = f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>".encode()
        return status, [("Content-Length", len(body)), ("Retry-After", "1")], body

    def forward(self):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream.removeprefix("http://"))) as upstream:
            upstream.request(self.command, self.path, headers=dict(self.headers))
            reply = upstream.getresponse()
            body = reply.read()
        headers = [pair for pair in reply.getheaders() if pair[0].lower() not in ("connection", "transfer-encoding")]
        return reply.status, headers + [("Content-Length", len(body))] * (not reply.getheader("Content-Length")), body


class Proxy(Server):
    """`fault(request)` returns None, (status, code), "drop", "cut", "garble", "stall" or "stall in the body"."""

    def __init__(self, upstream):
        self.upstream, self.fault = upstream, lambda request: None
        super().__init__(_Forwarding)


class Bucket:
    def __init__(self, proxy, name=None):
        self.proxy, self.name = proxy, name or f"test{os.urandom(6).hex()}"
        self.options = {"endpoint": proxy.url, **KEYS}
        self.client = _client(proxy.upstream)
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder, prefix="data"):
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{self.name}/{prefix}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def shards_fetched(self):
        return [request.path for request in self.proxy.requests if request.is_whole_shard]


@functools.cache
def _client(endpoint):
    import boto3
    from botocore.config import Config

    config = Config(request_checksum_calculation="when_required", s3={"addressing_style": "path"})
    keys = {f"aws_{name}": value for name, value in KEYS.items()}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", config=config, **keys)
