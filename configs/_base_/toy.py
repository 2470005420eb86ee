model = dict(type="ToyClassifier")

train_dataloader = dict(
    dataset=dict(type="ToyPoints", jitter=0.1),
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    batch_size=8,
)
val_dataloader = dict(
    dataset=dict(type="ToyPoints", seed=1, size=64),
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    batch_size=32,
)
val_evaluator = dict(type="ToyAccuracy")

train_cfg = dict(by_epoch=True, max_epochs=12)
val_cfg = dict()
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=0.01))
param_scheduler = [dict(type="MultiStepLR", milestones=[8], end=1000)]

randomness = dict(seed=0)
resume = True
