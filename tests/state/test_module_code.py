"""Modules with their own loading code: the report says what they took, and it can be undone."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.ao import quantization

import ckptreg
from support.runs import assert_same, network, snapshot

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*(quantiz|Lazy|reduce_range|TypedStorage)"
)
X = torch.arange(6.0).view(2, 3)


def through_a_run(directory, source, model):
    with ckptreg.Checkpointer(directory, {"model": source}) as ckpt:
        ckpt.save(0)
    with ckptreg.Checkpointer(directory, {"model": model}) as ckpt:
        return ckpt.resume().report


class Editing(nn.Sequential):
    """Lets a function edit the state dict first."""

    def __init__(self, edit, *layers):
        super().__init__(*layers)
        self.edit = edit

    def _load_from_state_dict(self, state, *args):
        self.edit(self, state)
        super()._load_from_state_dict(state, *args)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="this torch has no assign=")
@pytest.mark.parametrize("model", [network(), Editing(lambda *_: None, *network())])
def test_a_flag_in_the_file_does_not_replace_the_parameters(model, tmp_path):
    network().load_state_dict(weights := network().state_dict(), assign=True)
    torch.save(weights, tmp_path / "x.pth")
    held = model[0].weight
    for source in (weights, tmp_path / "x.pth"):
        ckptreg.load_weights(model, source)
        assert model[0].weight is held
        assert torch.equal(held, weights["0.weight"])


def test_shapes_are_compared_after_the_modules_code_has_run_once():
    def upgrade(module, state):
        state["0.weight"] = state["0.weight"].mul_(2)[:, :3]
        state["1.weight"] = state.pop("head")

    source = {"0.weight": torch.ones(4, 9), "head": torch.ones(5, 4)}
    for options in ({"strict": False}, {"plugins": ["drop_mismatched"]}):
        model = Editing(upgrade, nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False))
        head = model[1].weight.clone()
        ckptreg.load_weights(model, source, dry_run=True, **options)
        report = ckptreg.load_weights(model, source, **options)
        assert (model[0].weight == 2).all()
        assert torch.equal(model[1].weight, head)
        assert report["0.weight"].action == "upgraded"
        assert report["1.weight"].action == ("kept" if "plugins" in options else "mismatched")
        assert (report["1.weight"].elements, report.coverage) == (8, 0.6)
    with pytest.raises(ckptreg.MismatchError, match=r"'1.weight' is \(5, 4\) in the file"):
        ckptreg.load_weights(model, source)


def test_code_that_copies_by_hand_goes_without_what_does_not_fit():
    def by_hand(module, state):
        if "1.bias" in state:
            module[1].bias.data.copy_(state.pop("1.bias"))

    source = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)).state_dict()
    model = Editing(by_hand, nn.Linear(3, 4), nn.Linear(4, 2))
    assert ckptreg.load_weights(model, source, strict=False).mismatched == ["1.weight", "1.bias"]
    assert torch.equal(model[0].weight, source["0.weight"])


class Filtering(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        own = self.state_dict()
        return super().load_state_dict(own | {k: v for k, v in state.items() if k[0] == "0"})


def test_a_key_that_the_module_passes_over_is_not_loaded():
    model, source = Filtering(nn.Linear(3, 4), nn.Linear(4, 2)), nn.Linear(4, 2).state_dict()
    weights = model.state_dict() | {f"1.{key}": value for key, value in source.items()}
    assert ckptreg.load_weights(model, weights).missing == ["1.weight", "1.bias"]
    weights = model[:1].state_dict() | {f"old.{key}": value for key, value in source.items()}
    with pytest.raises(ckptreg.MismatchError, match="random"):
        ckptreg.load_weights(model, weights)


def test_a_hook_can_excuse_a_buffer_but_not_a_parameter():
    model = network()
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    source = {
        k: v for k, v in network().state_dict().items() if k not in ("0.bias", "1.running_var")
    }
    report = ckptreg.load_weights(model, source)
    assert (report.missing, report["1.running_var"].kind) == (["0.bias"], "buffer")


class Scaled(nn.Linear):
    """Saves a scale that it cannot load, as bitsandbytes' 4-bit layers do."""

    def __init__(self, scale):
        super().__init__(3, 2)
        self.scale = torch.tensor(scale)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight.scale"] = self.scale


