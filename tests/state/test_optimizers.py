"""An optimizer comes back whole, or not at all."""

import pytest
import torch
from torch import nn, optim

import ckptreg
from support.reference import Attributes
from support.runs import assert_same, network, snapshot, train, training


def save(directory, state, **options):
    with ckptreg.Checkpointer(directory, state, **options) as ckpt:
        return ckpt.save(0).path


def resume(directory, state, **options):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        ckpt.resume(**options)
    return state


def refused(directory, state, message, **options):
    before = snapshot(state)
    with pytest.raises(ckptreg.MismatchError, match=message):
        resume(directory, state, **options)
    assert_same(snapshot(state), before)


def grouped(*groups, kind=optim.AdamW, scheduled=False):
    """Each group is the indices of its layers, and then its rate."""
    model = network()
    tables = [
        {"params": [p for i in layers for p in model[i].parameters()], "lr": rate}
        for *layers, rate in groups
    ]
    state = {"model": model, "optimizer": kind(tables, lr=1)}
    if scheduled:
        state["lr_scheduler"] = optim.lr_scheduler.StepLR(state["optimizer"], 1, 0.5)
    return state


def rates(state):
    return [group["lr"] for group in state["optimizer"].param_groups]


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
@pytest.mark.parametrize("stored", [[(2, 0.1), (0, 0.1)], [(2, 0, 0.1)]])
def test_parameters_that_have_no_state_yet_are_not_dropped(stored, kind, tmp_path):
    save(tmp_path, grouped(*stored, kind=kind))
    refused(tmp_path, grouped((2, 0.1), kind=kind), "also trains '0.weight', '0.bias'")
    with pytest.warns(ckptreg.CheckpointWarning, match="'0.weight', '0.bias' .* is left out"):
        resume(tmp_path, grouped((2, 0.1), kind=kind), strict=False)


def test_a_frozen_parameter_that_was_never_trained_may_be_left_out(tmp_path):
    save(tmp_path, grouped((2, 0, 0.1)))
    state = grouped((2, 0.1))
    state["model"][0].requires_grad_(False)
    assert rates(resume(tmp_path, state)) == [0.1]


def test_other_groups_under_a_scheduler_need_new_settings(tmp_path):
    old = train(grouped((0, 0.1), (2, 0.2), scheduled=True))
    old["lr_scheduler"].step()
    save(tmp_path, old)
    for groups in ([(2, 0.2), (0, 0.1)], [(0, 2, 0.4)]):
        state = grouped(*groups, scheduled=True)
        refused(tmp_path, state, "groups.*settings='new'")
        resume(tmp_path, state, settings="new")
        assert rates(state) == [group[-1] / 2 for group in groups]
        assert state["lr_scheduler"].base_lrs == [group[-1] for group in groups]
        weights = (s["optimizer"].state[s["model"][2].weight] for s in (state, old))
        assert_same(*weights)


def test_a_group_that_is_split_keeps_its_options_unless_they_are_edited(tmp_path):
    with ckptreg.Checkpointer(tmp_path, old := grouped((0, 2, 0.1))) as ckpt:
        train(old)["optimizer"].param_groups[0]["lr"] = 0.05
        ckpt.save(0)
    assert rates(resume(tmp_path, grouped((0, 0.1), (2, 0.1)))) == [0.05, 0.05]
    refused(tmp_path, grouped((0, 0.1), (2, 0.2)), "lr was 0.1 and is now 0.2 in group 1")


