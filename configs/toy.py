"""Small models and made-up data, so that the configs here train on a CPU in seconds."""

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from torch import nn


@DATASETS.register_module()
class ToyPoints(torch.utils.data.Dataset):
    """Points in a cloud for each class. ``jitter`` is an augmentation."""

    def __init__(self, size=32, classes=3, seed=0, jitter=0.0):
        self.metainfo = {"classes": tuple(f"class {n}" for n in range(classes))}
        self.labels, self.jitter = torch.arange(size) % classes, jitter
        noise = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
        self.points = noise + 2 * torch.eye(8)[self.labels]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = self.jitter * torch.randn(8) if self.jitter else 0
        return {"points": self.points[index] + noise, "labels": self.labels[index]}


@MODELS.register_module()
class ToyClassifier(BaseModel):
    def __init__(self, classes=3, dropout=0.1, init_cfg=None):
        super().__init__(init_cfg=init_cfg)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(dropout)
        self.backbone = nn.Sequential(*layers)
        self.head = nn.Linear(16, classes)

    def forward(self, points, labels, mode="tensor"):
        logits = self.head(self.backbone(points))
        if mode == "loss":
            return {"loss": nn.functional.cross_entropy(logits, labels)}
        return [{"right": bool(right)} for right in logits.argmax(1) == labels]


@METRICS.register_module()
class ToyAccuracy(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results += [sample["right"] for sample in data_samples]

    def compute_metrics(self, results):
        return {"accuracy": 100 * sum(results) / len(results)}
