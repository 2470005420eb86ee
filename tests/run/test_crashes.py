"""Whenever a writer fails or dies, the last finished save is there and the names come right."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import time

import pytest

import ckptreg
from support import faults
from support.faults import POLICIES, Run, surroundings, value_in, values_under

SMALL, LARGE = 4, 2**21 + 1  # The second is written through the ring of direct buffers.

# After steps 3 (the best), 5 and 6: what is done, and the (step, value) that it leads to.
CHANGES = {
    "save": (lambda run: run.save(7, 0.9), (7, 7)),
    "replace": (lambda run: run.save(6, 0.9, value=60), (6, 60)),
    "record": (lambda run: run.record(6, 0.9), (6, 6)),
    "go_back": (lambda run: run.save(4, 0.9, value=40), (4, 40)),
    "go_back_over": (lambda run: run.save(3, 0.9, value=30), (3, 30)),
}


def cases():
    for policy, change, how in itertools.product(POLICIES, CHANGES, ["fail", "kill"]):
        if how == "kill" and change in ("replace", "go_back_over"):
            continue
        quick = how == "fail" and policy == "default" and change in ("save", "go_back")
        yield pytest.param(
            policy, change, how, False, SMALL, marks=[] if quick else pytest.mark.slow
        )
        if change == "save" and how == "fail":
            yield pytest.param(policy, change, how, True, SMALL, marks=pytest.mark.slow)
    for how, background in itertools.product(["fail", "kill"], [False, True]):
        yield pytest.param("xclip", "save", how, background, LARGE, marks=pytest.mark.slow)


@pytest.mark.parametrize(("policy", "change", "how", "background", "size"), list(cases()))
def test_a_fault_at_each_file_operation(policy, change, how, background, size, tmp_path):
    act, after = CHANGES[change]
    directory, pristine = tmp_path / "run", tmp_path / "pristine"

    def attempt(number, fault):
        run = Run(directory, policy, background, size)
        run.resume()
        with run, faults.fault_at(number, fault):
            act(run)

    with surroundings(policy):
        with Run(directory, policy, size=size) as run:
            run.save(3, 0.5), run.save(5, 0.2), run.save(6)
        shutil.copytree(directory, pristine, symlinks=True)
        before = values_under(directory)
        for number in itertools.count():
            if how == "kill":
                status = faults.outcome(faults.fork(lambda n=number: attempt(n, faults.die)))
                assert status in (0, -signal.SIGKILL)
                finished = status == 0
            else:
                finished = _finishes(attempt, number)
            with Run(directory, policy, size=size) as run:
                resumed = run.resume()
                assert resumed in ([after] if finished else [(6, 6), after]), number
                run.assert_names_right()
                if change.startswith("go_back"):
                    later = {value for value in before if value >= after[0]}
                    assert later <= values_under(directory), number
                elif run.ckpt.layout.best:
                    assert run.ckpt.history.best("score").step in (3, after[0])
                run.save(resumed[0] + 1, 0.1, value=99)
                run.assert_names_right()
            with Run(directory, policy, size=size) as run:
                assert run.resume() == (resumed[0] + 1, 99)
            if finished:
                break
            shutil.rmtree(directory)
            shutil.copytree(pristine, directory, symlinks=True)
    assert number >= 5


def _finishes(attempt, number):
    struck = []
    try:
        attempt(number, lambda: (struck.append(True), faults.no_space()))
    except ckptreg.StorageError:
        return False
    assert not struck, "the error was swallowed"
    return True


@pytest.mark.parametrize("policy", ["default", "ovsegmentor"])
def test_the_same_writer_carries_on_after_a_failed_save(policy, tmp_path):
    for number in itertools.count():
        directory = tmp_path / str(number)
        with surroundings(policy), Run(directory, policy) as run:
            run.save(1, 0.5)
            try:
                with faults.fault_at(number, faults.no_space):
                    run.save(2, 0.6)
                break
            except ckptreg.StorageError:
                run.save(3, 0.1)
            run.assert_names_right()
            assert not (directory / "set_aside").exists()
    assert number >= 5


def test_a_going_back_that_was_cut_off_is_not_forgotten_by_the_next_index(tmp_path):
    def stop_before_setting_aside(name, *args):
        if name == "mkdir":
            faults.no_space()

    with surroundings("swin"):
        with Run(tmp_path, "swin") as run:
            run.save(5), run.save(6)
            with faults.before_each_operation(stop_before_setting_aside):  # noqa: SIM117
                with pytest.raises(ckptreg.StorageError):
                    run.save(1)
        with Run(tmp_path, "swin") as run:
            run.ckpt.pin(1)
        assert Run(tmp_path, "swin").resume() == (1, 1)


@pytest.mark.parametrize("removed_by_hand", [None, "step_3.pth", "step_6.pth"])
def test_a_file_replaced_by_one_of_its_size_is_not_taken_for_the_old_one(removed_by_hand, tmp_path):
    def cut_off_a_going_back(directory, padding):
        arrived = []

        def stop_once_the_file_is_in_place(name, *args):
            if arrived:
                faults.no_space()
            if name == "replace" and args[1] == directory / "step_3.pth":
                arrived.append(True)

        with Run(directory) as run:
            run.save(3, 0.5, extra={"padding": "x" * 256}), run.save(6, 0.2)
        size = (directory / "step_3.pth").stat().st_size
        if removed_by_hand:
            (directory / removed_by_hand).unlink()
        with (
            Run(directory) as run,
            faults.before_each_operation(stop_once_the_file_is_in_place),
            pytest.raises(ckptreg.StorageError),
        ):
            run.save(3, 0.1, value=30, extra={"padding": "x" * padding})
        return (directory / "step_3.pth").stat().st_size == size

    with surroundings("default"):
        paddings = range(0, 512, 32)  # Sizes go in steps of 64.
        directory = next(d for n in paddings if cut_off_a_going_back(d := tmp_path / str(n), n))
        with Run(directory) as run:
            assert [(c.step, c.metrics) for c in run.ckpt.history] == [(3, {"score": 0.1})]
            assert run.resume() == (3, 30)


@pytest.mark.parametrize("best_removed", [False, True])
@pytest.mark.parametrize(
    ("restart", "index"),
    [
        (True, "lost"),
        pytest.param(True, "damaged", marks=pytest.mark.slow),
        pytest.param(False, "lost", marks=pytest.mark.slow),
        pytest.param(False, "damaged", marks=pytest.mark.slow),
    ],
)
def test_the_best_name_does_not_stay_on_an_unscored_replacement(
    restart, index, best_removed, tmp_path
):
    outcomes = set()
    with surroundings("default"):
        for number in itertools.count():
            directory = tmp_path / str(number)
            run = Run(directory)
            run.save(1, 0.5), run.save(2, 0.2)
            if restart:
                run.ckpt.close()
            path = directory / ".ckptreg.json"
            path.unlink() if index == "lost" else path.write_text("{")
            if best_removed:
                (directory / "step_1.pth").unlink()
            with (
                Run(directory) if restart else run as run,
                faults.fault_at(number, faults.no_space) as reached,
                contextlib.suppress(ckptreg.StorageError),
            ):
                run.save(1, value=10)
            with Run(directory) as run:
                resumed = run.resume()
                outcomes.add((resumed, *map(value_in, directory.glob("best*"))))
            if len(reached) <= number:
                break
    assert outcomes == {((2, 2), 2 if best_removed else 1), ((1, 10),)}


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("policy", POLICIES)
def test_sigkill_at_random_moments(policy, background, tmp_path):
    def train():
        run = Run(tmp_path, policy, background, 2**14)
        for step in itertools.count(run.ckpt.resume().next_step):
            run.save(step, 1 + step * 7 % 11 + step / 8)
            os.write(write_end, b"%d\n" % step)

    delays = random.Random(policy)
    with surroundings(policy):
        Run(tmp_path / "warm", policy).save(0)
        for _ in range(4):
            read_end, write_end = os.pipe()
            pid = faults.fork(train)
            os.close(write_end)
            with open(read_end) as pipe:
                first = pipe.readline()
                time.sleep(delays.uniform(0, 0.03))
                os.kill(pid, signal.SIGKILL)
                assert faults.outcome(pid) == -signal.SIGKILL
                finished = int((first + pipe.read()).split()[-1])
            with Run(tmp_path, policy, size=2**14) as run:
                step, value = run.resume()
                assert finished <= step == value
                run.assert_names_right()


@pytest.mark.skipif(sys.platform != "linux", reason="finds a descriptor's path in /proc")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("policy", POLICIES)
def test_nothing_is_renamed_or_deleted_on_the_strength_of_what_is_not_synced(
    policy, change, tmp_path
):
    """A power cut may undo whatever is not synced, in any order."""
    synced, unsynced, arrived = set(), set(), []

    def check(name, *args):
        if name == "fsync":
            path = os.readlink(f"/proc/self/fd/{args[0]}")
            synced.add(path), unsynced.discard(path)
        elif name in ("replace", "unlink", "mkdir"):
            paths = [str(path) for path in args[: 1 + (name == "replace")]]
            assert not unsynced, (name, paths)
            if name == "replace" and "ckptreg-tmp" in paths[0]:
                assert os.path.islink(paths[0]) or paths[0] in synced
                arrived.append(paths[1])
            if name == "unlink":
                assert arrived
            else:
                unsynced.update(map(os.path.dirname, paths))

    with surroundings(policy), Run(tmp_path.resolve(), policy) as run:
        run.save(3, 0.5), run.save(5, 0.2), run.save(6)
        with faults.before_each_operation(check):
            CHANGES[change][0](run)
        assert arrived
        assert not unsynced


def test_the_runner_up_survives_a_new_best_that_takes_its_only_name(tmp_path):
    layout, model = ckptreg.Layout(best_kind="file"), Run(tmp_path / "unused").model
    plugins = [{**faults.BEST, "k": 2}]
    with ckptreg.Checkpointer(tmp_path, {"model": model}, plugins=plugins, layout=layout) as ckpt:
        for step in range(3):
            model["w"].data.fill_(step)
            ckpt.save(step, {"score": step}, only_if_best=True)
        assert [value_in(checkpoint.path) for checkpoint in ckpt.history] == [1, 2]
