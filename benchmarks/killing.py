"""Kill a training job with SIGKILL at random moments, and count how its next start goes.

A job is a function of a directory and of ``report``. Before each step it reports how many steps
are saved, or -1 if its state is not that of so many steps.
"""

import os
import random
import signal
import tempfile
import time
from collections import Counter


def life(job, directory, phase):
    """Run in a fork of this warm process until killed, and give what it reported."""
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        try:
            job(directory, lambda step: os.write(write_end, b"%d\n" % step))
        finally:
            os._exit(1)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        first, start = pipe.readline(), time.perf_counter()
        second = pipe.readline()
        time.sleep(phase * (time.perf_counter() - start))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return [int(step) for step in (first + second + pipe.read()).split()]


def outcomes(job, parent):
    """What came of each kill. A run that is lost makes way for a new one."""
    phases = random.Random(0)
    while True:
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            steps = life(job, directory, phases.random())
            if len(steps) < 2:
                raise SystemExit("A fresh run ended before it could be killed.")
            for _ in range(25):  # Then anew, before the logs of all its lives pile up.
                finished, steps = steps[-1], life(job, directory, phases.random())
                if len(steps) < 2 or steps[0] < finished:
                    yield "failed" if len(steps) < 2 else "wrong state"
                    break
                yield "resumed"


def count_outcomes(jobs, kills, parent):
    """Kill each of the named jobs in turn, printing the counts on the way."""
    runs = {name: outcomes(job, parent) for name, job in jobs.items()}
    results = {name: Counter() for name in jobs}
    for done in range(1, kills + 1):
        for name, counts in results.items():
            counts[next(runs[name])] += 1
        if done % 25 == 0 or done == kills:
            for name, counts in results.items():
                parts = (f"{counts[o]} {o}" for o in ("resumed", "failed", "wrong state"))
                print(f"{name}: {done} kills, {', '.join(parts)}", flush=True)
    return results
