"""Real but unusual objects and files: nothing about them goes wrong in silence."""

import collections
import enum
import signal

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ckptreg
from support.reference import Attributes
from support.runs import assert_same, fill, filled_with, network, snapshot, steps, train, training


def save(directory, state, step=0):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        return ckpt.save(step).path


def resume(directory, state, **options):
    with ckptreg.Checkpointer(directory, state) as ckpt:
        return ckpt.resume(**options)


def test_another_runs_step_does_not_replace_this_runs_or_take_its_score(tmp_path):
    with ckptreg.Checkpointer(tmp_path / "a", training()) as ckpt:
        ckpt.save(1, {"m": 0.9})
        ckpt.resume(save(tmp_path / "b", training(), 1))
        with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
            assert ckpt.save(1).metrics == {}
    assert len(list(tmp_path.glob("a/set_aside/*/step_1.pth"))) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz")
def test_a_refused_load_leaves_packed_and_lazy_modules_alone():
    def quantized():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)), {nn.Linear})

    model, source, x = quantized(), quantized().state_dict(), torch.ones(1, 3)
    source["spare"], before, lazy = x, model(x), nn.LazyLinear(2)
    with pytest.raises(ckptreg.MismatchError):
        ckptreg.load_weights(model, source, purpose="eval")
    ckptreg.load_weights(lazy, {**nn.Linear(3, 2).state_dict(), "spare": x}, dry_run=True)
    assert torch.equal(model(x), before)
    assert lazy.has_uninitialized_params()


def test_a_lazy_module_resumes_with_its_optimizer(tmp_path):
    source, state = train(training(nn.Linear(3, 2))), training(nn.LazyLinear(2))
    save(tmp_path, source)
    resume(tmp_path, state)
    assert_same(snapshot(train(state)), snapshot(train(source)))


def grouped(*layers):
    model = network()
    optimizer = torch.optim.AdamW([{"params": model[i].parameters()} for i in layers])
    return {"model": model, "optimizer": optimizer}


def test_a_group_that_the_run_added_later_is_not_dropped(tmp_path):
    save(tmp_path, train(grouped(2, 0)))
    with pytest.raises(ckptreg.MismatchError, match="also trains '0.weight', '0.bias'"):
        resume(tmp_path, grouped(2))


def test_a_skipped_module_that_shares_parameters_is_pointed_out(tmp_path):
    model = network()
    save(tmp_path, state := {"model": model, "head": model[2]})
    with pytest.warns(ckptreg.CheckpointWarning, match="shares parameters"):
        resume(tmp_path, state, skip=["head"])


