"""What the words in a layer's name say about its job. This is vocabulary, and names no model."""

from __future__ import annotations

import re
from functools import lru_cache

Words = frozenset[str]

# Each meaning with its usual spellings. They are replaced in this order, so phrases come first.
_SPELLINGS = {
    "cross attn": r"(enc dec|encoder|cross|src|x) ?att(n|ention)?( self)?",
    "self attn": r"selfatt(n|ention)|sa",
    "attn": r"att(n|ention|entions)?|mha|msa|mhsa",
    "encoder branch": r"encoder [qk]",
    "attn interleaved": r"query key value",
    "attn qkv": r"w?qkv|attn in proj|c attn",
    "attn kv": r"w?kv|key value",
    "mlp gateup": r"gate up|w 1[23]",
    "mlp gate": r"wi 0",
    "mlp down": r"4 h to h",
    "mlp up": r"wi( 1)?|c fc|intermediate|h to 4 h",
    "mlp": r"ffns?|ffw?|feed ?forward|dense relu dense|(swi|ge)? ?glu",
    "magnitude": r"weight g|parametrizations weight original 0",
    "direction": r"weight v|parametrizations weight original 1",
    "q": r"w?q|query|queries",
    "k": r"w?k|keys?",
    "v": r"w?v|values?",
    "clstoken": r"(cls|class) (token|emb\w*)",
    "type": r"token type|segment|seg",
    "head": r"lm head$|predictions?( decoder)?|heads?|classifier|cls|logits|embed out|unembed",
    "out": r"w?o|outputs?",
    "token embed": r"wte|shared",
    "pos embed": r"wpe",
    "token": r"tok|tokens|words?",
    "pos": r"position(s|al)?",
    "embed": r"emb|embed\w+|stem",
    "rel": r"relative",
    "reg": r"registers?",
    "dist": r"distillation",
    "pool": r"pooler|pooling",
    "early norm": r"prenorm",
    "late norm": r"postnorm",
    "norm": r"\w*norm(s|alization)?|ln|bn|gn",
    "late": r"post|after|final|last|(?<=norm )f",
    "early": r"pre|before|input",
    "scale": r"ls|layerscale|gamma|lambda",
    "shortcut": r"downsample|downsampling|skip",
    "vision": r"visual|image|img",
    "text": r"textual|txt|language",
    "encoder": r"enc",
    "decoder": r"dec",
}
_MEANINGS = [(re.compile(rf"\b(?:{spelling})\b"), word) for word, spelling in _SPELLINGS.items()]
_FILLER = re.compile(
    r"\d+|(res)?blocks?|layers?|stages?|h|c|to|w|weight|param(s|eters?)?|module|"
    r"conv(s|olution)?|linear|lin|dense|fc|proj(ection)?|rms|batch"
)
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")

# Two layers with different words from one of these sets have different jobs.
_OPPOSITES = [
    frozenset(words.split())
    for words in (
        *("attn mlp", "self cross", "gate up down", "early late", "norm scale"),
        *("vision text audio", "encoder decoder", "student teacher", "embed head pool"),
        *(
            "pos type patch clstoken mask dist reg",
            "pos type patch vocabulary",
            "embed out",
            "embed late",
        ),
    )
]
_OPPOSABLE = frozenset().union(*_OPPOSITES)
# A layer that has one of these jobs is only ever paired with another that has it.
ROLES = frozenset(["q", "k", "v", "qkv", "kv", "interleaved"])
# These say where a layer is, and one scheme often leaves out what another spells out.
PLACES = frozenset(
    ["early", "late", "embed", "patch", "self", "vision", "text", "model", "out", "encoder"]
)


@lru_cache(maxsize=4096)
def words_of(name: str) -> Words:
    """The meanings in a name, and its unknown words, without numbers and filler."""
    text = " ".join(_TOKEN.findall(name)).lower()
    for spelling, meaning in _MEANINGS:
        text = spelling.sub(meaning, text)
    words = {word for word in text.split() if not _FILLER.fullmatch(word)}
    if {"mlp", "out"} <= words:
        words = words - {"out"} | {"down"}
    if {"token", "embed"} <= words and not words & {"mask", "dist", "reg", "pos"}:
        words.add("vocabulary")
    if {"norm", "late", "attn"} <= words:
        # `post_attention_layernorm` usually belongs to the MLP, so it is no `attention_norm`.
        words = words - {"late", "attn", "self"} | {"postattn"}
    elif "norm" in words and words & {"attn", "mlp"}:
        words.discard("early")
    return frozenset(words)


def role_of(name: str) -> str | None:
    """Which of attention's projections a layer is. Only the end of its name can say so."""
    *above, last = re.split(r"[./]", name)
    own = words_of(last) or last.isdigit()
    found = ROLES & words_of(
        ".".join([*above[-1:], last] if last == "in_proj" or not own else [last])
    )
    return min(found, default=None)


def opposed(first: Words, second: Words) -> bool:
    """Whether two names show that their layers have different jobs."""
    return _opposed(first & _OPPOSABLE, second & _OPPOSABLE)


@lru_cache(maxsize=4096)
def _opposed(first: Words, second: Words) -> bool:
    return any(first & set_ and second & set_ and not first & second & set_ for set_ in _OPPOSITES)


def turn(words: Words) -> float | None:
    """When a layer runs within its block, if its name says so. Only the order has a meaning."""
    # A plain `output` follows the MLP's up projection.
    turns = {"cross": 2, "postattn": 1.5, "attn": 1, "up": 3, "down": 3.2, "mlp": 3.1, "out": 3.1}
    if "gate" in words:  # It runs beside the up projection, and either may be numbered first.
        return None
    for word, value in turns.items():
        if word in words:
            return value + 0.3 * ("late" in words)
    return 4 if "late" in words else 0 if words & {"early", "embed"} else None
