"""What transformers and peft really write and read, and models on the Hub."""

import os
import shutil

import pytest
import torch

import ckptreg
from ckptreg import tools
from ckptreg._cli import main
from support.commands import in_an_empty_directory  # noqa: F401

pytestmark = pytest.mark.slow
TOKENS = torch.tensor([[1, 5, 9, 2]])


def llama(kind="LlamaForCausalLM", *, seed=0, tied=True):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 0}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=tied, **sizes
    )
    torch.manual_seed(seed)
    return getattr(transformers, kind)(config).eval()


def assert_same_outputs(one, other):
    assert torch.equal(one.eval()(TOKENS).logits, other.eval()(TOKENS).logits)


@pytest.mark.parametrize("size", ["5GB", "4KB"])
def test_a_saved_model_fills_one_that_has_no_weights_yet(size):
    from accelerate import init_empty_weights

    llama().save_pretrained("m", max_shard_size=size)
    with init_empty_weights():
        empty = llama()
    empty.tie_weights()
    for model in (llama(seed=1), empty):
        ckptreg.load_weights(model, "m", purpose="eval")
        assert_same_outputs(model, llama())


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", ["5GB", "4KB"])
def test_from_pretrained_opens_an_export(size, tied):
    from transformers import AutoModelForCausalLM

    model = llama(tied=tied)
    model.config.save_pretrained(".")
    with ckptreg.Checkpointer("run", {"model": model}) as checkpointer:
        checkpointer.save(0)
    assert not main(["convert", "run@0", "out/", "--shard-size", size, "--config", "config.json"])
    loaded, problems = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(problems.values())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert_same_outputs(loaded, model)


def test_offloaded_weights_are_not_taken_for_empty_ones():
    from accelerate import cpu_offload

    with pytest.raises(ckptreg.MismatchError, match="offloaded"):
        ckptreg.load_weights(cpu_offload(llama(), "cpu"), llama(seed=1).state_dict())


def adapted(kind, options, seed, name="default"):
    import peft

    classifies = options.get("task_type") == "SEQ_CLS"
    base = llama("LlamaForSequenceClassification" if classifies else "LlamaForCausalLM", tied=False)
    model = peft.get_peft_model(base, getattr(peft, kind)(**options), adapter_name=name)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", {}),
        ("LoraConfig", {"use_dora": True}),
        ("LoraConfig", {"task_type": "SEQ_CLS"}),
        ("LoraConfig", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("LoraConfig", {"modules_to_save": ["lm_head", "norm"]}),
        ("LoraConfig", {"trainable_token_indices": [1, 5]}),
        ("IA3Config", {}),
        ("LoHaConfig", {"target_modules": ["q_proj"]}),
        ("PromptTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}),
        ("PrefixTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}),
    ],
)
def test_an_adapter(kind, options):
    (trained := adapted(kind, options, 1)).save_pretrained("adapter")
    report = ckptreg.load_weights(
        model := adapted(kind, options, 2, "mine"), "adapter", purpose="eval"
    )
    assert (report.missing, report.unexpected) == ([], [])
    assert_same_outputs(model, trained)


def test_an_adapter_in_and_out_of_other_models():
    import peft

    (trained := adapted("LoraConfig", {}, 1)).save_pretrained("adapter")
    with pytest.raises(ckptreg.MismatchError, match="get_peft_model"):
        ckptreg.load_weights(llama(), "adapter")
    with pytest.raises(ckptreg.MismatchError, match="lora_alpha=8.* has 32"):
        ckptreg.load_weights(adapted("LoraConfig", {"lora_alpha": 32}, 2), ckptreg.read("adapter"))
    with pytest.raises(ckptreg.MismatchError, match="no place for .*v_proj"):
        ckptreg.load_weights(adapted("LoraConfig", {"target_modules": ["q_proj"]}, 2), "adapter")
    (model := llama(tied=False)).add_adapter(peft.PeftConfig.from_pretrained("adapter"))
    with ckptreg.Checkpointer("run", {"model": model}) as checkpointer:
        checkpointer.resume(init_from="adapter/adapter_model.safetensors")
    assert_same_outputs(model, trained)
    tools.convert("adapter", "out/")
    assert_same_outputs(peft.PeftModel.from_pretrained(llama(tied=False), "out"), trained)


def test_shards_in_the_hubs_cache_open_offline(monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commit, repository = "a" * 40, tmp_path / "models--owner--name"
    llama().save_pretrained(snapshot := repository / "snapshots" / commit, max_shard_size="4KB")
    llama(seed=1).save_pretrained(snapshot / "other")
    (repository / "refs/refs/pr").mkdir(parents=True)
    for branch in ("main", "refs/pr/1"):
        (repository / "refs" / branch).write_text(commit)
    for rest, seed in {
        "": 0,
        f"@{commit}": 0,
        "@refs/pr/1/other": 1,
        "/other/model.safetensors": 1,
    }.items():
        ckptreg.load_weights(model := llama(seed=2), f"hf://owner/name{rest}", purpose="eval")
        assert_same_outputs(model, llama(seed=seed))
    os.remove(shard := next(snapshot.glob("model-00002-*")))
    with pytest.raises(ckptreg.StorageError, match=shard.name):
        ckptreg.read("hf://owner/name")
    shutil.rmtree(repository)
    with pytest.raises(ckptreg.StorageError, match="cannot be reached"):
        ckptreg.read("hf://owner/name")
    with pytest.raises(ckptreg.ConfigError, match="hf://owner/name"):
        ckptreg.read("hf://gpt2")


def test_a_model_on_the_hub():
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        expected = AutoModel.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"The Hub cannot be reached: {error}")
    ckptreg.load_weights(model := AutoModel.from_config(expected.config).eval(), f"hf://{name}")
    assert not tools.diff(f"hf://{name}@main/model.safetensors", f"hf://{name}")
    assert tools.verify(f"hf://{name}")[0].sound
    tools.convert(f"hf://{name}", "out/", shard_size="30MB")
    for other in (model, AutoModel.from_pretrained("out")):
        torch.testing.assert_close(other.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(other(TOKENS).pooler_output, expected(TOKENS).pooler_output)
    with pytest.raises(ckptreg.StorageError, match="absent.safetensors"):
        tools.inspect(f"hf://{name}/absent.safetensors")
