"""Made-up images for mmsegmentation: a bright square on noise."""

import torch
from mmengine.structures import PixelData
from mmseg.registry import DATASETS
from mmseg.structures import SegDataSample


@DATASETS.register_module()
class ToySquares(torch.utils.data.Dataset):
    def __init__(self, size=8, side=64, seed=0):
        self.metainfo = {"classes": ("background", "square")}
        self.size, self.side, self.seed = size, side, seed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator, side = torch.Generator().manual_seed(self.seed + index), self.side
        top, left = torch.randint(side // 2, (2,), generator=generator).tolist()
        mask = torch.zeros(1, side, side, dtype=torch.long)
        mask[:, top : top + side // 2, left : left + side // 2] = 1
        sample = SegDataSample(metainfo={"ori_shape": (side, side), "img_shape": (side, side)})
        sample.gt_sem_seg = PixelData(data=mask)
        image = torch.randn(3, side, side, generator=generator) + 2 * mask
        return {"inputs": image, "data_samples": sample}
