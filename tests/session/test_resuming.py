"""A resume is complete, says what it left out, or changes nothing."""

import collections
import pathlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import ckptreg
from support.reference import Attributes
from support.runs import assert_same, fill, filled_with, network, snapshot, train, training


def save(directory, state, step=0, **options):
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        return ckpt.save(step).path


def resume(directory, state, plugins=(), **options):
    with ckptreg.Checkpointer(directory, state, plugins=plugins) as ckpt:
        return ckpt.resume(**options)


def refused(directory, state, message, **options):
    before = snapshot(state)
    with pytest.raises(ckptreg.MismatchError, match=message):
        resume(directory, state, **options)
    assert_same(snapshot(state), before)


def layers(*order):
    return nn.Sequential(collections.OrderedDict((name, nn.Linear(2, 2)) for name in order))


def moments(state):
    optimizer = state["optimizer"]
    return {name: optimizer.state.get(p, {}) for name, p in state["model"].named_parameters()}


def test_one_call_serves_a_fresh_start_a_warm_start_and_a_resume(tmp_path):
    pretrained = training()
    fill(pretrained, 5)
    torch.save(pretrained["model"].state_dict(), tmp_path / "pretrained.pth")
    assert resume(tmp_path / "run", training()) == ckptreg.Resumed(next_step=0)
    state = training()
    with ckptreg.Checkpointer(tmp_path / "run", state) as ckpt:
        warm = ckpt.resume(init_from=tmp_path / "pretrained.pth")
        assert (warm.path, warm.step, warm.next_step, filled_with(state)) == (None, None, 0, 5)
        train(state)
        path = ckpt.save(4, {"loss": 0.5}, {"seen": 100}).path
    again = training()
    resumed = resume(tmp_path / "run", again, init_from=tmp_path / "pretrained.pth")
    assert (resumed.path, resumed.step, resumed.next_step) == (path, 4, 5)
    assert (resumed.metrics, resumed.extra) == ({"loss": 0.5}, {"seen": 100})
    assert_same(snapshot(again), snapshot(state))


def test_several_modules_warm_start_together_or_not_at_all(tmp_path):
    torch.save(network().state_dict(), tmp_path / "fits.pth")
    torch.save(network(9).state_dict(), tmp_path / "does_not.pth")
    state, run = {"model": network(), "teacher": network()}, tmp_path / "run"
    both = {"model": tmp_path / "fits.pth", "teacher": tmp_path / "does_not.pth"}
    refused(run, state, "does not fit 'teacher'", init_from=both)
    assert list(resume(run, state, init_from=tmp_path / "fits.pth").report.skipped) == ["teacher"]
    with pytest.raises(ckptreg.ConfigError, match="Did you mean 'teacher'"):
        resume(run, state, init_from={"techer": tmp_path / "fits.pth"})


@pytest.mark.parametrize("source", ["absent.pth", "best"])
def test_a_source_that_is_missing_raises(source, tmp_path):
    save(tmp_path, training())
    with pytest.raises(ckptreg.NotFoundError, match=source):
        resume(tmp_path, training(), source=source)


