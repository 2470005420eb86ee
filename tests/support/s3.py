"""A real S3 server on loopback: moto's, in a process of its own so that it can be stopped."""

import sys

from support.emulators import serving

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

        self._server = serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p"])
        port, self.process = self._server.__enter__()
        self.options = {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{port}",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, **self.options)
        self.fs.mkdir("runs")
        return self

    def __exit__(self, *exception):
        self._server.__exit__(*exception)


def answer_for_s3(monkeypatch, answer):
    """Let `answer(method, request)` stand in for the server, for what is too large to emulate."""

    class Client:
        def __getattr__(self, method):
            async def call(**request):
                return answer(method, request)

            call.__name__ = method
            return call

    async def get_s3(fs, bucket=None):
        return Client()

    monkeypatch.setattr("s3fs.S3FileSystem.get_s3", get_s3)
