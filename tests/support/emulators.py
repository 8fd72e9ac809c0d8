"""Stand-ins on loopback: Google's and Azure's stores, a web server, and FUSE mounts."""

import base64
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.oracles import absent, need, need_program
from tests.support.servers import LOOPBACK, Store, free_ports


@dataclass
class Emulated(Store):
    protocol: str
    options: dict

    def folder(self):
        return f"{self.protocol}://bucket/{uuid.uuid4().hex}"


@contextmanager
def _serving(command, port, **options):
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            for _ in range(600):
                with suppress(OSError):
                    socket.create_connection((LOOPBACK, port)).close()
                    break
                assert process.poll() is None, f"{command[0]} did not start"
                time.sleep(0.2)
            yield
        finally:
            process.kill()


@contextmanager
def gcs():
    need("gcp_storage_emulator")
    # The emulator answers 501 when an upload is cancelled, and gcsfs would insist for half a minute.
    retry = need("gcsfs.retry")
    retry.errs = [status for status in retry.errs if int(status) != 501]
    (port,) = free_ports(1)
    flags = "--host", LOOPBACK, "--port", str(port), "--in-memory", "--default-bucket", "bucket", "-q"
    with _serving([sys.executable, "-m", "gcp_storage_emulator", "start", *flags], port):
        yield Emulated("gs", {"token": "anon", "endpoint_url": f"http://{LOOPBACK}:{port}"})


@contextmanager
def azure():
    adlfs, (port,), key = need("adlfs"), free_ports(1), base64.b64encode(b"dummy").decode()
    flags = "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"
    command = [need_program("azurite-blob"), "--blobHost", LOOPBACK, "--blobPort", str(port), *flags]
    with _serving(command, port, env=os.environ | {"AZURITE_ACCOUNTS": f"test:{key}"}):
        text = f"AccountName=test;AccountKey={key};BlobEndpoint=http://{LOOPBACK}:{port}/test"
        adlfs.AzureBlobFileSystem(connection_string=text).mkdir("bucket")
        yield Emulated("az", {"connection_string": text})


@contextmanager
def mounted(kind, real, mount):
    """`bindfs` has locks that no other mount sees. `rclone` is like a mounted bucket."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        absent("/dev/fuse")
    unmount, command = need_program("fusermount3"), [need_program(kind)]
    if kind == "rclone":
        command += ["mount", "--config", "/dev/null", "--vfs-cache-mode", "off", "--daemon"]
    real.mkdir(exist_ok=True)
    mount.mkdir()
    subprocess.run([*command, real, mount], check=True)
    try:
        yield mount
    finally:
        subprocess.run([unmount, "-uz", mount], check=True)


class Web(ThreadingHTTPServer):
    """Serves a folder. `features` says which of ranges, length, etag and date it has."""

    def __init__(self, folder, features=("ranges", "length", "etag", "date")):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder, self.features, self.requests = Path(folder), features, []
        self.answer = lambda path: None  # A status, or (status, JSON text), to give in place of the file.
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, headers = self.server, {}
        server.requests.append(self.path)
        file, answer = server.folder / self.path.partition("?")[0].lstrip("/"), server.answer(self.path)
        if answer or not file.is_file():
            status, text = answer if isinstance(answer, tuple) else (answer or 404, "")
            body = text.encode()
        else:
            status, body, stat = 200, file.read_bytes(), file.stat()
            headers = {
                "etag": ("ETag", f'"{stat.st_mtime_ns}"'),
                "date": ("Last-Modified", formatdate(stat.st_mtime, usegmt=True)),
            }
            if "ranges" in server.features and (
                span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            ):
                headers["ranges"] = "Content-Range", f"bytes {span[1]}-{span[2]}/{len(body)}"
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for feature, header in (headers | {"length": ("Content-Length", len(body))}).items():
            if feature in server.features:
                self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
