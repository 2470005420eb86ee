"""Real Trainers on tiny models that are built from their configs."""

import json
import os
import signal
from concurrent.futures import Future

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf

import ckptreg
from ckptreg import TransformersCallback, tools
from support.ranks import on_ranks
from support.runs import assert_same, names

pytestmark = pytest.mark.filterwarnings("ignore:.*config file in:UserWarning")

TOKENS = torch.randint(20, (16, 5), generator=torch.Generator().manual_seed(0))
TEXT = [{"input_ids": row, "labels": row[0] % 2} for row in TOKENS]
IMAGES = [{"pixel_values": row[:4].view(1, 2, 2) / 20, "labels": row[0] % 2} for row in TOKENS]
SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
LAST = {"type": "keep_last", "n": 1}
SCORES = {2: 1, 4: 9, 6: 3, 8: 2}
BEST_AT_END = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=20, **SIZES))


def lora():
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1))


def vit():
    """Its keys on disk are not those in memory."""
    config = hf.ViTConfig(image_size=2, patch_size=1, num_channels=1, **SIZES)
    return hf.ViTForImageClassification(config)


class Stopped(Exception):
    pass


class Witness(hf.TrainerCallback):
    def __init__(self, stop, signal_at):
        self.stop, self.signal_at, self.trained, self.weights = stop, signal_at, [], {}

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.stop:
            raise Stopped
        if state.global_step == self.signal_at:
            signal.raise_signal(signal.SIGTERM)

    def on_step_end(self, args, state, control, model, **_):
        self.trained.append(state.global_step)
        self.weights[state.global_step] = {k: v.clone() for k, v in model.state_dict().items()}


def train(
    directory,
    options=None,
    *,
    model=bert,
    data=TEXT,
    stop=None,
    signal_at=None,
    source=None,
    **args,
):
    """Four steps to an epoch. With `options=False` the Trainer works alone."""
    torch.manual_seed(0)
    url = (options or {}).get("url")
    options = options and {name: value for name, value in options.items() if name != "url"}
    ours = [] if options is False else [TransformersCallback(url or directory, **options or {})]
    defaults = {"max_steps": 8, "save_steps": 2, "learning_rate": 0.1, "disable_tqdm": True}
    args = hf.TrainingArguments(
        str(directory), per_device_train_batch_size=4, use_cpu=True, **defaults | args
    )
    data = IMAGES if model is vit else data
    trainer = hf.Trainer(
        model(),
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"score": SCORES.get(trainer.state.global_step, 0)},
        callbacks=[*ours, witness := Witness(stop, signal_at)],
    )
    trainer.witness = witness
    trainer.train(resume_from_checkpoint=source or (ours[0].resume_path() if ours else None))
    return trainer


def folders(*steps):
    return sorted(f"checkpoint-{step}" for step in steps)


@pytest.mark.parametrize(("model", "stop"), [(bert, 3), (bert, 5), (lora, 3), (vit, 3)])
def test_a_resume_is_bit_for_bit(tmp_path, model, stop):
    straight = train(tmp_path / "straight", False, model=model)
    with pytest.raises(Stopped):
        train(tmp_path / "run", model=model, stop=stop)
    resumed = train(tmp_path / "run", model=model)
    assert resumed.witness.trained[0] == stop
    assert_same(resumed.model.state_dict(), straight.model.state_dict())


def test_a_checkpoint_is_the_trainers_own_with_a_manifest(tmp_path):
    train(tmp_path / "stock", False, max_steps=2)
    trainer = train(tmp_path / "run", max_steps=2)
    folder = tmp_path / "run/checkpoint-2"
    assert names(folder) == sorted([*names(tmp_path / "stock/checkpoint-2"), "manifest.pth"])
    opened = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    assert_same(opened.state_dict(), trainer.model.state_dict())
    ckptreg.load_weights(filled := bert(), folder, purpose="eval")
    assert_same(filled.state_dict(), trainer.model.state_dict())
    assert train(tmp_path / "run", False, source=True).witness.trained[0] == 3

    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ckptreg.CorruptCheckpointError, match="fails its checksum"):
        ckptreg.load_weights(filled, folder)


