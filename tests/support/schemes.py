"""One transformer under the names that published models give it. The tables are model-labelled.

A tensor's job is its identity, so that any two schemes make a pair whose right answer is known.
"""

import torch

# The block's path; q, k and v, or the fused layer; the attention's output; the MLP's two layers;
# the two norms; the token and the position embeddings; the last norm.
SCHEMES = {
    "bert": """bert.encoder.layer.{}. attention.self.query,attention.self.key,attention.self.value
        attention.output.dense intermediate.dense output.dense attention.output.LayerNorm
        output.LayerNorm bert.embeddings.word_embeddings bert.embeddings.position_embeddings
        bert.encoder.LayerNorm""",
    "distilbert": """transformer.layer.{}. attention.q_lin,attention.k_lin,attention.v_lin
        attention.out_lin ffn.lin1 ffn.lin2 sa_layer_norm output_layer_norm
        embeddings.word_embeddings embeddings.position_embeddings transformer.LayerNorm""",
    "gpt2": """h.{}. attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj ln_1 ln_2 wte wpe ln_f""",
    "nanogpt": """transformer.h.{}. attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj ln_1 ln_2
        transformer.wte transformer.wpe transformer.ln_f""",
    "torch.nn": """encoder.layers.{}. self_attn.in_proj_ self_attn.out_proj linear1 linear2 norm1
        norm2 embedding pos_embedding encoder.norm""",
    "timm": """blocks.{}. attn.qkv attn.proj mlp.fc1 mlp.fc2 norm1 norm2 token_embed pos_embed
        norm""",
    "hub vit": """vit.encoder.layer.{}.
        attention.attention.query,attention.attention.key,attention.attention.value
        attention.output.dense intermediate.dense output.dense layernorm_before layernorm_after
        vit.embeddings.word_embeddings vit.embeddings.position_embeddings vit.layernorm""",
    "openai clip": """transformer.resblocks.{}. attn.in_proj_ attn.out_proj mlp.c_fc mlp.c_proj ln_1
        ln_2 token_embedding positional_embedding ln_final""",
    "hub clip": """text_model.encoder.layers.{}. self_attn.q_proj,self_attn.k_proj,self_attn.v_proj
        self_attn.out_proj mlp.fc1 mlp.fc2 layer_norm1 layer_norm2
        text_model.embeddings.token_embedding text_model.embeddings.position_embedding
        text_model.final_layer_norm""",
    "fairseq": """decoder.layers.{}. self_attn.q_proj,self_attn.k_proj,self_attn.v_proj
        self_attn.out_proj fc1 fc2 self_attn_layer_norm final_layer_norm decoder.embed_tokens
        decoder.embed_positions decoder.layer_norm""",
    "mmpretrain": """backbone.layers.{}. attn.qkv attn.proj ffn.layers.0.0 ffn.layers.1 ln1 ln2
        backbone.token_embed backbone.pos_embed backbone.ln1""",
    "hub llama": """model.layers.{}. self_attn.q_proj,self_attn.k_proj,self_attn.v_proj
        self_attn.o_proj mlp.up_proj mlp.down_proj input_layernorm post_attention_layernorm
        model.embed_tokens model.embed_positions model.norm""",
    "meta llama": """layers.{}. attention.wq,attention.wk,attention.wv attention.wo feed_forward.w1
        feed_forward.w2 attention_norm ffn_norm tok_embeddings pos_embeddings norm""",
    "whisper": """blocks.{}. attn.query,attn.key,attn.value attn.out mlp.0 mlp.2 attn_ln mlp_ln
        token_embedding positional_embedding ln""",
    "torchvision": """encoder.layers.encoder_layer_{}. self_attention.in_proj_
        self_attention.out_proj mlp.0 mlp.3 ln_1 ln_2 token_embedding encoder.pos_embedding
        encoder.ln""",
    "t5": """block.{}.
        layer.0.SelfAttention.q,layer.0.SelfAttention.k,layer.0.SelfAttention.v
        layer.0.SelfAttention.o layer.1.DenseReluDense.wi layer.1.DenseReluDense.wo
        layer.0.layer_norm layer.1.layer_norm shared pos_emb final_layer_norm""",
    "vit-pytorch": """transformer.layers.{}. 0.to_qkv 0.to_out.0 1.net.1 1.net.4 0.norm 1.net.0
        token_emb pos_embedding transformer.norm""",
    "gguf": """blk.{}. attn_q,attn_k,attn_v attn_output ffn_up ffn_down attn_norm ffn_norm
        token_embd position_embd output_norm""",
    "flax": """Transformer/encoderblock_{}/ attention/query,attention/key,attention/value
        attention/out MlpBlock_3/Dense_0 MlpBlock_3/Dense_1 LayerNorm_0 LayerNorm_2 token_embedder
        posembed_input Transformer/encoder_norm""",
}


def weights(scheme, depth=3, width=8, first=0):
    """The same values for every scheme, in its names and layout, sorted as in safetensors."""
    block, qkv, out, up, down, norm1, norm2, tokens, positions, norm = SCHEMES[scheme].split()
    generator, state = torch.Generator().manual_seed(0), {}

    def values(*shape):
        return torch.randn(shape, generator=generator), torch.randn(shape[0], generator=generator)

    def add(path, weight, bias=None):
        path += "" if path.endswith("_") else "/" if scheme == "flax" else "."
        leaf = "embedding" if bias is None else "kernel" if weight.ndim == 2 else "scale"
        input_first = scheme in ("gpt2", "flax") and leaf == "kernel"
        state[path + (leaf if scheme == "flax" else "weight")] = weight.T if input_first else weight
        state.update({} if bias is None else {path + "bias": bias})

    add(tokens, values(50, width)[0])
    add(positions, values(20, width)[0])
    add(norm, *values(width))
    shapes = [(width, width), (4 * width, width), (width, 4 * width), (width,), (width,)]
    for path in map(block.format, range(first, first + depth)):
        names = qkv.split(",")
        parts = (tensor.chunk(len(names)) for tensor in values(3 * width, width))
        for name, *tensors in zip(names, *parts, strict=True):
            add(path + name, *tensors)
        for name, shape in zip([out, up, down, norm1, norm2], shapes, strict=True):
            add(path + name, *values(*shape))
    return dict(sorted(state.items()))
