"""Real mmpretrain and mmsegmentation models end with the same weights and scores under both hooks.

The Runners are built as those projects' `tools/train.py` and `tools/test.py` build them. The models
draw no random numbers while they train, since the stock hook cannot resume those.
"""

import copy
import itertools
import os
from unittest import mock

import numpy as np
import pytest
from mmengine import Config

import ckptreg
from support.runners import QuickRunner, Stopped, Witness, files, weights
from support.runs import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE_NO_WEIGHTS")

HOOKS = {"stock": "CheckpointHook", "ours": "ckptreg.MMEngineHook"}
EMA = {"type": "EMAHook", "momentum": 0.3}
LOAD = {"type": "LoadImageFromFile"}
FLIPS = [{"type": "RandomFlip", "prob": prob, "direction": "horizontal"} for prob in (0.0, 1.0)]
SWIN = {"type": "SwinTransformer", "window_size": 4, "drop_path_rate": 0.0, "out_indices": (1,)}
_runs = itertools.count()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Eight images of two classes, with a bright top or bottom half, and their masks."""
    mmcv, root = pytest.importorskip("mmcv"), tmp_path_factory.mktemp("data")
    noise = np.random.default_rng(0)
    for index in range(8):
        mask = np.zeros((32, 32), np.uint8)
        mask[16 * (index % 2) :][:16] = 1
        image = noise.integers(0, 150, (32, 32, 3), np.uint8) + 100 * mask[..., None]
        mmcv.imwrite(image, f"{root}/images/{index % 2}/{index}.png")
        mmcv.imwrite(mask, f"{root}/masks/{index % 2}/{index}.png")
    return root


def loaders(dataset, train_pipeline, test_pipeline, train_sampler):
    def loader(pipeline, batch_size, **sampler):
        source = {**dataset, "pipeline": pipeline}
        return {"dataset": source, "batch_size": batch_size, "sampler": sampler}

    test = loader(test_pipeline, 1, type="DefaultSampler", shuffle=False)
    train = loader(train_pipeline, 4, type=train_sampler, shuffle=True)
    return {"train_dataloader": train, "val_dataloader": test, "test_dataloader": test}


def classification(data):
    """Three epochs of two iterations."""
    pack = {"type": "PackInputs"}
    dataset = {"type": "CustomDataset", "data_prefix": f"{data}/images"}
    stages = {"embed_dims": 8, "depths": [2, 2], "num_heads": [2, 4]}
    metrics = [{"type": "Accuracy"}]
    return {
        "default_scope": "mmpretrain",
        "data_preprocessor": {"mean": [128] * 3, "std": [64] * 3},
        "model": {
            "type": "ImageClassifier",
            "backbone": {**SWIN, "arch": stages, "img_size": 32},
            "neck": {"type": "GlobalAveragePooling"},
            "head": {"type": "LinearClsHead", "num_classes": 2, "in_channels": 16},
        },
        **loaders(dataset, [LOAD, pack], [LOAD, pack], "DefaultSampler"),
        "val_evaluator": metrics,
        "test_evaluator": metrics,
        "train_cfg": {"by_epoch": True, "max_epochs": 3},
        "param_scheduler": [
            {"type": "LinearLR", "end": 1, "convert_to_iter_based": True},
            {"type": "CosineAnnealingLR", "begin": 1},
        ],
        "default_hooks": {"checkpoint": {"interval": 1, "save_best": "auto"}},
        "tta_model": {"type": "AverageClsScoreTTA"},
        "tta_pipeline": [LOAD, {"type": "TestTimeAug", "transforms": [FLIPS, [pack]]}],
    }


def segmentation(data):
    """Six iterations."""
    masks, pack = {"type": "LoadAnnotations"}, {"type": "PackSegInputs"}
    dataset = {
        "type": "BaseSegDataset",
        "img_suffix": ".png",
        "data_prefix": {"img_path": f"{data}/images", "seg_map_path": f"{data}/masks"},
        "metainfo": {"classes": ("dark", "bright"), "palette": [[0] * 3, [255] * 3]},
    }
    stages = {"embed_dims": 8, "depths": (2, 2), "num_heads": (2, 4), "strides": (4, 2)}
    head = {"type": "FCNHead", "in_channels": 16, "channels": 8, "num_convs": 1, "num_classes": 2}
    head.update(dropout_ratio=0, norm_cfg={"type": "BN"})
    normalise = {"type": "SegDataPreProcessor", "mean": [128] * 3, "std": [64] * 3}
    return {
        "default_scope": "mmseg",
        "model": {
            "type": "EncoderDecoder",
            "data_preprocessor": {**normalise, "size": (32, 32)},
            "backbone": {**SWIN, **stages},
            "decode_head": dict(head),
            "auxiliary_head": dict(head),
            "test_cfg": {"mode": "whole"},
        },
        **loaders(dataset, [LOAD, masks, pack], [LOAD, masks, pack], "InfiniteSampler"),
        "val_evaluator": {"type": "IoUMetric"},
        "test_evaluator": {"type": "IoUMetric"},
        "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": 6, "val_interval": 2},
        "param_scheduler": [{"type": "PolyLR", "by_epoch": False, "end": 6}],
        "log_processor": {"by_epoch": False},
        "default_hooks": {"checkpoint": {"by_epoch": False, "interval": 2, "save_best": "mIoU"}},
        "tta_model": {"type": "SegTTAModel"},
        "tta_pipeline": [LOAD, {"type": "TestTimeAug", "transforms": [FLIPS, [masks], [pack]]}],
    }


class Project:
    """One project's config, and its two scripts."""

    def __init__(self, name, data, folder):
        pytest.importorskip(name)
        self.name, self.folder = name, folder
        self.config = {"mmpretrain": classification, "mmseg": segmentation}[name](data)
        self.config.update(val_cfg={}, test_cfg={}, randomness={"seed": 1})
        self.config["optim_wrapper"] = {"optimizer": {"type": "AdamW", "lr": 0.01}}

    def _run(self, action, hook, work_dir, changes, *, tta=False, stop=None):
        config = Config(copy.deepcopy(self.config))
        config.merge_from_dict({"default_hooks.checkpoint.type": HOOKS[hook], **changes})
        config.work_dir = str(self.folder / hook / work_dir)
        config.experiment_name = f"{self.name}{next(_runs)}"
        if tta:
            config.model = {**config.tta_model, "module": config.model}
            config.test_dataloader.dataset.pipeline = config.tta_pipeline
        # mmengine 0.10.7 cannot open the stock hook's own files with torch's safe loader.
        unsafe = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if hook == "stock" else {}
        with mock.patch.dict(os.environ, unsafe):
            runner = QuickRunner.from_cfg(config)
            runner.register_hook(Witness(stop=stop))
            return runner, getattr(runner, action)()

    def train(self, hook, changes=(), work_dir="run", stop=None):
        runner, _ = self._run("train", hook, work_dir, dict(changes), stop=stop)
        logs = runner.message_hub.log_scalars
        numbers = {k: log.data[0].tolist() for k, log in logs.items() if "time" not in k}
        return {"weights": every_tensor(runner), "log": numbers, "files": files(runner.work_dir)}

    def test(self, hook, source, changes=(), *, tta=False):
        changes = {"load_from": source, **dict(changes)}
        runner, scores = self._run("test", hook, "test", changes, tta=tta)
        scores = {name: float(score) for name, score in scores.items() if "time" not in name}
        return {"weights": every_tensor(runner), "scores": scores}

    def last(self, hook, work_dir="run"):
        return (self.folder / hook / work_dir / "last_checkpoint").read_text()