@pytest.mark.parametrize(
    ("model", "url"), [(bert, None), (lora, None), (vit, None), (bert, "memory://best/run")]
)
def test_the_best_model_is_kept_and_loaded_at_the_end(tmp_path, model, url):
    arguments = {"model": model, "save_total_limit": 1, **BEST_AT_END}
    best = train(tmp_path / "straight", False, **arguments).witness.weights[4]
    with pytest.raises(Stopped):
        train(tmp_path / "run", {"url": url}, stop=7, **arguments)
    trainer = train(tmp_path / "run", {"url": url}, **arguments)
    assert_same(dict(trainer.model.state_dict()), best)
    assert [c.step for c in tools.ls(url or tmp_path / "run").checkpoints] == [4, 8]
    assert trainer.state.best_model_checkpoint == f"{url or tmp_path / 'run'}/checkpoint-4"
    assert trainer.args.save_total_limit == 1
    if not url:
        stored = json.loads((tmp_path / "run/checkpoint-best/trainer_state.json").read_text())
        assert stored["best_model_checkpoint"] == trainer.state.best_model_checkpoint


@pytest.mark.parametrize("strategy", ["best", "steps"])
def test_a_best_between_saves_is_saved(tmp_path, strategy):
    best = {"type": "keep_best", "metric": "eval_score", "mode": "max"}
    arguments = {**BEST_AT_END, "load_best_model_at_end": False, "save_steps": 100}
    train(tmp_path, {"plugins": [best]}, save_strategy=strategy, **arguments)
    assert names(tmp_path) == folders(4, "best", *[8] * (strategy == "steps"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "trainer_state.json").unlink(),
        lambda folder: (folder / "optimizer.pt").unlink(),
        lambda folder: os.truncate(folder / "model.safetensors", 3000),
        lambda folder: os.truncate(folder / "trainer_state.json", 100),
    ],
)
def test_a_run_that_was_begun_without_ckptreg_goes_on_past_a_broken_folder(tmp_path, damage):
    straight = train(tmp_path, False, **BEST_AT_END).witness.weights
    damage(tmp_path / "checkpoint-8")
    assert list(tools.ls(tmp_path).damaged) == ["checkpoint-8"]
    assert all("checkpoint-8" in r.path for r in tools.verify(tmp_path) if not r.sound)
    assert not all(result.sound for result in tools.verify(tmp_path))
    with pytest.warns(ckptreg.CheckpointWarning) as caught:
        trainer = train(tmp_path, {"plugins": [LAST]}, **BEST_AT_END)
    assert "Using checkpoint-6" in "".join(str(warning.message) for warning in caught)
    assert_same(trainer.witness.weights, {step: straight[step] for step in (7, 8)})
    assert_same(dict(trainer.model.state_dict()), straight[4])
    assert names(tmp_path) == [*folders(2, 4, 6, 8, "best"), "set_aside"]


def test_the_trainers_own_folders_go_only_once_adopted(tmp_path):
    weights = train(run := tmp_path / "run", False, **BEST_AT_END).witness.weights
    listed = tools.ls(run)
    assert {c.step: c.scores["eval_score"] for c in listed.checkpoints} == SCORES
    tools.average(run, tmp_path / "mean.pth", best=2, metric="eval_score", mode="max")
    mean = (weights[4]["classifier.bias"] + weights[6]["classifier.bias"]) / 2
    assert torch.allclose(ckptreg.read(tmp_path / "mean.pth")["classifier.bias"], mean)
    assert not tools.prune(run, plugins=[LAST], delete=True).deleted
    tools.prune(run, plugins=[LAST], adopt=True, delete=True)
    assert names(run) == folders(4, 8)  # The Trainer's best is never let go.
    train(run, {"plugins": [LAST], "adopt": True}, max_steps=10)
    assert names(run) == folders(10)


def test_a_signal_or_the_clock_calls_for_a_save(tmp_path):
    with pytest.raises(ckptreg.Preempted):
        train(tmp_path, {"preemption": True}, signal_at=2, save_strategy="no")
    assert names(tmp_path) == folders(3)
    train(tmp_path, {"every_minutes": 1e-9}, save_strategy="no", max_steps=5)
    assert names(tmp_path) == folders(3, 4, 5)


