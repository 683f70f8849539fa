"""As much of S3 as Arrow needs for a run folder, on loopback, with outages on demand."""

import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

DROPPED = 0  # in place of an HTTP status: the connection is closed without an answer
CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


def unchunked(stream):
    content = b""
    while size := int(stream.readline(), 16):
        content += stream.read(size + 2)[:-2]
    stream.readline()
    return content


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path).lstrip("/"), dict(parse_qsl(url.query, True))
        body = self.body()
        if (failure := self.server.failure) is not None:
            self.server.refused += 1
            if failure == DROPPED:
                self.close_connection = True
            else:
                code = CODES.get(failure)
                self.send(failure, f"<Error><Code>{code}</Code></Error>".encode() if code else b"")
        elif "list-type" in query:
            self.send(200, self.listing(f"{key.rstrip('/')}/", query.get("prefix", "")))
        elif self.command == "PUT":
            source = unquote(self.headers.get("x-amz-copy-source", "")).lstrip("/")
            objects[key] = objects[source] if source else body
            self.send(200, b"<CopyObjectResult/>" if source else b"")
        elif self.command == "POST":  # an upload in parts, of which there is only ever one
            tag = f"{'Initiate' if 'uploads' in query else 'Complete'}MultipartUploadResult"
            self.send(200, f"<{tag}><UploadId>1</UploadId></{tag}>".encode())
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.send(204)
        elif key in objects:
            first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
            self.send(200, objects[key][int(first) : int(last) + 1] if last else objects[key])
        else:
            self.send(404 if "/" in key else 200)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def body(self):
        """The SDK sends an upload in chunks of its own, within those of HTTP."""
        if self.headers.get("Transfer-Encoding") == "chunked":
            return unchunked(io.BytesIO(unchunked(self.rfile)))
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def listing(self, bucket, prefix):
        entries = {}
        for key, content in list(self.server.objects.items()):
            if key.startswith(bucket + prefix):
                name, slash, _ = key.removeprefix(bucket + prefix).partition("/")
                path = escape(prefix + name)
                entries[name] = (
                    f"<CommonPrefixes><Prefix>{path}/</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{path}</Key><Size>{len(content)}</Size></Contents>"
                )
        count = f"<KeyCount>{len(entries)}</KeyCount>"
        return f"<ListBucketResult>{count}{''.join(entries.values())}</ListBucketResult>".encode()

    def send(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_s3():
    """Yields the server. While its `failure` is set, every request gets that."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.objects, server.failure, server.refused = {}, None, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testers-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            yield server
        finally:
            server.shutdown()
