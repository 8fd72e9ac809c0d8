"""A real S3 server on loopback, and a proxy in front of it that counts requests and cuts connections."""

import json
import re
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_KEY, _SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]


class Store:
    @property
    def flags(self):
        pairs = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in self.options.items())
        return [part for pair in pairs for part in ("--storage-option", pair)]

    @property
    def filesystem(self):
        import fsspec

        return fsspec.filesystem(self.protocol, **self.options)


@dataclass
class S3(Store):
    port: int
    protocol = "s3"

    @property
    def options(self):
        return {
            "key": _KEY,
            "secret": _SECRET,
            "endpoint_url": f"http://{LOOPBACK}:{self.port}",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"proxies": {}, "retries": {"max_attempts": 1}},
        }

    def folder(self):
        return f"s3://bucket/{uuid.uuid4().hex}"


@contextmanager
def seaweed(program, folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    flags = {
        **dict(zip(names, ports, strict=True)),
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), LOOPBACK),
        "dir": folder,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.raftHashicorp": "true",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 30,
        "volume.minFreeSpace": 0,
    }
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            server = S3(ports[0])
            _wait_until_writable(server, process, folder / "log")
            yield server
        finally:
            process.kill()


def _wait_until_writable(server, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(Exception):
            socket.create_connection((LOOPBACK, server.port)).close()
            with suppress(FileExistsError):
                server.filesystem.call_s3("create_bucket", Bucket="bucket")
            server.filesystem.pipe_file("bucket/ready", b"ready")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


class Proxy(S3):
    """`cut(direction, after, times)` drops connections once that many more bytes have passed.

    Each request is held for `delay` seconds. `depth` is the longest chain of requests, each begun
    after the one before was answered.
    """

    delay = depth = 0

    def __init__(self, server):
        self._upstream = server.port
        self._listener = socket.create_server((LOOPBACK, 0))
        super().__init__(self._listener.getsockname()[1])
        self.requests, self.downloaded, self.uploaded, self.cuts = [], 0, 0, 0
        self._plan = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, direction, after, times):
        self._plan = [direction, after, times]

    def mend(self):
        self._plan = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection((LOOPBACK, self._upstream))
                own_depth = [0]
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for route in ((client, server, "up", own_depth), (server, client, "down", own_depth)):
                    threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _pump(self, source, target, direction, own_depth):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if direction == "up":
                    self.uploaded += len(data)
                    if request := re.match(rb"([A-Z]+ /\S*) HTTP/1\.1\r\n", data):
                        self.requests.append(request[1].decode())
                        own_depth[0] = self.depth + 1
                        time.sleep(self.delay)
                else:
                    self.depth = max(self.depth, own_depth[0])
                    self.downloaded += len(data)
                if (plan := self._plan) and plan[0] == direction and plan[2] > 0 and len(data) > 4096:
                    plan[1] -= len(data)
                    if plan[1] < 0:
                        plan[2] -= 1
                        self.cuts += 1
                        break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
