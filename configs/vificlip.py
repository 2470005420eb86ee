# ViFi-CLIP: keep every checkpoint and name the best.
_base_ = ["_base_/toy.py"]

default_hooks = dict(
    checkpoint=dict(
        type="ckptreg.MMEngineHook",
        interval=1,
        plugins=[dict(type="vificlip", metric="toy/accuracy")],
    )
)