def test_a_key_that_a_module_saves_but_cannot_load_must_already_agree(tmp_path):
    assert through_a_run(tmp_path, Scaled(1.0), Scaled(1.0)).coverage == 1
    before = snapshot({"model": (model := Scaled(2.0))})
    with pytest.raises(ckptreg.MismatchError, match="saves 'weight.scale', but has no code"):
        ckptreg.load_weights(model, tmp_path / "latest.pth", strict=False)
    assert_same(snapshot({"model": model}), before)


class Adapted(nn.Sequential):
    """Saves only its second layer, as a LoRA model saves only its adapters."""

    def state_dict(self):
        return self[1].state_dict(prefix="1.")


def test_tensors_that_a_state_dict_hides_are_reported_and_rolled_back():
    model, source = (kind(nn.Linear(3, 4), nn.Linear(4, 2)) for kind in (Adapted, nn.Sequential))
    before = model(X)
    ckptreg.load_weights(model, source.state_dict(), dry_run=True)
    assert torch.equal(model(X), before)
    assert ckptreg.load_weights(model, model.state_dict(), purpose="eval").total == 10
    report = ckptreg.load_weights(model, source.state_dict(), purpose="eval")
    assert (report["0.weight"].action, report.filled) == ("loaded", 26)
    assert torch.equal(model(X), source(X))


def test_whatever_loading_code_does_to_a_module_is_undone():
    def rebuild(module, state):
        module.bank = torch.empty_like(state["bank"])
        module[0].bias = nn.Parameter(torch.empty(4))
        module.sizes.resize_(3).fill_(7)
        module.cache.zero_()
        module.log["loads"].append("one")
        module.append(nn.Tanh())
        module.ready = True

    model = Editing(rebuild, nn.Linear(3, 4))
    model.register_buffer("bank", None)
    model.register_buffer("sizes", torch.ones(1), persistent=False)
    model.cache, model.log = torch.ones(2), {"loads": []}
    bias, before = model[0].bias, model(X)
    source = nn.Sequential(nn.Linear(3, 4)).state_dict() | {"bank": torch.ones(2)}
    report = ckptreg.load_weights(model, source, purpose="eval", dry_run=True)
    with pytest.raises(ckptreg.MismatchError, match="spare"):
        ckptreg.load_weights(model, source | {"spare": X}, purpose="eval")
    assert (model.bank, model.log, hasattr(model, "ready")) == (None, {"loads": []}, False)
    assert (model.sizes.tolist(), model.cache.tolist()) == ([1], [1, 1])
    assert model[0].bias is bias
    assert torch.equal(model(X), before)
    assert report == ckptreg.load_weights(model, source, purpose="eval")
    assert (report["bank"].action, report.coverage) == ("loaded", 1)


def test_state_inside_a_modules_own_object_is_rolled_back():
    class Counter:
        count = 0

    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"count": self.counter.count}

        def set_extra_state(self, state):
            self.counter.count = state["count"]

    model = Counting(1, 1)
    model.counter = Counter()
    ckptreg.load_weights(model, model.state_dict() | {"_extra_state": {"count": 5}}, dry_run=True)
    assert model.counter.count == 0

    model = Editing(lambda module, state: setattr(module.counter, "count", int(state.pop("n"))))
    model.counter = Counter()
    model.state_dict = lambda: {"n": torch.tensor(model.counter.count)}
    assert not ckptreg.load_weights(model, {"n": torch.tensor(5)}, dry_run=True).missing
    assert model.counter.count == 0


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize("dry_run", [False, True])
def test_ctrl_c_leaves_the_old_model_or_the_new_one(coded, dry_run):
    values = nn.ParameterList([torch.zeros(()) for _ in range(4)])
    model = Editing(lambda *_: None, values) if coded else nn.Sequential(values)
    sent = []

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.Tensor.copy_:  # So also in each step of the undoing.
                sent.append(True)
                signal.raise_signal(signal.SIGINT)
            return result

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    source, interrupted = {key: torch.ones(()) for key in model.state_dict()}, False
    try:
        with Interrupting():
            ckptreg.load_weights(model, source, dry_run=dry_run)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert interrupted == bool(sent) == (coded or not dry_run)
    assert [value.item() for value in values] == [not (coded or dry_run)] * 4


def quantized(classes=2):
    layers = {"rnn": nn.LSTM(3, 3), "head": nn.Linear(3, classes)}
    return quantization.quantize_dynamic(nn.ModuleDict(layers))


def outputs(model):
    return model["head"](model["rnn"](X[None])[0])


