# Fine-tune a tiny Swin in mmsegmentation from a file in the official format, with a larger window
# than it was trained with. The first start takes those weights; every later one resumes.
default_scope = "mmseg"
custom_imports = dict(imports=["toy_segmentation"])

default_hooks = dict(
    checkpoint=dict(
        type="ckptreg.MMEngineHook",
        by_epoch=False,
        interval=4,
        max_keep_ckpts=2,
        save_best="mIoU",
        plugins=["swin_to_mm", "swin"],
        init_from="{{ fileDirname }}/../tests/data/swin_mm/official.pth",
        preemption=True,
    )
)

model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(type="SegDataPreProcessor", size=(64, 64)),
    backbone=dict(
        type="SwinTransformer",
        pretrain_img_size=64,
        embed_dims=8,
        window_size=8,
        mlp_ratio=2,
        depths=(2, 2),
        num_heads=(2, 4),
        strides=(4, 2),
        out_indices=(1,),
    ),
    decode_head=dict(type="FCNHead", in_channels=16, channels=8, num_convs=1, num_classes=2),
    test_cfg=dict(mode="whole"),
)

train_dataloader = dict(
    dataset=dict(type="ToySquares"), sampler=dict(type="InfiniteSampler"), batch_size=2
)
val_dataloader = dict(
    dataset=dict(type="ToySquares", seed=100, size=2),
    sampler=dict(type="DefaultSampler", shuffle=False),
    batch_size=1,
)
val_evaluator = dict(type="IoUMetric")

train_cfg = dict(by_epoch=False, max_iters=16, val_interval=4)
val_cfg = dict()
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=0.01))
param_scheduler = [dict(type="PolyLR", by_epoch=False, end=16)]
log_processor = dict(by_epoch=False)
randomness = dict(seed=0)
