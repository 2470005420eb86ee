# Swin Transformer: keep every checkpoint, and resize position tables in a warm start.
_base_ = ["_base_/toy.py"]

default_hooks = dict(
    checkpoint=dict(
        type="ckptreg.MMEngineHook",
        interval=1,
        plugins=[dict(type="swin", metric="toy/accuracy")],
    )
)
