"""JPEGs of about 640 × 480 and PNG masks, in two folders, to shuffled and flipped random crops of 512 × 512.

Masks are delivered as int64. The second case also jitters the colours, and normalizes to float32.
"""

import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import simplejpeg
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw

import stoker
from benchmarks import memory
from benchmarks.environments import command, conversation, environment
from benchmarks.harness import CPUS, SLOW_SECONDS, Figure, made, shuffled_rows, speeds_as_figures, timed, warm
from stoker.columns.pixels import crops
from stoker.images import Decode

PAIRS, BATCH, SIDE, ROUNDS = 320, 16, 512, 3
# Each mask has one of so many ranges of class numbers, by which any crop of it shows that the right rows came.
MARKS, CLASSES = 10, 20
SIZES = [(640, 480), (640, 480), (640, 427), (480, 640), (683, 512), (500, 375), (1024, 768), (640, 512)]
CROPS = {"size": SIDE, "scale": (0.25, 1)}
NORMALIZED = CROPS | {"jitter": 0.4, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PACKAGES = "torch==2.14.1 torchvision==0.29.1"


def write(folder):
    """Parts of a photograph with grain, and masks of a dozen polygons. Those are grey, as DALI reads no palette."""
    generator, photograph = np.random.default_rng(0), Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    grain = generator.normal(0, 6, (1200, 1200, 1)).astype(np.int16)
    for side in ("images", "masks"):
        (folder / side).mkdir(parents=True, exist_ok=True)
    for number in range(PAIRS):
        (width, height), (left, top) = SIZES[number % len(SIZES)], generator.integers(0, 100, 2).tolist()
        part = photograph.resize((width, height), box=(left, top, left + 410, top + 500))
        pixels = np.clip(np.asarray(part) + grain[top : top + height, left : left + width], 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number:03}.jpg", quality=90)
        mask = Image.new("L", (width, height), lowest := number % MARKS * CLASSES)
        for _ in range(12):
            corners = generator.integers(0, (width, height)) + generator.integers(-120, 120, (6, 2))
            ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), lowest + int(generator.integers(1, CLASSES)))
        mask.save(folder / f"masks/{number:03}.png")


def write_links(pairs, copies, folder):
    for side in ("images", "masks"):
        (folder / side).mkdir(parents=True, exist_ok=True)
        for path in (pairs / side).iterdir():
            for copy in range(copies):
                os.link(path, folder / side / f"{copy}-{path.name}")


def peer():
    return environment("torchvision", PACKAGES)


def decoding(settings):
    return {"masks": ["mask"], "crop": "random", "flip": True, "layout": "NCHW"} | settings


def with_stoker(folder, settings):
    data = stoker.open({"image": folder / "images", "mask": folder / "masks"}).map(Decode(**decoding(settings)))
    return ((batch["image"], batch["mask"]) for batch in stoker.Loader(data, BATCH, shuffle=True, output="torch"))


def by_hand(pairs):
    """Pillow on a thread for each core, straight into the batch."""

    def load(rows):
        generator = np.random.default_rng(rows[0])
        images, masks = np.empty((len(rows), 3, SIDE, SIDE), np.uint8), np.empty((len(rows), SIDE, SIDE), np.int64)
        for row, pixels, numbers in zip(rows, images, masks, strict=True):
            image, mask = map(Image.open, pairs[row])
            coin, *draws = generator.random(1 + crops.DRAWS).tolist()
            (top, bottom), (left, right) = crops.random_crop(image.size[::-1], CROPS["scale"], (3 / 4, 4 / 3), draws)
            box, step = (left, top, right, bottom), -1 if coin < 0.5 else 1
            resized = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
            pixels[:] = np.asarray(resized)[:, ::step].transpose(2, 0, 1)
            numbers[:] = np.asarray(mask.resize((SIDE, SIDE), Image.Resampling.NEAREST, box))[:, ::step]
        return torch.from_numpy(images), torch.from_numpy(masks)

    with ThreadPoolExecutor(CPUS) as pool:
        yield from pool.map(load, shuffled_rows(len(pairs), BATCH))