def test_weights_alone_are_not_a_resume(tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights.pth")
    for state in (training(), {"model": network()}):
        refused(tmp_path / "run", state, "init_from", source=tmp_path / "weights.pth")


def test_the_file_of_torchs_tutorial_resumes(tmp_path):
    source, state = train(training()), training()
    entries = {f"{name}_state_dict": value for name, value in snapshot(source).items()}
    torch.save({"epoch": 7, **entries, "loss": 0.4}, tmp_path / "x.tar")
    resumed = resume(tmp_path / "run", state, source=tmp_path / "x.tar")
    assert (resumed.next_step, resumed.extra) == (8, {"epoch": 7, "loss": 0.4})
    assert_same(snapshot(state), snapshot(source))


def test_a_change_of_layout_does_not_quietly_restart_the_run(tmp_path):
    source, state = train(training()), training()
    path = save(tmp_path, source, 3, plugins=["vificlip"])
    with pytest.raises(ckptreg.ConfigError, match="another layout"):
        resume(tmp_path, state)
    assert resume(tmp_path, state, source=path).step == 3
    assert_same(snapshot(state), snapshot(source))


def test_state_that_the_file_lacks_raises_unless_skipped(tmp_path):
    save(tmp_path, {**training(), "scheduler": Attributes(step=4), "spare": Attributes(a=1)})
    state = {**training(), "lr_scheduler": Attributes(step=0)}
    refused(tmp_path, state, "no 'lr_scheduler'. Did you mean 'scheduler'")
    assert list(resume(tmp_path, state, skip=["lr_scheduler"]).report.skipped) == ["lr_scheduler"]
    with pytest.warns(ckptreg.CheckpointWarning, match="'lr_scheduler' was not resumed"):
        assert resume(tmp_path, state, strict=False).extra == {}
    with pytest.raises(ckptreg.ConfigError, match="Did you mean 'optimizer'"):
        resume(tmp_path, state, skip=["optimiser"])


def test_an_object_that_refuses_its_state_rolls_everything_back(tmp_path):
    class Picky(Attributes):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            assert self.size == 1

    class InPlace(Attributes):
        def load_state_dict(self, state):
            self.total.copy_(state["total"])

    def build(size):
        return {**train(training()), "a": InPlace(total=torch.tensor(size)), "b": Picky(size=size)}

    save(tmp_path, build(2))
    state = build(1)
    generators = torch.get_rng_state()
    refused(tmp_path, state, "'b' refused")
    assert torch.equal(torch.get_rng_state(), generators)


def test_optimizer_state_goes_by_name(tmp_path):
    source, state = train(training(layers("a", "b"))), training(layers("b", "a"))
    save(tmp_path, source)
    resume(tmp_path, state)
    assert_same(moments(state), moments(source))


def test_optimizer_state_follows_a_rename_and_a_reordering_of_groups(tmp_path):
    def build(rates):
        model = layers(*rates)
        groups = [{"params": getattr(model, n).parameters(), "lr": lr} for n, lr in rates.items()]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    source, state = train(build({"a": 0.1, "b": 0.2})), build({"c": 1, "a": 1})
    save(tmp_path, source)
    refused(tmp_path, build({"c": 1, "a": 1}), "missing: 'c.weight'")
    resume(tmp_path, state, [{"type": "rename", "rules": {"^b": "c"}, "when": ["resume"]}])
    assert_same(moments(state), {k.replace("b.", "c."): v for k, v in moments(source).items()})
    assert [group["lr"] for group in state["optimizer"].param_groups] == [0.2, 0.1]
    refused(tmp_path, training(layers("a", "b")), "groups with other options")


def test_a_dropped_weight_does_not_get_its_old_moments(tmp_path):
    source, state = train(training(network(5))), training(network(2))
    save(tmp_path, source)
    with pytest.warns(ckptreg.CheckpointWarning, match="'2.weight', '2.bias'.*afresh"):
        resume(tmp_path, state, [{"type": "drop_mismatched", "when": ["resume"]}])
    assert_same(moments(state), {**moments(source), "2.weight": {}, "2.bias": {}})
    train(state)


def test_a_parameter_that_was_frozen_then_has_no_state_to_resume(tmp_path):
    model = layers("a", "b")
    save(tmp_path, train({"model": model, "optimizer": torch.optim.AdamW(model.a.parameters())}))
    refused(tmp_path, training(layers("a", "b")), "no state for 'b.weight', 'b.bias'")


def test_nameless_optimizer_state_goes_by_position_with_shapes_checked(tmp_path):
    torch.save(snapshot(train(training())), tmp_path / "step_0.pth")
    model = network()
    backwards = torch.optim.AdamW(reversed(list(model.parameters())))
    refused(
        tmp_path, {"model": model, "optimizer": backwards}, r"'2.bias' is \(2,\), but its state"
    )
    other = torch.optim.SGD(model.parameters(), lr=1)
    refused(tmp_path, {"model": model, "optimizer": other}, "another optimizer's")


@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "Adagrad", "NAdam", "Adafactor", "LBFGS"])
def test_each_optimizer_carries_on_as_if_unbroken(kind, tmp_path):
    def build():
        model = network()
        return {
            "model": model,
            "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.01),
        }

    def step(state):
        def loss():
            state["optimizer"].zero_grad()
            value = sum((p**4).sum() for p in state["model"].parameters())
            value.backward()
            return value

        state["optimizer"].step(loss)
        return state

    if not hasattr(torch.optim, kind):
        pytest.skip("not in this torch")
    source, state = step(build()), build()
    save(tmp_path, source)
    resume(tmp_path, state)
    assert_same(snapshot(step(state)), snapshot(step(source)))


