"""`python -m scripts.compare_torchvision` checks `Decode` against torchvision, for the same crops and jitter.

torchvision needs a torch of its own, so it runs in the segmentation benchmark's environment. That is the one which
STOKER_BENCH_TORCHVISION names, or else one that is made on first use.
"""

import io
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CASES = {
    "random crop": {"size": (96, 128), "crop": "random", "flip": True},
    "enlarged crop": {"size": 512, "crop": "random", "flip": True},
    "center crop": {"size": 224, "resize": 256},
    "stretched": {"size": (300, 200), "crop": None},
    "own shape": {"resize": 200, "max_size": 250, "flip": True},
    "jitter": {"size": 224, "crop": "random", "jitter": (0.4, 0.4, 0.4, 0.2)},
    "normalized": {"size": 224, "crop": "random", "mean": MEAN, "std": STD},
}
LIMITS = {
    "pixel, mean": 1,
    "pixel, most": 1.01,
    # Each change of colour enlarges the one level by which resizing may differ.
    "jittered, most": 6,
    "reduced JPEG, mean": 4,
    "mask, % differing": 0.5,
    "box, most": 0.001,
}


def files():
    from tests.images.support import encoded, noise, photograph

    yield from (encoded(photograph(401, 333), format) for format in ("PNG", "JPEG"))
    yield encoded(noise(173, 257))
    # Pillow would clip the file of 16 bits.
    corpus = sorted(Path(__file__).parent.parent.parent.glob("shared/corpus/image/*"))
    yield from (path.read_bytes() for path in corpus if "g16" not in path.name)


def upright(data):
    image = Image.open(io.BytesIO(data))
    image.info.pop("transparency", None)
    return ImageOps.exif_transpose(image).convert("RGB")


def with_stoker():
    """Yield each case's inputs, what was drawn for them, and the result."""
    from unittest import mock

    import stoker
    from stoker.columns.pixels.decoder import Decoder
    from tests.images.support import encoded

    generator, draw, drawn = np.random.default_rng(0), Decoder.__call__, []
    for data in files():
        width, height = upright(data).size
        mask = np.asarray(Image.fromarray(generator.integers(0, 256, (9, 9), np.uint8)).resize((width, height), 0))
        boxes = np.sort(generator.random((6, 2, 2)) * (width, height), axis=1).reshape(6, 4)
        rows = stoker.from_arrays({"image": [data], "mask": [encoded(Image.fromarray(mask))], "boxes": boxes[None]})
        for name, options in CASES.items():
            decode = stoker.images.Decode(masks=["mask"], boxes="boxes", layout="NCHW", **options)
            for row in range(4):
                with mock.patch.object(Decoder, "__call__", lambda *given: drawn.append(draw(*given)) or drawn[-1]):
                    result = rows.take([0] * 4).map(decode)[row]
                crop, changes = drawn[-1]
                yield name, data, mask, boxes, [*crop.box[0], *crop.box[1]], crop.flip, changes, result


def with_torchvision(options, data, mask, boxes, box, flip, changes):
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2
    from torchvision.transforms.v2 import functional

    image = functional.to_image(upright(data))
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape, clamping_mode="hard")
    parts, size = [], options.get("size")
    for part, way in ((image, "BILINEAR"), (tv_tensors.Mask(mask.copy()), "NEAREST_EXACT"), (boxes, "BILINEAR")):
        resize = {"interpolation": v2.InterpolationMode[way]}
        if options.get("crop") == "random":
            top, bottom, left, right = box
            part = functional.crop(part, top, left, bottom - top, right - left)
        if "resize" in options:
            part = functional.resize(part, [options["resize"]], max_size=options.get("max_size"), **resize)
            part = part if size is None else functional.center_crop(part, [size])
        else:
            part = functional.resize(part, list(size) if isinstance(size, tuple) else [size, size], **resize)
        parts.append(functional.horizontal_flip(part) if flip else part)
    parts[0] = functional.to_dtype(parts[0], torch.float32, scale=True)
    for kind, factor in changes:
        adjust = getattr(functional, f"adjust_{('brightness', 'contrast', 'saturation', 'hue')[kind]}")
        parts[0] = adjust(parts[0], factor)
    parts[0] = functional.normalize(parts[0], MEAN, STD) if "mean" in options else parts[0] * 255
    return [part.numpy() for part in parts]


def compare(cases):
    worst = {}
    for name, data, mask, boxes, box, flip, changes, ours in cases:
        image, mask, boxes = with_torchvision(CASES[name], data, mask, boxes, box, flip, changes)
        levels = np.abs(ours["image"] - image) * (255 * np.reshape(STD, (3, 1, 1)) if "mean" in CASES[name] else 1)
        spare = min((box[1] - box[0]) / mask.shape[0], (box[3] - box[2]) / mask.shape[1])
        found = {
            "mask, % differing": 100 * np.mean(ours["mask"] != mask),
            "box, most": abs(ours["boxes"] - boxes).max(),
        }
        if data.startswith(b"\xff\xd8") and spare >= 2:
            found["reduced JPEG, mean"] = levels.mean()
        else:
            found |= {"pixel, mean": levels.mean(), "jittered, most" if changes else "pixel, most": levels.max()}
        for measure, value in found.items():
            worst[name, measure] = max(worst.get((name, measure), 0), value)
    for (name, measure), value in sorted(worst.items()):
        print(f"{name:<16}{measure:<20}{value:8.4f}  {'TOO MUCH' * bool(value > LIMITS[measure])}")
    return any(value > LIMITS[measure] for (_, measure), value in worst.items())


def main():
    from benchmarks.segmentation import peer

    with tempfile.NamedTemporaryFile() as cases:
        pickle.dump(list(with_stoker()), cases)
        cases.flush()
        return subprocess.run([peer() / "bin/python", "-P", __file__, cases.name]).returncode


if __name__ == "__main__":
    sys.exit(int(compare(pickle.loads(Path(sys.argv[1]).read_bytes()))) if sys.argv[1:] else main())
