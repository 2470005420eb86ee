"""Sealing a framework's folder, beside a plain read and sync of the same files.

python benchmarks/sealing.py [--gigabytes 0.5] [--files 8] [--rounds 7] [--directory DIR]

Each turn writes the files anew, untimed, so that they are in the page cache and not yet on the
disk. Sealing is all that happens when the block of ``save_folder`` ends.
"""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import ckptreg


def write(folder, files, data):
    for number in range(files):
        (folder / f"part_{number}").write_bytes(data)


def read_and_sync(folder, files, data):
    write(folder, files, data)
    start, buffer = time.perf_counter(), bytearray(2**20)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
            os.fsync(file.fileno())
    os.fsync(fd := os.open(folder, os.O_RDONLY))
    os.close(fd)
    return time.perf_counter() - start


def seal(folder, files, data):
    with ckptreg.Checkpointer(folder, {}) as ckpt:
        with ckpt.save_folder(0) as path:
            write(path, files, data)
            start = time.perf_counter()
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=0.5, help="of all the files together")
    parser.add_argument("--files", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7, help="after one to warm up")
    parser.add_argument("--directory", help="where to write; the temporary directory by default")
    options = parser.parse_args()
    data = os.urandom(int(options.gigabytes * 1e9 / options.files))
    times = {read_and_sync: [], seal: []}
    for number in range(options.rounds + 1):
        for contender in random.Random(number).sample(list(times), len(times)):
            folder = Path(tempfile.mkdtemp(dir=options.directory))
            times[contender].append(contender(folder, options.files, data))
            shutil.rmtree(folder)
            os.sync()
    plain, sealed = (statistics.median(seconds[1:]) for seconds in times.values())
    print(
        f"Sealing, to a plain read and sync: {sealed / plain:.2f} ({sealed:.3g} s to {plain:.3g} s)"
    )


if __name__ == "__main__":
    main()