def test_packed_weights_come_back_from_our_files_and_from_torchs(tmp_path):
    source, first, second = quantized(), quantized(), quantized()
    torch.save(source.state_dict(), tmp_path / "x.pth")
    before = outputs(first)
    ckptreg.load_weights(first, tmp_path / "x.pth", dry_run=True)
    assert torch.equal(outputs(first), before)
    assert ckptreg.load_weights(first, tmp_path / "x.pth", purpose="eval").coverage == 1
    through_a_run(tmp_path / "run", source, second)
    assert_same([outputs(first), outputs(second)], [outputs(source)] * 2)


def test_a_quantized_head_keeps_its_size():
    model, source = quantized(2), quantized(5).state_dict()
    with pytest.raises(ckptreg.MismatchError, match=r"\(5, 3\) in the file"):
        ckptreg.load_weights(model, source)
    ckptreg.load_weights(model, source, plugins=["drop_mismatched"])
    assert outputs(model).shape[-1] == 2
    wider = quantization.quantize_dynamic(nn.ModuleDict({"rnn": nn.LSTM(3, 4)})).state_dict()
    with pytest.raises(ckptreg.MismatchError, match=r"\(16, 3\), \(16, 4\) in the file"):
        ckptreg.load_weights(model, model.state_dict() | wider)


@pytest.mark.parametrize("options", [{"strict": False}, {"plugins": ["drop_mismatched"]}])
def test_a_new_head_costs_no_other_layer_its_calibration(options):
    def prepared(classes):
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, classes))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return quantization.prepare_qat(model)

    source, model = prepared(5), prepared(2)
    source(X)
    ckptreg.load_weights(model, source.state_dict(), **options)
    assert_same(model[0].state_dict(), source[0].state_dict())
    assert model(X).shape == (2, 2)


@pytest.mark.parametrize(
    ("lazy", "other", "shape"),
    [
        (nn.LazyLinear(7), nn.Linear(3, 2), (1, 3)),
        (nn.LazyConv1d(7, 3), nn.Conv1d(3, 7, 1), (1, 3, 3)),
        (nn.LazyConvTranspose1d(7, 1), nn.ConvTranspose1d(7, 2, 1), (1, 3, 3)),
    ],
)
def test_a_lazy_layer_keeps_the_sizes_that_it_was_given(lazy, other, shape):
    model, source = (nn.Sequential(nn.PReLU(), layer) for layer in (copy.deepcopy(lazy), other))
    with pytest.raises(ckptreg.MismatchError, match="'1.weight' is .*any"):
        ckptreg.load_weights(model, source.state_dict())
    ckptreg.load_weights(model, source.state_dict(), plugins=["drop_mismatched"])
    assert model[1].has_uninitialized_params()
    assert model(torch.ones(shape)).shape[1] == 7


def test_a_lazy_layer_that_is_not_yet_used_is_saved_as_such(tmp_path):
    def build():
        return nn.ModuleList([nn.Linear(3, 2), nn.LazyLinear(2), nn.LazyBatchNorm1d()])

    source, model = build(), build()
    assert not through_a_run(tmp_path / "run", source, model).missing
    torch.save(source.state_dict(), tmp_path / "x.pth")
    ckptreg.load_weights(model, tmp_path / "x.pth", purpose="eval")
    assert torch.equal(model[0](X), source[0](X))
    assert model[2](model[1](X)).shape == (2, 2)
    with pytest.raises(ckptreg.MismatchError, match="not initialized in the file"):
        ckptreg.load_weights(model, tmp_path / "x.pth", purpose="eval")


class Redrawn(nn.Linear):
    """Its loading code draws random numbers, as code that builds a layer anew does."""

    def _load_from_state_dict(self, *args):
        self.reset_parameters()
        super()._load_from_state_dict(*args)


def test_loading_code_that_draws_leaves_the_stored_generators(tmp_path):
    with ckptreg.Checkpointer(tmp_path, {"model": Redrawn(2, 2)}) as ckpt:
        ckpt.save(0)
        expected = torch.rand(3)
        ckpt.resume()
    assert torch.equal(torch.rand(3), expected)


def test_a_refused_resume_leaves_the_generators_alone(tmp_path):
    with ckptreg.Checkpointer(tmp_path, {"model": Redrawn(2, 2)}) as ckpt:
        ckpt.save(0)
    with ckptreg.Checkpointer(tmp_path, {"model": Redrawn(3, 3)}) as ckpt:
        before = torch.get_rng_state()
        with pytest.raises(ckptreg.MismatchError):
            ckpt.resume(skip=["rng"])
    assert torch.equal(torch.get_rng_state(), before)
