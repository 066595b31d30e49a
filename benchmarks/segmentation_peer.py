"""torchvision's side of the segmentation workload. It runs where torchvision is installed, and Stoker is not."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2


class Pairs:
    """Decodes with torchvision's own decoders, or with Pillow, and crops the result as it is."""

    def __init__(self, folder, decoder, settings):
        self.images, self.masks = (sorted(Path(folder, side).iterdir()) for side in ("images", "masks"))
        self.decoder = decoder
        crop = v2.RandomResizedCrop(settings["size"], settings["scale"])
        jitter = [v2.ColorJitter(*[settings["jitter"]] * 3)] if "jitter" in settings else []
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip(), *jitter, v2.ToImage()])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        if self.decoder == "Pillow":
            image, mask = Image.open(self.images[row]), Image.open(self.masks[row])
        else:
            image, mask = tv_tensors.Image(decode_image(self.images[row])), decode_image(self.masks[row])
        image, mask = self.transform(image, tv_tensors.Mask(mask))
        return image.as_subclass(torch.Tensor), mask.as_subclass(torch.Tensor)[0]


def batches(folder, batch_size, settings, decoder, workers):
    """Workers send bytes, which is faster than sending wide values, and the loop widens whole batches."""
    for images, masks in DataLoader(Pairs(folder, decoder, settings), batch_size, shuffle=True, num_workers=workers):
        if "mean" in settings:
            mean, std = (255 * torch.tensor(settings[name]).view(3, 1, 1) for name in ("mean", "std"))
            images = images.float().sub_(mean).div_(std)
        yield images, masks.long()


def serve(folder, batch_size):
    """Answers each line, which gives a way and a limit in seconds, with its speed and the marks of the masks."""
    warnings.simplefilter("ignore")
    epoch = partial(batches, folder, batch_size)
    for line in sys.stdin:
        settings, decoder, workers, limit = json.loads(line)
        marks, began = [], perf_counter()
        for images, masks in epoch(settings, decoder, workers):
            assert images.shape[1:] == (3, *masks.shape[1:]) == (3, settings["size"], settings["size"])
            marks += masks[:, ::64, ::64].amin((1, 2)).tolist()
            if limit is not None and perf_counter() - began > limit:
                break
        print(json.dumps([len(marks) / (perf_counter() - began), marks]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
