"""Random lives of a run, against a model that is two dicts."""

import os
import random
import shutil

import pytest

from support import faults
from support.faults import POLICIES, Run, surroundings, value_in, values_under


class Life:
    def __init__(self, directory, policy, seed):
        self.directory, self.policy, self.random = directory, policy, random.Random(seed)
        self.values, self.scores = {}, {}  # By step, on the one line of history.
        self.set_aside, self.position, self.saves = set(), 0, 0
        self.run = Run(directory, policy)

    def kept(self):
        return [checkpoint.step for checkpoint in self.run.ckpt.history]

    def new_score(self):
        return self.random.randint(1, 6) + self.saves // 4

    def plan(self, step):
        """A save's arguments, and what it does to the model."""
        self.saves += 1
        score, value = self.random.choice([None, self.new_score()]), self.saves
        later = {self.values[s] for s in self.kept() if s > min(self.position, step - 1)}

        def happen():
            last = min(self.position, step - 1)
            self.values = {s: v for s, v in self.values.items() if s <= last} | {step: value}
            self.scores = {s: v for s, v in self.scores.items() if s <= last}
            self.scores |= {step: score} if score else {}
            self.set_aside |= later
            self.position = step

        return (step, score, value), happen

    def save(self, step=None):
        arguments, happen = self.plan(step or self.position + self.random.randint(1, 2))
        self.run.save(*arguments)
        happen()

    def earlier_step(self):
        return self.random.randint(1, self.position - 1) if self.position > 1 else None

    def go_back(self):
        self.save(self.earlier_step())

    def roll_back(self):
        whole = [c for c in self.run.ckpt.history if not c.path.name.startswith("best")]
        checkpoint = self.random.choice(whole)
        assert self.run.resume(checkpoint.path) == (checkpoint.step, self.values[checkpoint.step])
        self.position = checkpoint.step
        self.save()
        assert checkpoint.step in self.kept()

    def score_late(self):
        if unscored := [step for step in self.kept() if step not in self.scores]:
            step = self.random.choice(unscored)
            self.scores[step] = self.new_score()
            self.run.record(step, self.scores[step])

    def restart(self):
        self.run.ckpt.close()
        self.run = Run(self.directory, self.policy)
        return self.run.resume()

    def requeue(self):
        assert self.restart() == (self.position, self.values[self.position])

    def lose_the_index(self):
        self.save()  # Which repeats the late scores.
        (self.directory / ".ckptreg.json").unlink()
        self.requeue()

    def crash(self):
        """Go on from a copy of the directory, taken at a random moment of a save."""
        step = self.random.choice([None, self.earlier_step()]) or self.position + 1
        (arguments, happen), frozen = self.plan(step), self.directory.with_name("frozen")
        with faults.fault_at(
            self.random.randrange(24),
            lambda: shutil.copytree(self.directory, frozen, symlinks=True),
        ):
            self.run.save(*arguments)
        self.run.ckpt.close()
        if frozen.exists():
            shutil.rmtree(self.directory)
            os.rename(frozen, self.directory)
        if self.restart() == (step, arguments[2]):
            happen()
        self.requeue()

    def check(self, best_before):
        history = self.run.ckpt.history
        assert history[-1].step == self.position
        for checkpoint in history:
            assert value_in(checkpoint.path) == self.values[checkpoint.step]
            assert checkpoint.metrics.get("score") == self.scores.get(checkpoint.step)
        assert history.best_score("score") == max(self.scores.values(), default=None)
        self.run.assert_names_right()
        if not history.best("score"):
            assert not list(self.directory.glob("best*"))
        if self.run.ckpt.layout.best and best_before:
            step, value, score = best_before
            if self.values.get(step) == value:  # Only going back may cost the best.
                assert history.best("score").metrics["score"] >= score
        best = history.best("score")
        return best and (best.step, self.values[best.step], self.scores[best.step])


LIVES = [
    pytest.param(policy, seed, marks=pytest.mark.slow if seed or policy != "default" else [])
    for seed in range(2)
    for policy in POLICIES
]


@pytest.mark.parametrize(("policy", "seed"), LIVES)
def test_a_run_follows_the_model(policy, seed, tmp_path):
    with surroundings(policy):
        life, best = Life(tmp_path / "run", policy, f"{policy} {seed}"), None
        events = [life.save] * 4 + [life.score_late, life.crash] * 2
        events += [life.go_back, life.roll_back, life.requeue, life.lose_the_index]
        for event in [life.save, *life.random.choices(events, k=40)]:
            print(event.__name__, life.position, life.kept())
            event()
            best = life.check(best)
        assert life.set_aside <= values_under(life.directory / "set_aside")
        life.run.ckpt.close()
