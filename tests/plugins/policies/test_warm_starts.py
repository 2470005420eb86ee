"""Warm starts give the tensors that the source projects gave."""

import pytest
import torch
from torch import nn

import ckptreg
from support import reference
from support.runs import assert_same, snapshot

FOLDER = reference.DATA / "warmstart"
REFUSED = ["ovsegmentor_stage1_bad_shape", "swin_bad_embed_width", "swin_bad_num_heads"]
MENDED = ["swin_extra_block", "swin_no_head", "softgroup_prefixed_source"]
MENDED += ["vificlip_unprefixed_bad_shape", "vificlip_unprefixed_same_shape"]
SAME = sorted({*reference.cases("warmstart")} - {*REFUSED, *MENDED, "softgroup_spconv_convert"})


def prepare(case):
    record = reference.recorded("warmstart", case)
    model = reference.build_model(record["target"])
    model.load_state_dict(reference.tensors("warmstart", record["target"]["initial"]))
    options = {"class_map": record["class_map"]} if record.get("class_map") else {}
    return record, model, [{"type": record["project"], **options}]


def source_of(record):
    source = reference.tensors("warmstart", record["source"])
    return source[record["source_key"]] if record["source_key"] else source


@pytest.mark.parametrize("case", SAME)
def test_the_tensors_are_the_recorded_ones(case):
    record, model, plugins = prepare(case)
    wrapped = nn.DataParallel(model) if record["target"]["wrapped_prefix"] else model
    report = ckptreg.load_weights(wrapped.cpu(), FOLDER / record["source"], plugins=plugins)
    expected = reference.tensors("warmstart", record["expected"])
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=1e-6, rtol=0)
    for key, outcome in record["outcome"].items():
        if outcome.startswith("copied:"):
            assert report[key].source == outcome.removeprefix("copied:").removeprefix("module.")
        else:
            assert report[key].action in (
                ["kept", "missing"] if outcome == "kept" else "transformed"
            )


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_fit_raises_with_the_model_untouched(case):
    record, model, plugins = prepare(case)
    before = snapshot({"model": model})
    with pytest.raises(ckptreg.MismatchError, match="drop_mismatched"):
        ckptreg.load_weights(model, FOLDER / record["source"], plugins=plugins)
    assert_same(snapshot({"model": model}), before)


@pytest.mark.parametrize("case", MENDED)
def test_where_the_project_failed_the_rest_loads(case):
    record, model, plugins = prepare(case)
    before = snapshot({"model": model})["model"]
    source = {key.removeprefix("module."): value for key, value in source_of(record).items()}
    ckptreg.load_weights(model, FOLDER / record["source"], plugins=plugins)
    derived = ("attn_mask", "_index", "coords_table", "_prefix", "_suffix", "text_embeddings")
    for key, value in model.state_dict().items():
        assert_same(
            value, source[key] if key in source and not key.endswith(derived) else before[key]
        )


def test_a_resized_table_is_reported_and_refused_on_a_resume():
    record, model, plugins = prepare("swin_window_up")
    source = FOLDER / record["source"]
    with pytest.raises(ckptreg.MismatchError, match=r"\(9, 2\) in the file"):
        ckptreg.load_weights(model, source, plugins=plugins, purpose="resume")
    report = ckptreg.load_weights(model, source, plugins=["drop_mismatched", *plugins])
    entry = report["layers.0.blocks.0.attn.relative_position_bias_table"]
    assert (entry.action, entry.plugin) == ("transformed", "swin")
    assert "bicubic" in entry.reason
    assert "layers.*.blocks.*.attn.relative_position_bias_table x2" in str(report)


def test_a_grid_that_is_not_square_is_not_resized():
    model = reference.build_model(
        {"layers": [{"name": "absolute_pos_embed", "type": "parameter", "shape": [1, 6, 4]}]}
    )
    with pytest.raises(ckptreg.MismatchError, match="absolute_pos_embed"):
        ckptreg.load_weights(model, {"absolute_pos_embed": torch.ones(1, 4, 4)}, plugins=["swin"])