@pytest.mark.filterwarnings("error::ckptreg.CheckpointWarning")
@pytest.mark.parametrize("step", [2, 3], ids=["a saved step", "an unsaved step"])
def test_the_trainers_own_save_on_a_signal_is_a_regular_one(tmp_path, step):
    class AsksAfterTheStep(hf.TrainerCallback):
        def on_log(self, args, state, control, **_):
            if state.global_step == step:
                manager.is_checkpoint_requested = True  # As SIGTERM does, after three seconds.

    options = {"save_steps": 2, "logging_steps": 1, "enable_jit_checkpoint": True}
    args = hf.TrainingArguments(str(tmp_path), max_steps=8, use_cpu=True, **options)
    callbacks = [TransformersCallback(tmp_path), AsksAfterTheStep()]
    trainer = hf.Trainer(bert(), args, train_dataset=TEXT, callbacks=callbacks)
    (manager,) = (
        c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
    )
    trainer.train()
    assert folders(step)[0] in names(tmp_path)
    assert "set_aside" not in names(tmp_path)
    assert {result.status for result in tools.verify(tmp_path)} == {"ok"}


def test_going_back_to_a_named_checkpoint_overwrites_nothing(tmp_path):
    train(tmp_path, max_steps=4)
    with pytest.warns(ckptreg.CheckpointWarning, match="A rollback"):
        train(tmp_path, {"plugins": [LAST]}, source=str(tmp_path / "checkpoint-2"))
    assert names(tmp_path) == [*folders(2, 8), "set_aside"]
    assert tools.verify(next(tmp_path.glob("set_aside/*/checkpoint-4")))[0].status == "ok"


def test_a_warm_start_goes_through_the_plugins(tmp_path):
    weights = {f"old.{key}": value + 1 for key, value in bert().state_dict().items()}
    torch.save(weights, source := tmp_path / "pretrained.pth")
    options = {"init_from": source, "plugins": [{"type": "rename", "rules": {r"^old\.": ""}}]}
    trainer = train(tmp_path / "run", options, learning_rate=0, max_steps=1)
    assert_same(trainer.model.classifier.weight.data, weights["old.classifier.weight"])


def test_a_warm_start_that_deepspeed_would_undo_is_refused(tmp_path):
    class AsUnderDeepSpeed(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.is_deepspeed_enabled = True

    callbacks = [AsUnderDeepSpeed(), TransformersCallback(tmp_path, init_from="pretrained.pth")]
    args = hf.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True)
    trainer = hf.Trainer(bert(), args, train_dataset=TEXT, callbacks=callbacks)
    with pytest.raises(ckptreg.ConfigError, match="DeepSpeed has already copied"):
        trainer.train()


def test_the_trainers_own_choice_of_the_newest_pins_nothing(tmp_path):
    train(tmp_path, max_steps=2, save_total_limit=1)
    train(tmp_path, max_steps=4, save_total_limit=1, source=True)
    assert names(tmp_path) == folders(4)


def test_a_resume_without_the_optimizer_is_refused(tmp_path):
    train(tmp_path, max_steps=2, save_only_model=True)
    with pytest.raises(ckptreg.MismatchError, match="save_only_model"):
        train(tmp_path, max_steps=4, save_only_model=True)


@pytest.mark.parametrize("model", [bert, vit])
def test_a_frozen_layer_that_the_checkpoint_lacks_is_refused(tmp_path, model):
    def grown():
        (built := model()).added = torch.nn.Linear(1, 1).requires_grad_(False)
        return built

    train(tmp_path, model=model, max_steps=2)
    with pytest.raises(ckptreg.MismatchError, match="'added.bias', 'added.weight'"):
        train(tmp_path, model=grown, max_steps=4)


