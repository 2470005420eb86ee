"""A real S3 server on loopback, SeaweedFS, behind a relay that makes it seem distant."""

from __future__ import annotations

import json
import multiprocessing
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

WEED = Path(__file__).parents[1] / ".venv-s3/bin/weed"
HOST = "127.0.0.1"
DELAY = 0.02  # Seconds for each request.
RATE = 90e6  # Bytes a second for each connection, each way.
KEY, SECRET = "dummy-access-key", "dummy-secret-key"


@contextmanager
def distant_s3(folder: Path) -> Iterator[dict[str, Any]]:
    """Gives the ``storage_options`` of a server that has the bucket ``runs``."""
    import s3fs

    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    with _seaweed(folder) as port, socket.create_server((HOST, 0), backlog=64) as listener:
        relay = multiprocessing.get_context("fork").Process(target=_relay, args=(listener, port))
        relay.start()
        try:
            url = f"http://{HOST}:{listener.getsockname()[1]}"
            options = {"key": KEY, "secret": SECRET, "endpoint_url": url}
            s3fs.S3FileSystem(**options).mkdir("runs")
            yield options
        finally:
            relay.kill()


@contextmanager
def _seaweed(folder: Path) -> Iterator[int]:
    if not WEED.exists():
        raise SystemExit(f"{WEED} is missing. `make benchmark` installs it.")
    names = [
        f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    with ExitStack() as probes:
        free = [probes.enter_context(socket.create_server((HOST, 0))) for _ in names]
        ports = {name: probe.getsockname()[1] for name, probe in zip(names, free, strict=True)}
    login = {"accessKey": KEY, "secretKey": SECRET}
    user = {"name": "benchmark", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = [WEED, "server", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=."]
    command += [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-volume.max=32"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    log = folder / "server.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as server:
        try:
            while not _answers(ports["s3.port"]):
                if server.poll() is not None:
                    raise SystemExit(f"The S3 server has ended:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _relay(listener: socket.socket, port: int) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection((HOST, port))
        asked = threading.Event()
        for ends in ((client, server, asked, True), (server, client, asked, False)):
            threading.Thread(target=_carry, args=ends, daemon=True).start()


def _carry(
    source: socket.socket, target: socket.socket, asked: threading.Event, is_request: bool
) -> None:
    """Pass bytes on at the capped rate. The first bytes of each answer are delayed."""
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer, free_at = memoryview(bytearray(2**19)), 0.0
    with suppress(ConnectionError):
        while count := source.recv_into(buffer):
            if is_request:
                asked.set()
            elif asked.is_set():
                asked.clear()
                time.sleep(DELAY)
            # A little credit is kept, or each late wake-up would lower the rate.
            free_at = max(free_at, time.perf_counter() - 0.005) + count / RATE
            time.sleep(max(0, free_at - time.perf_counter()))
            target.sendall(buffer[:count])
    with suppress(OSError):  # The other end may have gone already.
        target.shutdown(socket.SHUT_WR)
