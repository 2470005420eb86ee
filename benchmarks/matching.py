"""How much `tools.match` finds, and whether any of it is wrong: `python benchmarks/matching.py`.

transformers renames many architectures' keys as it loads them, so its own conversion tables give
the right answer for pairs of real naming schemes. Each pair is matched in both directions.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from ckptreg import tools

ARCHITECTURES = """ViTForImageClassification ViTMAEForPreTraining DeiTModel BeitModel Dinov2Model
Dinov2WithRegistersModel DINOv3ViTModel DINOv3ConvNextModel SwinForImageClassification YolosModel
SegformerForSemanticSegmentation VideoMAEModel VivitModel ASTModel IJepaModel AltCLIPModel
GPTNeoXForCausalLM EsmModel MimiModel LlavaForConditionalGeneration Qwen2VLForConditionalGeneration
Qwen2AudioForConditionalGeneration FuyuForCausalLM NomicBertModel RTDetrForObjectDetection
DFineForObjectDetection LwDetrForObjectDetection MaskFormerModel"""
# The matcher's rules and vocabulary were written without a look at these. Keep it that way.
HELD_OUT = """RfDetrForObjectDetection SwinBackbone ViTMSNForImageClassification TimesFm2_5Model
VideoLlavaForConditionalGeneration MllamaForConditionalGeneration OlmoHybridForCausalLM GteModel
GraniteSpeechForConditionalGeneration JinaEmbeddingsV3Model CohereAsrForConditionalGeneration
Sapiens2Model Tipsv2Model Sam3TrackerModel RadioModel PaddleOCRVLForConditionalGeneration
Molmo2Model QianfanOCRModel HrmTextForCausalLM"""

State = dict[str, torch.Tensor]


def pairs(names: str) -> Iterator[tuple[str, State, State]]:
    """Each architecture's published and in-memory state. A renamed tensor is one object in both."""
    for name in names.split():
        kind = getattr(transformers, name)
        options = {"vocab_size": 33} if name == "EsmModel" else {}
        with torch.device("meta"):
            model = kind(kind.config_class(**options))
        state = model.state_dict()
        yield name, revert_weight_conversion(model, dict(state)), state


def measure(names: str) -> bool:
    """Print the figures for these architectures. True if any match is wrong."""
    totals, slowest = [0, 0, 0], 0.0
    for name, published, in_memory in pairs(names):
        for source, target in (published, in_memory), (in_memory, published):
            start = time.process_time()
            found = tools.match(dict(sorted(source.items())), target).matched
            slowest = max(slowest, (time.process_time() - start) * 1000 / max(len(target), 1000))
            origins = {id(tensor): key for key, tensor in source.items()}
            known = {key: origins[id(t)] for key, t in target.items() if id(t) in origins}
            right = sum(found.get(key) == (origin,) for key, origin in known.items())
            counts = [len(known), right, len(found.keys() & known.keys()) - right]
            totals = [a + b for a, b in zip(totals, counts, strict=True)]
            print("{:36} {:5} tensors {:5} right {:3} wrong".format(name, *counts))
    print("{:36} {:5} tensors {:5} right {:3} wrong".format("All", *totals))
    print(f"At most {slowest:.2f} s of CPU time for 1,000 tensors.")
    return bool(totals[2])


if __name__ == "__main__":
    sys.exit(measure(HELD_OUT if "--held-out" in sys.argv else ARCHITECTURES))