SCHEDULES = {
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda epoch: 0.9**epoch),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, anneal_epochs=6),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [2]
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("kind", SCHEDULES)
def test_each_schedule_carries_on_as_if_unbroken(kind, tmp_path):
    def build():
        state = training()
        return {**state, "lr_scheduler": SCHEDULES[kind](state["optimizer"])}

    def rates(state):
        for _ in range(4):
            train(state)["lr_scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    source, state = build(), build()
    list(rates(source))
    save(tmp_path, source)
    resume(tmp_path, state)
    assert list(rates(state)) == list(rates(source))


class Annealed(Attributes):
    def __init__(self, step):
        super().__init__(step=step, anneal=self.rate, several=[1, self.rate])

    def rate(self):
        return self.step


@pytest.mark.parametrize("ours", [True, False])
def test_a_function_is_left_out_and_the_live_one_kept(ours, tmp_path):
    if ours:
        stored = torch.load(save(tmp_path, {"x": Annealed(5)}), weights_only=True)
        assert stored["x"] == {"step": 5, "several": [1, None]}
    else:
        torch.save({"x": Annealed(5).state_dict()}, tmp_path / "step_0.pth")
    live = Annealed(0)
    resume(tmp_path, {"x": live})
    assert live.anneal() == live.several[1]() == 5
    assert live.anneal.__self__ is live


def test_an_unknown_object_never_enters_a_live_one(tmp_path):
    torch.save({"x": {"helper": Attributes(a=1)}}, tmp_path / "step_0.pth")
    refused(tmp_path, {"x": Attributes()}, r"x\['helper'\] .* is a support.reference.Attributes")


def test_converted_values_come_back_as_they_were(tmp_path):
    values = {
        "generator": np.random.RandomState(1).get_state(),
        "large": np.array([2**63 + 1], dtype=np.uint64),
        "scalar": np.float32(0.1),
        "path": pathlib.Path("a/b"),
        "window": collections.deque([1], maxlen=2),
    }
    save(tmp_path, {"x": Attributes(**values)})
    live = Attributes()
    resume(tmp_path, {"x": live})
    assert repr(live.state_dict()) == repr(values)


def test_the_empty_state_of_a_disabled_scaler_is_passed_over(tmp_path):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no scaler for the CPU")
    save(tmp_path, {**training(), "scaler": torch.amp.GradScaler("cpu", enabled=False)})
    with pytest.warns(ckptreg.CheckpointWarning, match="disabled"):
        resume(tmp_path, {**training(), "scaler": torch.amp.GradScaler("cpu")})


def test_a_resume_into_a_narrower_dtype_warns(tmp_path):
    save(tmp_path, {"model": network()})
    with pytest.warns(ckptreg.CheckpointWarning, match="lose precision"):
        resume(tmp_path, {"model": network().half()})


def test_a_cut_file_is_passed_over_and_a_run_with_no_sound_one_raises(tmp_path):
    paths = [save(tmp_path, training(), step) for step in (0, 1)]
    paths[1].write_bytes(paths[1].read_bytes()[:2000])
    with pytest.warns(ckptreg.CheckpointWarning, match="step_1.pth cannot be read"):
        assert resume(tmp_path, training()).step == 0
    paths[0].write_bytes(b"")
    with pytest.raises(ckptreg.CorruptCheckpointError, match="No checkpoint .* is sound"):
        resume(tmp_path, training())