def with_dali(pairs):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CPUS, device_id=None)
    def steps():
        sides = (list(map(str, side)) for side in zip(*pairs, strict=True))
        files, masks = (fn.readers.file(files=side, shuffle_after_epoch=True, seed=1)[0] for side in sides)
        # With one seed, both decoders choose the same crop.
        crop = {"random_area": CROPS["scale"], "random_aspect_ratio": [3 / 4, 4 / 3], "seed": 2}
        images = fn.decoders.image_random_crop(files, **crop)
        masks = fn.decoders.image_random_crop(masks, output_type=types.ANY_DATA, **crop)
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
        masks = fn.resize(masks, size=[SIDE, SIDE], interp_type=types.INTERP_NN, antialias=False)
        coin = fn.random.coin_flip()
        return fn.flip(images, horizontal=coin), fn.flip(masks, horizontal=coin)

    pipeline = steps()
    for _ in range(PAIRS // BATCH):
        images, masks = (torch.from_numpy(output.as_array()) for output in pipeline.run())
        yield images.permute(0, 3, 1, 2), masks[..., 0].long()


def bare_decoders(pairs):
    def decode(pair):
        simplejpeg.decode_jpeg(pair[0].read_bytes(), "RGBX")
        with Image.open(pair[1]) as mask:
            mask.load()

    with ThreadPoolExecutor(CPUS) as pool:
        yield from pool.map(decode, pairs)


def require_each_once(name, numbers):
    assert np.bincount(np.array(numbers) // CLASSES).tolist() == [PAIRS // MARKS] * MARKS, name


def speed_here(name, batches):
    numbers = []

    def count(batch):
        images, masks = batch
        assert images.shape == (BATCH, 3, SIDE, SIDE) and masks.shape == (BATCH, SIDE, SIDE), name
        numbers.extend(masks[:, ::64, ::64].amin((1, 2)).tolist())
        return BATCH

    speed = timed(batches, count)
    require_each_once(name, numbers)
    return speed


def speed_of_torchvision(ask, settings, decoder, workers):
    limit = None if workers else SLOW_SECONDS / 2
    speed, numbers = json.loads(ask(json.dumps([settings, decoder, workers, limit])))
    if workers:
        require_each_once("torchvision", numbers)
    return speed


def run():
    folder = made("segmentation", write)
    pairs = list(zip(*(sorted((folder / side).iterdir()) for side in ("images", "masks")), strict=True))
    warm(*(path for pair in pairs for path in pair))
    here = {
        "Stoker": partial(with_stoker, folder, CROPS),
        "a hand loop with Pillow, on threads": partial(by_hand, pairs),
        "DALI on the CPU": partial(with_dali, pairs),
        "normalized: Stoker": partial(with_stoker, folder, NORMALIZED),
    }
    ways = [(name, partial(speed_here, name, batches)) for name, batches in here.items()]
    ways.append(("limit: the bare decoders on every core", lambda: timed(partial(bare_decoders, pairs), lambda _: 1)))
    with conversation(command(peer(), "segmentation_peer.py", folder, BATCH)) as ask:
        for case, settings in (("", CROPS), ("normalized: ", NORMALIZED)):
            # The best of its ways in a first trial is the one that is timed.
            choices = [("torchvision", CPUS), ("Pillow", CPUS), ("torchvision", 0)]
            trials = [partial(speed_of_torchvision, ask, settings, *choice) for choice in choices]
            ways.append((f"{case}PyTorch with torchvision", max(trials, key=lambda trial: trial())))
        rounds = [[epoch() for _, epoch in ways] for _ in range(ROUNDS)]
    speeds = {name: statistics.median(one[at] for one in rounds) for at, (name, _) in enumerate(ways)}
    figures = speeds_as_figures(dict(sorted(speeds.items(), key=lambda item: "normalized" in item[0])), "pairs/s")
    for case in ("", "normalized: "):
        ratio = speeds[f"{case}Stoker"] / speeds[f"{case}PyTorch with torchvision"]
        figures.append(Figure(f"{case}Stoker / PyTorch", ratio, "×", least=1.5))
    figures.append(Figure("Stoker / DALI on the CPU", speeds["Stoker"] / speeds["DALI on the CPU"], "×", aim=1))
    large = made("segmentation-10", partial(write_links, folder, 10))
    opened = "stoker.open({'image': path + '/images', 'mask': path + '/masks'})"
    arguments = f"{opened}.map(stoker.images.Decode(**{decoding(CROPS)})), True, 8"
    return figures + memory.compare("memory", arguments, folder, large)