def every_tensor(runner):
    """A LoRA model leaves most of its parameters out of its state dict."""
    return [weights(runner), [parameter.detach() for parameter in runner.model.parameters()]]


def same_under_both(flow):
    stock, ours = flow("stock"), flow("ours")
    assert_same(ours, stock)
    return ours


@pytest.fixture(params=["mmpretrain", "mmseg"])
def project(request, data, tmp_path):
    return Project(request.param, data, tmp_path)


@pytest.fixture
def mmpretrain(data, tmp_path):
    return Project("mmpretrain", data, tmp_path)


@pytest.mark.parametrize("custom_hooks", [[], [EMA]], ids=["plain", "ema"])
def test_train_resume_and_test(project, custom_hooks):
    changes = {"custom_hooks": custom_hooks}
    unbroken = same_under_both(lambda hook: project.train(hook, changes))
    for writer in HOOKS:
        with pytest.raises(Stopped):
            project.train(writer, changes, "stopped", stop=3)
        resume = {**changes, "resume": True, "load_from": project.last(writer, "stopped")}
        resumed = same_under_both(lambda h, r=resume, w=writer: project.train(h, r, w)["weights"])
        assert_same(resumed, unbroken["weights"])
    same_under_both(lambda hook: project.test(hook, project.last(hook), changes))