def test_a_model_that_saves_only_its_trained_part_is_told_how_to_resume(tmp_path):
    class Model(hf.BertForMaskedLM):
        def __init__(self):
            super().__init__(hf.BertConfig(vocab_size=20, **SIZES))
            self.bert.encoder.requires_grad_(False)

        def save_pretrained(self, folder, state_dict=None, **options):
            trained = {k: v for k, v in self.state_dict().items() if ".encoder." not in k}
            super().save_pretrained(folder, state_dict=trained, **options)

    class Declared(Model):
        _keys_to_ignore_on_save = tuple(k for k in Model().state_dict() if ".encoder." in k)

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    train(tmp_path, model=Model, data=data, max_steps=2)
    with pytest.raises(ckptreg.MismatchError, match="_keys_to_ignore_on_save"):
        train(tmp_path, model=Model, data=data, max_steps=4)
    assert train(tmp_path, model=Declared, data=data, max_steps=4).witness.trained == [3, 4]


def test_tied_weights_and_keys_that_are_not_saved_on_purpose_are_not_missed(tmp_path):
    class Model(hf.BertForMaskedLM):
        _keys_to_ignore_on_save = ("made_anew",)

        def __init__(self):
            super().__init__(hf.BertConfig(vocab_size=20, **SIZES))
            self.register_buffer("made_anew", torch.zeros(1))

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    train(tmp_path, model=Model, data=data, max_steps=2)
    assert train(tmp_path, model=Model, data=data, max_steps=4).witness.trained == [3, 4]


class DropsOptimizer:
    @ckptreg.hookimpl
    def on_save(self, payload):
        payload.pop("optimizer", None)


class Halves:
    @ckptreg.hookimpl
    def on_save(self, payload):
        payload["model"]["classifier.bias"] = payload["model"]["classifier.bias"].half()


class SkipsOptimizer:
    @ckptreg.hookimpl
    def on_resume(self, plan):
        plan.skip("optimizer", "it starts afresh")


class Restarts:
    @ckptreg.hookimpl
    def on_resume(self, plan):
        plan.next_step = 1


class EditsWeights:
    @ckptreg.hookimpl
    def remap_keys(self, weights):
        weights.put("classifier.bias", torch.zeros(2), "a test")


@pytest.mark.parametrize(
    ("plugin", "match"),
    [
        (DropsOptimizer, "changed 'optimizer'"),
        (Halves, "changed 'model'"),
        (SkipsOptimizer, "skips 'optimizer'"),
        (Restarts, "next_step"),
        (EditsWeights, "EditsWeights edits classifier.bias"),
    ],
)
def test_a_plugin_that_the_format_cannot_serve_is_refused(tmp_path, plugin, match):
    train(tmp_path, max_steps=2)
    with pytest.raises(ckptreg.PluginError, match=match):
        train(tmp_path, {"plugins": [plugin()]})
    assert names(tmp_path) == folders(2)


def test_a_push_to_the_hub_takes_the_published_folder(tmp_path, monkeypatch):
    def make_repository(trainer, token=None):
        trainer.hub_model_id, trainer.push_in_progress = "nobody/nothing", None

    def upload(api, folder_path, **_):
        pushed.append((folder_path, os.path.exists(f"{folder_path}/manifest.pth")))
        (done := Future()).set_result(None)
        return done

    pushed = []
    monkeypatch.setattr(hf.Trainer, "init_hf_repo", make_repository)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload)
    train(tmp_path, max_steps=2, push_to_hub=True, hub_strategy="checkpoint")
    assert pushed == [(str(tmp_path), False), (str(tmp_path / "checkpoint-2"), True)]


def train_on_ranks(rank, directory):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    arguments = {"ddp_backend": "gloo", "save_total_limit": 1, **BEST_AT_END}
    straight = train(directory / "straight", False, **arguments)
    with pytest.raises(Stopped):
        train(directory / "run", stop=7, **arguments)
    resumed = train(directory / "run", **arguments)
    assert_same(resumed.witness.weights[8], straight.witness.weights[8])
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    return resumed.witness.trained


def test_two_ranks_resume_bit_for_bit(tmp_path):
    assert on_ranks(2, train_on_ranks, tmp_path) == [[7, 8]] * 2
    assert names(tmp_path / "run") == folders(4, 8, "best")
    assert {"rng_state_0.pth", "rng_state_1.pth"} <= {*names(tmp_path / "run/checkpoint-8")}
