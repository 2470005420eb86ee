"""Tell a file's format by its content."""

from __future__ import annotations

import re

from ckptreg._errors import CorruptCheckpointError
from ckptreg._formats import safetensors, shared, torch_legacy, torch_zip
from ckptreg._formats.blob import Blob
from ckptreg._formats.contents import Contents, no_collection, reading

# What people end up with when they think that they have a checkpoint.
_IMPOSTORS = {
    rb"\Z": "is empty. The save or download that made it did not finish; get it again.",
    rb"\0{64}|\0+\Z": "starts with nothing but zeros, as a crash or a failed copy can leave a "
    "file. Copy or download it again, or use an earlier checkpoint.",
    rb"(\xef\xbb\xbf)?version https://git-lfs": "is a Git LFS pointer, not the file that it "
    "points to. Run `git lfs pull` in its repository.",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "is an HTML or XML page, such as a sign-in or error page, "
    "not a checkpoint. Download it again from a direct link.",
    rb"(\xef\xbb\xbf)?\s*\{\s*\"": "is JSON text, not a checkpoint. If it is a config or an error "
    "from a server, get the weights themselves. An index of shards is read from its folder.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": "is compressed. Unpack it first.",
    rb"\x89HDF|\x93NUMPY|GGUF": "is an HDF5, numpy or GGUF file. Convert it to torch's format or "
    "to safetensors first.",
}


def parse(blob: Blob) -> Contents:
    """Parse any checkpoint file. The result owns the blob, which is closed on an error."""
    try:
        with reading(blob.name), no_collection():
            contents = _parse(blob)
            contents.data, contents.references = shared.without_tables(contents.data, blob)
            return contents
    except BaseException:
        blob.close()
        raise


def _parse(blob: Blob) -> Contents:
    head = blob.read(0, min(blob.size, 512))
    if head[4:9] == b"\0\0\0\0{":
        return safetensors.parse(blob)
    if head.startswith(b"PK"):
        return torch_zip.parse(blob)
    if head[257:262] == b"ustar":
        return torch_legacy.parse_tar(blob)
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, head):
            raise CorruptCheckpointError(f"{blob.name} {what}")
    if not re.match(rb"\x80[\x02-\x05]|[L(}\]c]", head):
        raise CorruptCheckpointError(
            f"{blob.name} is not a checkpoint, or its start is damaged: it begins with "
            f"{head[:16]!r}. ckptreg reads torch's formats, TorchScript and safetensors."
        )
    return torch_legacy.parse_stream(blob)