def test_the_imagenet_22k_head_needs_its_class_map():
    record, model, _ = prepare("swin_22k_to_1k")
    with pytest.raises(ckptreg.MismatchError, match="class_map"):
        ckptreg.load_weights(model, FOLDER / record["source"], plugins=["swin"])


@pytest.mark.parametrize("text", ["4\n0\n2\n", "\ufeff4\r\n0\r\n2", " 4 \n\n0 # café\n2\n\n"])
def test_a_class_map_file_as_people_save_it(text, tmp_path):
    record, model, _ = prepare("swin_head")
    (tmp_path / "map.txt").write_bytes(text.encode())
    plugins = [{"type": "swin", "class_map": tmp_path / "map.txt"}]
    ckptreg.load_weights(model, FOLDER / record["source"], plugins=plugins)
    assert_same(model.head.weight.data, source_of(record)["head.weight"][[4, 0, 2]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"4\nn014\n", "line 2: 'n014'"),
        (b"", "map.txt has no row"),
        ("4".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_class_map_file_is_named_with_its_place(data, message, tmp_path):
    (tmp_path / "map.txt").write_bytes(data)
    with pytest.raises(ckptreg.ConfigError, match=message):
        ckptreg.read_weights({}, plugins=[{"type": "swin", "class_map": tmp_path / "map.txt"}])


@pytest.mark.parametrize("rows", [[0, 1], [0, 1, 5]])
def test_a_class_map_that_does_not_fit_raises(rows):
    record, model, _ = prepare("swin_head")
    with pytest.raises(ckptreg.MismatchError, match="class_map has"):
        ckptreg.load_weights(
            model, FOLDER / record["source"], plugins=[{"type": "swin", "class_map": rows}]
        )


def test_stage_1_surgery_never_touches_the_runs_own_checkpoints(tmp_path):
    record, model, plugins = prepare("ovsegmentor_stage1")
    with ckptreg.Checkpointer(tmp_path, {"model": model}, plugins=plugins) as ckpt:
        ckpt.resume(init_from=FOLDER / record["source"])
        model.logit_scale_mask.data.fill_(3)
        ckpt.save(0)
        model.logit_scale_mask.data.fill_(0)
        ckpt.resume(init_from=FOLDER / record["source"])
    assert model.logit_scale_mask == 3


def test_spconv1_converts_as_the_projects_tool_did_and_only_once():
    record = reference.recorded("warmstart", "softgroup_spconv_convert")
    expected = dict(reference.tensors("warmstart", record["expected"]))
    once, report = ckptreg.read_weights(FOLDER / record["source"], plugins=["spconv1"])
    assert_same(dict(once), expected)
    assert {entry.source: entry.key for entry in report.entries} == record["renamed"]
    assert_same(dict(ckptreg.read_weights(once, plugins=["spconv1"])[0]), expected)


def test_spconv1_makes_a_released_kernel_fit():
    layers = [{"name": "conv.weight", "type": "parameter", "shape": [4, 3, 3, 3, 2]}]
    model, old = reference.build_model({"layers": layers}), torch.randn(3, 3, 3, 2, 4)
    with pytest.raises(ckptreg.MismatchError):
        ckptreg.load_weights(model, {"conv.weight": old}, purpose="eval")
    for source in (old, old.permute(4, 0, 1, 2, 3)):
        model.conv.weight.data.zero_()
        plugins = ["softgroup", "spconv1"]
        ckptreg.load_weights(model, {"conv.weight": source}, plugins=plugins, purpose="eval")
        assert_same(model.conv.weight.data, old.permute(4, 0, 1, 2, 3))


def test_spconv1_lets_other_kernels_speak_for_a_cubic_one():
    old = {"a.weight": torch.randn(3, 3, 3, 3, 3), "b.weight": torch.randn(3, 3, 3, 2, 4)}
    new, _ = ckptreg.read_weights(old, plugins=["spconv1"])
    assert_same(new["a.weight"], old["a.weight"].movedim(-1, 0))
    with pytest.raises(ckptreg.MismatchError, match="converted already"):
        ckptreg.read_weights({"a.weight": old["a.weight"]}, plugins=["spconv1"])
