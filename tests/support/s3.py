"""A real S3 server on loopback: moto's, in a process of its own so that it can be stopped."""

import socket
import subprocess
import sys
import time

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
# Nothing may look for credentials anywhere else, least of all at a cloud's metadata address.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
}


class S3Server:
    """Use as a context manager, with `ENVIRONMENT` set. It starts with the bucket `runs`."""

    def __enter__(self):
        import s3fs

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{port}",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, **self.options)
        self.fs.mkdir("runs")
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