def test_objects_with_loading_methods_of_their_own_shape(tmp_path):
    class Plain(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    class Scaled(nn.DataParallel):
        def __init__(self):
            super().__init__(nn.Linear(1, 1))
            self.scale = nn.Parameter(torch.rand(1))

    def build(number):
        lookahead = Attributes(param_groups=[], slow_state={"count": number})
        return {"model": Plain(1, 1), "other": Scaled(), "optimizer": lookahead}

    source, state = build(1), build(2)
    save(tmp_path, source)
    resume(tmp_path, state)
    assert_same(snapshot(state), snapshot(source))


class Nesting(nn.Sequential):
    def state_dict(self):
        return {"0": self[0].state_dict(), "seen": getattr(self, "seen", {})}

    def load_state_dict(self, state, strict=True):
        self[0].load_state_dict(state["0"], strict)
        self.seen = state["seen"]


class Delegating(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return self[0].load_state_dict({key[2:]: value for key, value in state.items()}, strict)


class Chaining(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)
        return self


@pytest.mark.parametrize("kind", [Nesting, Delegating, Chaining])
def test_an_overridden_load_state_dict_hides_no_key(tmp_path, kind):
    source, state = ({"model": kind(nn.Linear(1, 1, bias=False))} for _ in range(2))
    source["model"].seen = {"cats": torch.ones(1)}
    save(tmp_path / "less", source)
    resume(tmp_path / "less", state)
    assert_same(snapshot(state), snapshot(source))

    save(tmp_path / "more", more := {"model": kind(nn.Linear(1, 1))})
    before = more["model"][0].weight.clone()
    with pytest.raises(ckptreg.MismatchError, match="missing: '0.bias'"):
        resume(tmp_path / "less", more)
    assert torch.equal(more["model"][0].weight, before)
    assert resume(tmp_path / "less", more, strict=False).report.missing == ["0.bias"]
    with pytest.raises(ckptreg.MismatchError, match="unexpected: '(0.)?bias'"):
        resume(tmp_path / "more", state)


class Listing(nn.Sequential):
    def state_dict(self):
        return {"layers": [layer.state_dict() for layer in self], "epoch": 0}

    def load_state_dict(self, state, strict=True):
        for layer, part in zip(self, state["layers"], strict=False):
            layer.load_state_dict(part, strict)


class Copying(Listing):
    def state_dict(self):
        layers = [{k: v.cpu() for k, v in layer.state_dict().items()} for layer in self]
        return {"layers": layers, "epoch": 0}


def test_a_list_of_children_is_checked_for_its_length(tmp_path):
    short, long = ({"model": Listing(*(nn.Linear(1, 1) for _ in range(n)))} for n in (1, 2))
    save(tmp_path / "short", short)
    save(tmp_path / "long", long)
    with pytest.raises(ckptreg.MismatchError, match="missing: 'layers.1'"):
        resume(tmp_path / "short", long)
    with pytest.raises(ckptreg.MismatchError, match="unexpected: 'layers.1'"):
        resume(tmp_path / "long", short)


@pytest.mark.parametrize("kind", [Listing, Copying])
def test_nested_tensors_must_fit_and_count_towards_coverage(tmp_path, kind):
    path = save(tmp_path, source := {"model": kind(nn.Linear(1, 1, bias=False))})
    more = kind(nn.Linear(1, 1))
    before = more[0].weight.clone()
    with pytest.raises(ckptreg.MismatchError, match="bias"):
        resume(tmp_path, {"model": more})
    assert torch.equal(more[0].weight, before)
    assert ckptreg.load_weights(more, path).coverage == 0.5
    assert torch.equal(more[0].weight, source["model"][0].weight)
    assert resume(tmp_path, source).report.coverage == 1
    with pytest.raises(ckptreg.MismatchError, match="none of"):
        ckptreg.load_weights(kind(nn.Sequential(nn.Linear(1, 1))), path)


def test_a_childs_load_state_dict_never_runs_so_it_fills_nothing(tmp_path):
    class Counting(nn.Linear):
        def state_dict(self, *, destination, prefix, keep_vars):
            destination[f"{prefix}count"] = torch.ones(1)
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

        def load_state_dict(self, state, strict=True):
            self.count = state.pop("count")
            super().load_state_dict(state, strict)

    save(tmp_path, {"model": nn.Sequential(nn.Linear(1, 1))})
    with pytest.raises(ckptreg.MismatchError, match="missing: '0.count'"):
        resume(tmp_path, {"model": nn.Sequential(Counting(1, 1))})


@pytest.mark.parametrize("replacing", [False, True])
def test_an_overridden_load_state_dict_may_upgrade_keys(replacing):
    class Upgrading(nn.Linear):
        def load_state_dict(self, state, strict=True):
            if replacing:  # As assign=True does.
                self.weight = nn.Parameter(torch.zeros(1, 1))
            return super().load_state_dict({"weight": state["w"], "bias": state["bias"]}, strict)

    source = {"w": torch.ones(1, 1), "bias": torch.ones(1)}
    report = ckptreg.load_weights(Upgrading(1, 1), source, purpose="eval")
    assert report["weight"].action == "upgraded"


def test_buffers_that_are_hard_to_write(tmp_path):
    source, model = network(), network()
    with torch.inference_mode():
        model[1].running_mean = torch.ones(4)
    ckptreg.load_weights(model, source.state_dict())
    assert_same(model.state_dict(), source.state_dict())
    model[1].running_mean = torch.ones(1).expand(4)
    with pytest.raises(ckptreg.MismatchError, match="expand"):
        ckptreg.load_weights(model, network().state_dict())
    assert_same(model[0].state_dict(), source[0].state_dict())


def test_without_strict_a_modules_own_code_still_gets_to_resize():
    class Growing(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *args):
            self.bias.data = torch.zeros_like(state[prefix + "bias"])
            super()._load_from_state_dict(state, prefix, *args)

    source = {"weight": torch.ones(1, 1), "bias": torch.ones(3)}
    assert ckptreg.load_weights(Growing(1, 1), source, strict=False).missing == []
    source = {"weight": torch.ones(2, 2), "bias": torch.ones(1)}
    assert ckptreg.load_weights(Growing(1, 1), source, strict=False).missing == ["weight"]


class Phase(enum.Enum):
    A, B = "a", "b"


def test_classes_are_rebuilt_with_or_without_a_live_value(tmp_path):
    Step = collections.namedtuple("Step", "action")
    saved = {"by": {Phase.A: 1}, "phase": Phase.B, "none": None, "steps": [Step(1), Step(2)]}
    save(tmp_path, {"x": Attributes(**saved, scale=nn.Parameter(torch.ones(1)))})
    live = Attributes(by={Phase.A: 0}, phase=Phase.A, none=Phase.A, steps=[])
    live.scale = nn.Parameter(torch.zeros(1))
    resume(tmp_path, {"x": live})
    assert live.steps[1].action == 2
    assert isinstance(vars(live).pop("scale"), nn.Parameter)
    assert vars(live) == saved


def weights(value):
    fill(state := {"model": network()}, value)
    return state["model"].state_dict()


def test_each_module_warm_starts_from_its_own_entry(tmp_path):
    entries = {"model_state_dict": weights(1), "teacher_state_dict": weights(2), "G": weights(3)}
    torch.save(entries, path := tmp_path / "x.pth")
    state = {name: network() for name in ("model", "teacher", "painter")}
    state["ema"] = AveragedModel(network())
    resume(tmp_path / "run", state, init_from=dict.fromkeys(state, path), init_key={"painter": "G"})
    assert [filled_with({"model": module}) for module in state.values()] == [1, 2, 3, 1]
    ckptreg.load_weights(state["painter"], save(tmp_path / "run", state), key="ema", purpose="eval")
    assert filled_with({"model": state["painter"]}) == 1


class Remembering(nn.Linear):
    def __init__(self, memory=None):
        super().__init__(1, 1)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


def test_weights_under_another_name_come_back_with_their_own_types(tmp_path):
    window = collections.deque([2], maxlen=3)
    path = save(tmp_path / "old", {"model": Remembering([1]), "ema": Remembering(window)})
    state = {"model": Remembering(), "ema": Remembering()}
    keys = {"model": "ema", "ema": "model"}
    resume(tmp_path / "new", state, init_from=dict.fromkeys(state, path), init_key=keys)
    assert (state["model"].memory, state["ema"].memory) == (window, [1])
    assert ckptreg.read_weights(path, key="ema")[0]["_extra_state"] == window


def test_a_nested_ema_copy_is_not_taken_for_the_main_weights():
    with pytest.raises(ckptreg.ConfigError, match="'generator', 'ema.model'"):
        ckptreg.load_weights(network(), {"generator": weights(1), "ema": {"model": weights(2)}})


def test_lightnings_lists_and_a_step_that_is_a_tensor(tmp_path):
    source, state = snapshot(train(training())), training()
    entries = {"state_dict": source["model"], "optimizer_states": [source["optimizer"]]}
    torch.save({**entries, "epoch": torch.tensor(3)}, tmp_path / "x.ckpt")
    assert resume(tmp_path / "run", state, source=tmp_path / "x.ckpt", skip=None).step == 3
    assert_same(snapshot(state), source)


def test_a_layout_that_could_not_find_its_own_files_is_refused():
    with pytest.raises(ckptreg.ConfigError, match="plain digits"):
        ckptreg.Layout("s{step:4d}.pth")


def test_an_earlier_background_error_does_not_cost_the_preemption_save(tmp_path):
    class Uploader:
        after_save = ckptreg.hookimpl(lambda self, checkpoint: None if checkpoint.step else 1 / 0)

    options = {"plugins": [Uploader()], "background": True, "preemption": True}
    with ckptreg.Checkpointer(tmp_path, training(), **options) as ckpt:
        ckpt.save(0)
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(ckptreg.PluginError, match="ZeroDivisionError"):
            ckpt.save(500)
    assert steps(ckpt) == [0, 500]
