"""Upload a file in parts. s3fs sends one part at a time, so S3's own calls are made here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckptreg._errors import logger
from ckptreg._formats import threads

LANES = 8  # Requests in flight. botocore keeps ten connections, and the lease needs one.
LEAST_PART = 2**23
_MOST_PARTS = 9000  # S3 takes 10,000, and a file's size is known only roughly.
_MOST_IN_FLIGHT = 2**27  # Bytes. A driver may hold a copy or two of them.
_COPY_PART = 2**26


def part_size(file_size: int) -> int:
    return max(LEAST_PART, file_size // _MOST_PARTS)


def lanes_for(part_size: int) -> int:
    return max(1, min(LANES, _MOST_IN_FLIGHT // part_size))


def parts_of(pieces: Iterable[Any], size: int) -> Iterator[bytes]:
    """The same bytes in parts of one size, and a last one that may be shorter."""
    held: list[bytes] = []
    room = size
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*held, rest[:room]])
            held, room, rest = [], size, rest[room:]
        held.append(bytes(rest))  # A piece is good only until the next is made.
        room -= len(rest)
    if room < size:
        yield b"".join(held)


def upload_to_s3(
    fs: Any, path: str, pieces: Iterable[Any], size_hint: int, confirm: Callable[[], None]
) -> None:
    """Upload a large file. It shows only if ``confirm``, which is called last, does not raise."""
    size = part_size(size_hint)
    requests = ({"Body": part} for part in parts_of(pieces, size))
    _assemble(fs, path, "upload_part", requests, lanes_for(size), confirm)


def copy_in_s3(fs: Any, source: str, path: str, size: int, confirm: Callable[[], None]) -> None:
    """Copy a large file on the server."""
    bucket, key, _ = fs.split_path(source)
    step = max(_COPY_PART, size // _MOST_PARTS)
    ranges = (f"bytes={start}-{min(start + step, size) - 1}" for start in range(0, size, step))
    requests = (
        {"CopySource": {"Bucket": bucket, "Key": key}, "CopySourceRange": r} for r in ranges
    )
    _assemble(fs, path, "upload_part_copy", requests, LANES, confirm)


def _assemble(
    fs: Any,
    path: str,
    method: str,
    requests: Iterable[dict[str, Any]],
    lanes: int,
    confirm: Callable[[], None],
) -> None:
    # `call_s3` adds the user's `s3_additional_kwargs`, such as encryption, and it retries.
    bucket, key, _ = fs.split_path(path)
    upload = {"Bucket": bucket, "Key": key, **fs.req_kw}
    upload["UploadId"] = fs.call_s3("create_multipart_upload", **upload)["UploadId"]

    def send(numbered: tuple[int, dict[str, Any]]) -> dict[str, Any]:
        number, request = numbered
        answer = fs.call_s3(method, **upload, **request, PartNumber=number)
        answer = answer.get("CopyPartResult", answer)
        receipt = {name: answer[name] for name in ("ETag", "ChecksumSHA256") if name in answer}
        return {"PartNumber": number, **receipt}

    try:
        parts = list(threads.ahead(send, enumerate(requests, 1), lanes))
        confirm()
        fs.call_s3("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
    except BaseException:
        try:
            fs.call_s3("abort_multipart_upload", **upload)
        except Exception as error:  # The first failure matters more. Its text may hold a secret.
            logger.warning("A failed upload has left parts in S3: %s.", type(error).__name__)
        raise