def test_tta(project):
    project.train("stock")
    source = project.last("stock")
    tested = same_under_both(lambda hook: project.test(hook, source, tta=True))
    assert_same(dict(tested["weights"][0]), dict(ckptreg.read(source)["state_dict"]))


@pytest.mark.parametrize("custom_hooks", [[], [EMA]], ids=["plain", "ema"])
def test_fine_tuning_with_another_number_of_classes(project, custom_hooks):
    heads = {"mmpretrain": ["head"], "mmseg": ["decode_head", "auxiliary_head"]}[project.name]
    project.train("stock", {f"model.{head}.num_classes": 5 for head in heads} | NO_VALIDATION)
    changes = {"load_from": project.last("stock"), "custom_hooks": custom_hooks}
    same_under_both(lambda hook: project.train(hook, changes, "tuned")["weights"])


NO_VALIDATION = dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])


def test_mmseg_evaluates_without_the_auxiliary_head_but_not_with_fewer_layers(data, tmp_path):
    project = Project("mmseg", data, tmp_path)
    project.train("stock")
    source = project.last("stock")
    same_under_both(lambda hook: project.test(hook, source, {"model.auxiliary_head": None}))
    with pytest.raises(ckptreg.MismatchError, match="another architecture"):
        project.test("ours", source, {"model.backbone.depths": (2, 1)})


@pytest.mark.parametrize("on_ema", [True, False])
def test_mmpretrain_scores_the_weights_that_its_ema_hook_chooses(mmpretrain, on_ema):
    changes = {"custom_hooks": [{**EMA, "evaluate_on_ema": on_ema, "evaluate_on_origin": True}]}
    trained = same_under_both(lambda hook: mmpretrain.train(hook, changes)["weights"])
    tested = same_under_both(lambda hook: mmpretrain.test(hook, mmpretrain.last(hook), changes))
    assert_same(tested["weights"], trained)


def test_mmpretrain_trains_resumes_and_tests_lora(mmpretrain):
    mmpretrain.train("stock", work_dir="base")
    base = mmpretrain.last("stock", "base")

    def lora(hook):
        source = f"ckptreg://{base}" if hook == "ours" else base
        module = {**mmpretrain.config["model"]["backbone"]}
        module["init_cfg"] = {"type": "Pretrained", "checkpoint": source, "prefix": "backbone"}
        adapted = {"type": "LoRAModel", "module": module, "rank": 2, "targets": [{"type": "qkv"}]}
        return {"model.backbone": {"_delete_": True, **adapted}}

    unbroken = same_under_both(lambda hook: mmpretrain.train(hook, lora(hook)))
    with pytest.raises(Stopped):
        mmpretrain.train("ours", lora("ours"), "stopped", stop=3)
    resumed = mmpretrain.train("ours", {**lora("ours"), "resume": True}, "stopped")
    assert_same(resumed, unbroken)
    same_under_both(lambda hook: mmpretrain.test(hook, mmpretrain.last(hook), lora(hook)))
