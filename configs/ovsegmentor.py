# OVSegmentor: keep the newest, the best and every tenth epoch.
_base_ = ["_base_/toy.py"]

default_hooks = dict(
    checkpoint=dict(
        type="ckptreg.MMEngineHook",
        interval=1,
        plugins=[dict(type="ovsegmentor", metric="toy/accuracy")],
    )
)
