"""mmengine's storage backends, such as Petrel, served to the core as fsspec file systems."""

from __future__ import annotations

import io
from typing import Any

import fsspec
from mmengine.fileio import get_file_backend
from mmengine.fileio.backends import prefix_to_backends

from ckptreg import ConfigError
from ckptreg._run.index import INDEX
from ckptreg._storage.lease import LEASE
from ckptreg._storage.sources import Source, StorageOptions

_LOCAL = (None, "local", "disk")


def storage(
    out_dir: Source | None, backend_args: StorageOptions, storage_options: StorageOptions
) -> tuple[Source | None, StorageOptions]:
    """The ``out_dir`` and the ``storage_options`` that the core is to use.

    fsspec serves a URL that it knows, unless ``backend_args`` names a backend of mmengine's.
    """
    arguments = {key: value for key, value in (backend_args or {}).items() if key != "prefix"}
    name = arguments.pop("backend", None)
    scheme, rest = fsspec.core.split_protocol(str(out_dir))
    if scheme in (None, "file"):
        if name not in _LOCAL:
            raise ConfigError(f"The backend {name!r} needs a URL as out_dir, not {out_dir!r}.")
        return out_dir, storage_options
    known = scheme in fsspec.available_protocols()
    if name is None and (known or scheme not in prefix_to_backends):
        return out_dir, {**arguments, **(storage_options or {})}
    try:
        backend = get_file_backend(out_dir, backend_args=dict(backend_args or {}))
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"mmengine has no working backend for {out_dir}: {error!r}. To go through fsspec, "
            "leave backend_args out and give storage_options."
        ) from error
    protocol = name if known else scheme  # fsspec's own driver stays for everybody else.
    fields = {"protocol": protocol, "backend": backend, "scheme": scheme}
    fsspec.register_implementation(protocol, type("Backend", (_Backend,), fields), clobber=True)
    return f"{protocol}://{rest}", storage_options


class _Backend(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """One of mmengine's backends. It moves only whole files, and cannot tell their sizes."""

    backend: Any
    scheme: str
    is_object_store = True  # A file shows only once it is whole, so it needs no temporary name.

    def _url(self, path: str) -> str:
        # Some backends list no dotfiles, and a writer has to see who has the lease.
        listable = self._strip_protocol(path).replace(f"{LEASE}/.", f"{LEASE}/")
        return f"{self.scheme}://{listable}"

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[dict[str, Any]]:
        if not self.backend.isdir(self._url(path)):
            raise FileNotFoundError(path)
        names = set(self.backend.list_dir_or_file(self._url(path), list_dir=False))
        # Some backends list no dotfiles, and a run whose index seems lost holds all its files.
        if self.backend.isfile(self._url(f"{path}/{INDEX}")):
            names.add(INDEX)
        return [{"name": f"{path}/{name}", "type": "file", "size": 0} for name in sorted(names)]

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if not self.backend.isfile(self._url(path)):
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": 0}

    def rm_file(self, path: str) -> None:
        self.info(path)
        self.backend.remove(self._url(path))

    def open(self, path: str, mode: str = "rb", **options: Any) -> io.BytesIO:
        if mode == "wb":
            return _Upload(self.backend, self._url(path))
        self.info(path)
        return io.BytesIO(self.backend.get(self._url(path)))


class _Upload(io.BytesIO):
    """Sends nothing until it is whole."""

    def __init__(self, backend: Any, url: str) -> None:
        super().__init__()
        self._backend, self._url = backend, url

    def close(self) -> None:
        if not self.closed:
            self._backend.put(self.getvalue(), self._url)
            self.discard()

    def discard(self) -> None:
        super().close()

    def __del__(self) -> None:
        self.discard()  # The default is to close, which would send half a file.
