"""JPEG files of about 500 × 375, in a folder for each class, to shuffled and flipped random crops of 224 × 224."""

import io
import os
import tarfile
from functools import partial

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.utils.data import DataLoader

import stoker
from benchmarks import memory, peers
from benchmarks.harness import CPUS, Figure, made, race, shuffled_rows, speeds_as_figures, warm, with_workers
from stoker.columns.pixels import crops
from stoker.images import Decode

IMAGES, CLASSES, BATCH, SIDE = 1280, 40, 64, 224
SIZES = [(500, 375), (500, 375), (500, 333), (375, 500), (333, 500), (640, 480), (400, 300), (500, 400)]
TRAINING = {"size": SIDE, "crop": "random", "flip": True}


def write(folder):
    """Parts of a photograph, with grain, so that the files have the size of real ones."""
    generator, photograph = np.random.default_rng(0), Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    grain = generator.normal(0, 6, (1024, 1024, 1)).astype(np.int16)
    for number in range(IMAGES):
        (width, height), (left, top) = SIZES[number % len(SIZES)], generator.integers(0, 100, 2).tolist()
        part = photograph.resize((width, height), box=(left, top, left + 410, top + 500))
        pixels = np.clip(np.asarray(part) + grain[top : top + height, left : left + width], 0, 255).astype(np.uint8)
        path = folder / f"class-{number * CLASSES // IMAGES:02}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def write_shard(paths, shard):
    with tarfile.open(shard, "w") as archive:
        for number, path in enumerate(paths):
            for extension, data in (("jpg", path.read_bytes()), ("cls", path.parent.name[-2:].encode())):
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_links(target, copies, folder):
    folder.mkdir()
    for copy in range(copies):
        os.symlink(os.path.relpath(target, folder), folder / f"{copy}{target.suffix}")


def random_box(width, height):
    rows, columns = crops.random_crop((height, width), (0.08, 1), (3 / 4, 4 / 3), torch.rand(crops.DRAWS).tolist())
    return columns.start, rows.start, columns.stop, rows.stop


class WithPillow:
    """The calls of torchvision's ImageFolder, RandomResizedCrop and RandomHorizontalFlip, with JPEG's scaled decoding
    added. It stops at uint8, as Stoker does."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        with Image.open(self.paths[row]) as image:
            width, (left, top, right, bottom) = image.width, random_box(*image.size)
            spare = max(min(right - left, bottom - top) // SIDE, 1)
            image.draft("RGB", (image.width // spare, image.height // spare))
            box = [edge * image.width // width for edge in (left, top, right, bottom)]
            image = image.crop(box).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        if torch.rand(1) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return {"image": torch.from_numpy(np.array(image)), "label": int(self.paths[row].parent.name[-2:])}


def spdl_peer(paths):
    """A contender by name, or none."""
    import spdl.io

    try:
        spdl.io.load_image(str(paths[0]))
    except RuntimeError:
        print("  SPDL is left out: it finds no FFmpeg")
        return {}

    def load(rows):
        frames = []
        for row in rows:
            packets = spdl.io.demux_image(str(paths[row]))
            left, top, right, bottom = random_box(packets.width, packets.height)
            steps = f"crop={right - left}:{bottom - top}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear"
            steps += ",hflip" * bool(torch.rand(1) < 0.5) + ",format=pix_fmts=rgb24"
            frames.append(spdl.io.decode_packets(packets, filter_desc=steps))
        labels = torch.tensor([int(paths[row].parent.name[-2:]) for row in rows])
        return {"image": spdl.io.to_torch(spdl.io.convert_frames(frames)), "label": labels}

    return {"SPDL": lambda: peers.through_spdl(load, shuffled_rows(len(paths), BATCH), CPUS)}


def with_dali(folder):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CPUS, device_id=None)
    def steps():
        files, labels = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
        cropped = fn.decoders.image_random_crop(files, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
        resized = fn.resize(cropped, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
        return fn.flip(resized, horizontal=fn.random.coin_flip()), labels

    pipeline = steps()
    for _ in range(IMAGES // BATCH):
        images, labels = (torch.from_numpy(output.as_array()) for output in pipeline.run())
        yield {"image": images, "label": labels.view(-1)}


def with_stoker(data, **settings):
    return stoker.Loader(data.map(Decode(**TRAINING)), BATCH, shuffle=True, output="torch", **settings)


def from_folder(**settings):
    return with_stoker(stoker.open(made("images", write)), **settings)


def check(name, batches):
    labels = []
    for batch in batches:
        assert batch["image"].shape == (BATCH, SIDE, SIDE, 3) and batch["image"].dtype == torch.uint8, name
        assert batch["image"][:, ::16, ::16].flatten(1).float().std(1).min() > 1, name
        labels += batch["label"].tolist()
    assert np.bincount(labels).tolist() == [IMAGES // CLASSES] * CLASSES, name


def run():
    folder = made("images", write)
    paths = sorted(folder.glob("*/*.jpg"))
    shard = made("images.tar", partial(write_shard, paths))
    warm(*paths, shard)

    def with_torch(workers):
        return DataLoader(WithPillow(paths), BATCH, shuffle=True, num_workers=workers)

    names = {"jpg": "image", "cls": "label"}
    ways = {
        "Stoker": from_folder,
        "Stoker, from a tar shard": lambda: with_stoker(stoker.open(shard, columns=list(names)).rename(names)),
        **with_workers("PyTorch with Pillow", with_torch),
        **spdl_peer(paths),
        "DALI on the CPU": partial(with_dali, folder),
    }
    for name, batches in ways.items():
        check(name, batches())
    slow = {name: ways.pop(name) for name in ["PyTorch with Pillow, 0 workers"]}
    speeds = race(ways, slow, lambda batch: len(batch["image"]), rounds=5)
    figures = speeds_as_figures(speeds, "images/s")
    figures.append(Figure("Stoker / PyTorch", speeds["Stoker"] / speeds["PyTorch with Pillow"], "×", least=1.5))
    for name in sorted(speeds.keys() & {"SPDL", "DALI on the CPU"}):
        figures.append(Figure(f"Stoker / {name}", speeds["Stoker"] / speeds[name], "×", aim=1))
    for name, target, column in (("files", folder, "image"), ("shards", shard, "jpg")):
        small, large = (made(f"images-{name}-{copies}", partial(write_links, target, copies)) for copies in (1, 10))
        arguments = f"stoker.open(path).map(stoker.images.Decode({column!r}, **{TRAINING})), True, 32"
        figures += memory.compare(f"memory, {name}", arguments, small, large)
    return figures
