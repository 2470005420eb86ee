# SoftGroup: keep the newest, the powers of two and every sixteenth epoch.
_base_ = ["_base_/toy.py"]

default_hooks = dict(
    checkpoint=dict(
        type="ckptreg.MMEngineHook",
        interval=1,
        plugins=["softgroup"],
    )
)
