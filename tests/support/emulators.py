"""Azure Blob Storage, Google Cloud Storage and FTP, each served by a process on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

AZURITE = Path(__file__).parents[2] / ".venv-azurite/node_modules/.bin/azurite-blob"
# gcsfs may not ask Google who it is, nor what kind of bucket it has. It reads these at import.
GCS_ENVIRONMENT = {"NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


@contextmanager
def serving(command, **options):
    """Run a server, with a free port as the last word of its command. Gives port and process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], **quiet, **options) as process:
        try:
            while not _answers(port):
                assert process.poll() is None, f"{command} has ended"
                time.sleep(0.1)
            yield port, process
        finally:
            process.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def azure(folder):
    """Gives the options for Azurite, which has the container `runs`."""
    if not AZURITE.exists():
        pytest.skip("`make test-slow` installs Azurite")
    import adlfs

    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    account, key = "dummy", "ZHVtbXkta2V5LWZvci10ZXN0cw=="
    with serving(
        [AZURITE, *flags, "--blobHost", "127.0.0.1", "--blobPort"],
        env=os.environ | {"AZURITE_ACCOUNTS": f"{account}:{key}"},
        cwd=folder,
    ) as (port, _):
        endpoint = f"http://127.0.0.1:{port}/{account}"
        login = f"AccountName={account};AccountKey={key};BlobEndpoint={endpoint};"
        adlfs.AzureBlobFileSystem(connection_string=login).mkdir("runs")
        yield {"connection_string": login}


@contextmanager
def ftp(folder):
    """Gives the URL of a real FTP server, on which anyone may write."""
    command = [sys.executable, "-m", "pyftpdlib", "--write", "--interface", "127.0.0.1", "--port"]
    with serving(command, cwd=folder) as (port, _):
        yield f"ftp://127.0.0.1:{port}"


@contextmanager
def gcs(folder):
    """Gives the options for gcp-storage-emulator, which has the bucket `runs`."""
    start = [
        "start",
        "--no-store-on-disk",
        "--default-bucket",
        "runs",
        "--host",
        "127.0.0.1",
        "--port",
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        serving([sys.executable, "-m", "gcp_storage_emulator", *start], cwd=folder) as (port, _),
    ):
        for name, value in GCS_ENVIRONMENT.items():
            patch.setenv(name, value)
        # The emulator cannot cancel an upload, and gcsfs would go on asking for a minute.
        patch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        yield {"token": "anon", "project": "dummy", "endpoint_url": f"http://127.0.0.1:{port}"}