def test_state_that_spans_the_parameters_needs_them_in_the_same_order(tmp_path):
    old = grouped((0, 2, 0.1), kind=optim.LBFGS)

    def loss():
        old["optimizer"].zero_grad()
        (value := sum((p**4).sum() for p in old["model"].parameters())).backward()
        return value

    old["optimizer"].step(loss)
    save(tmp_path, old)
    refused(tmp_path, grouped((2, 0, 0.1), kind=optim.LBFGS), "in the same order")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("was", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("now", [torch.contiguous_format, torch.channels_last])
def test_moments_take_their_parameters_memory_format(was, now, background, tmp_path):
    old, state = (training(nn.Conv2d(3, 4, 2).to(memory_format=f)) for f in (was, now))
    save(tmp_path, train(old), background=background)
    weight = resume(tmp_path, state)["model"].weight
    assert state["optimizer"].state[weight]["exp_avg"].stride() == weight.stride()
    assert_same(snapshot(state), snapshot(old))


def test_state_of_another_type_than_its_parameter_is_not_cast(tmp_path):
    old = train(training(nn.Linear(2, 2).bfloat16()))
    for parameter, state in old["optimizer"].state.items():
        state["master"] = parameter.detach().float() + 1e-4
        state["more"] = {"seen": [torch.tensor([2**40 + 1])], "phase": "warm"}
    save(tmp_path, old)
    state = resume(tmp_path, training(nn.Linear(2, 2).bfloat16()))
    assert_same(snapshot(state), snapshot(old))


def test_moments_follow_a_parameter_into_another_dtype(tmp_path):
    save(tmp_path, train(training(nn.Linear(2, 2))))
    state = train(resume(tmp_path, training(nn.Linear(2, 2).double())))
    assert state["optimizer"].state[state["model"].bias]["exp_avg"].dtype == torch.float64


@pytest.mark.filterwarnings("ignore:.*lose precision")
def test_moments_that_would_overflow_in_another_dtype_are_refused(tmp_path):
    old = train(training(nn.Linear(2, 2)))
    old["optimizer"].state[old["model"].bias]["exp_avg_sq"].fill_(1e7)
    save(tmp_path, old)
    refused(tmp_path, training(nn.Linear(2, 2).half()), "exp_avg_sq.*would become inf")


@pytest.mark.parametrize(("kind", "key"), [(optim.Adam, "momentum"), (optim.SGD, "betas")])
def test_an_option_that_a_schedule_wrote_does_not_make_it_another_optimizer(kind, key, tmp_path):
    old = train(grouped((0, 0.1), kind=kind))
    old["optimizer"].param_groups[0][key] = 0.9
    save(tmp_path, old)
    assert_same(snapshot(resume(tmp_path, grouped((0, 0.1), kind=kind))), snapshot(old))


@pytest.mark.parametrize("kind", [optim.SGD, optim.RMSprop, optim.Adamax, optim.NAdam])
def test_another_algorithm_is_refused_under_any_settings(kind, tmp_path):
    save(tmp_path, train(grouped((0, 0.1), kind=optim.Adam)))
    refused(tmp_path, grouped((0, 0.1), kind=kind), r"skip=\['optimizer'\]", settings="new")
    assert not resume(tmp_path, grouped((0, 0.1), kind=kind), skip=["optimizer"])["optimizer"].state


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_state_follows_a_parameter_that_its_module_upgrades(tmp_path):
    if not hasattr(nn.utils.parametrizations, "weight_norm"):
        pytest.skip("this torch has only the old weight_norm")

    def build(normalise):
        return training(nn.Sequential(normalise(nn.Linear(2, 2)), normalise(nn.Linear(2, 2))))

    old = train(build(nn.utils.weight_norm))
    save(tmp_path, old)
    state = resume(tmp_path, build(nn.utils.parametrizations.weight_norm))
    assert_same(state["optimizer"].state_dict(), old["optimizer"].state_dict())


def tempered(*values, **more):
    state = {**training(), **more}
    free = [nn.Parameter(torch.tensor(value)) for value in values]
    state["optimizer"].add_param_group({"params": free})
    return state, free


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("skip", [[], ["optimizer"]])
def test_a_trained_parameter_that_is_in_no_module_comes_back(skip, background, tmp_path):
    old, free = tempered(3.0, [4.0, 5.0])
    old["model"].register_buffer("graph", torch.eye(2).to_sparse())
    with ckptreg.Checkpointer(tmp_path, old, background=background) as ckpt:
        ckpt.save(0)
        for parameter in free:
            parameter.data.zero_()
        ckpt.resume(skip=skip)
    assert [parameter.tolist() for parameter in free] == [3, [4, 5]]


def test_such_a_parameter_is_put_back_if_the_resume_fails(tmp_path):
    class Picky(Attributes):
        def load_state_dict(self, state):
            assert state["size"] == 1

    save(tmp_path, tempered(3.0, picky=Picky(size=2))[0])
    state, (free,) = tempered(1.0, picky=Picky(size=1))
    refused(tmp_path, state, "'picky' refused")
    assert free == 1


def test_other_such_parameters_are_refused(tmp_path):
    save(tmp_path, tempered(3.0)[0])
    state, free = tempered(1.0, 2.0)
    refused(tmp_path, state, "other parameters outside.*strict=False", skip=["optimizer"])
    with pytest.warns(ckptreg.CheckpointWarning, match="keep their live values"):
        resume(tmp_path, state, skip=["optimizer"], strict=False)
    assert free[0] == 1


def test_such_a_parameter_is_not_cast_to_infinity(tmp_path):
    save(tmp_path, tempered(1e6)[0])
    state, (free,) = tempered(1.0)
    free.data = free.data.half()
    refused(tmp_path, state, "would become inf")
    assert free == 1


def test_a_file_that_lacks_such_a_parameter_says_so(tmp_path):
    torch.save(snapshot(tempered(3.0)[0]), tmp_path / "step_0.pth")
    with pytest.warns(ckptreg.CheckpointWarning, match="in no module of the state"):
        resume(tmp_path, tempered(1.0)[0])


class Flat(optim.Optimizer):
    """Its moments are views of one buffer, which is all that a step writes to."""

    def __init__(self, parameters, dtype):
        super().__init__(parameters, {"lr": 1.0})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(count=0, other=torch.zeros(2, dtype=dtype))
            self.state[parameter]["moment"] = torch.zeros_like(parameter)
        self.pack()

    def pack(self):
        entries = list(self.state.values())
        self.flat = torch.cat([entry["moment"].flatten() for entry in entries])
        views = self.flat.split([entry["moment"].numel() for entry in entries])
        for entry, view in zip(entries, views, strict=True):
            entry["moment"] = view.view_as(entry["moment"])

    def step(self):
        self.flat += 1
        for entry in self.state.values():
            entry["count"] += 1
            entry["other"] += 0.1


class PacksAfterLoading(Flat):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.pack()


class PacksInSetState(Flat):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.pack()


class LoadsInPlace(Flat):
    def load_state_dict(self, state):
        for entry, stored in zip(self.state.values(), state["state"].values(), strict=True):
            entry["count"] = stored["count"]
            entry["moment"].copy_(stored["moment"])
            entry["other"].copy_(stored["other"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [PacksAfterLoading, PacksInSetState, LoadsInPlace])
def test_an_optimizer_with_loading_code_trains_on_after_a_refused_resume(kind, dtype, tmp_path):
    class Picky(Attributes):
        def load_state_dict(self, state):
            assert state["size"] == 1

    model = network()
    optimizer, unbroken = (kind(model.parameters(), dtype) for _ in range(2))
    save(tmp_path, {"model": model, "optimizer": optimizer, "picky": Picky(size=2)})
    optimizer.step()
    with pytest.raises(ckptreg.MismatchError, match="'picky' refused"):
        resume(tmp_path, {"model": model, "optimizer": optimizer, "picky": Picky(size=1)})
    for each in (optimizer, unbroken, unbroken):
        each.step()
    assert_same(optimizer.state_dict(), unbroken.state_dict())
