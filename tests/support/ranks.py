"""Real gloo processes on loopback, forked from a server that has torch imported already."""

import datetime
import gc
import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

import ckptreg

_CONTEXT = multiprocessing.get_context("forkserver")
# The server imports these once, or else every rank would.
_CONTEXT.set_forkserver_preload(
    [
        "ckptreg._session.checkpointer",
        "portalocker",
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torchdata.stateful_dataloader",
    ]
)


def on_ranks(size, function, *arguments):
    """Each rank's `function(rank, *arguments)`, or None for one that was killed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = (function.__code__.co_filename, function.__name__, arguments, dict(os.environ))
    pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(size)]
    processes = [
        _CONTEXT.Process(target=_main, args=(rank, size, port, job, sender))
        for rank, (_, sender) in enumerate(pipes)
    ]
    for process, (_, sender) in zip(processes, pipes, strict=True):
        process.start()
        sender.close()
    try:
        outcomes = [_receive(receiver) for receiver, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def _receive(receiver):
    assert receiver.poll(200), "a rank hangs"
    try:
        return pickle.loads(receiver.recv_bytes())
    except EOFError:
        return None, None


def _main(rank, size, port, job, sender):
    gc.freeze()  # Or the first collection would copy the server's whole heap.
    file, name, arguments, environment = job
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    os.environ["LOCAL_RANK"] = "0"  # As with one process on each of several nodes.
    torch.set_num_threads(1)
    torch.manual_seed(0)  # So that models which the ranks build alike are replicas.
    warnings.simplefilter("error", ckptreg.CheckpointWarning)
    timeout = datetime.timedelta(seconds=120)
    try:
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, size, rank)
        outcome = runpy.run_path(file)[name](rank, *arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    sender.send_bytes(pickle.dumps(outcome))
    time.sleep(20 if outcome[1] else 300)  # Until killed: the others may still need its store.
