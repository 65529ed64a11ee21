"""From a JPEG's bytes to the encoder's input, beside transformers' processor: python -m benchmarks.preprocessing"""

import argparse
import io
import statistics
import time

import numpy as np
import torch
from PIL import Image

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.input_settings import InputSettings
from vl_engine.inputs.media.image import ResizedImage, read_picture
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.models.interfaces import as_clip
from vl_engine.models.qwen.patches import cut_patches
from vl_engine.models.qwen.resize import resize_picture
from vl_engine.models.vit import Normaliser

MIN_PIXELS, MAX_PIXELS = 3136, 12845056  # those of the published checkpoints
PATCH_SIZE = Checkpoint("demo").config.vision.patch_size


def photo(width: int, height: int) -> bytes:
    """Smooth colour with grain, which compresses about as well as a photograph."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(30, 225, (27, 48, 3), np.uint8)).resize((width, height))
    file = io.BytesIO()
    grainy = np.asarray(smooth) + random.normal(0, 6, (height, width, 1))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def main() -> None:
    from transformers import Qwen2VLImageProcessor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--repeats", type=int, default=30)
    args = parser.parse_args()
    data, settings = photo(*args.size), InputSettings()
    normalise = Normaliser(Checkpoint("demo").pixels, PATCH_SIZE, HostDeviceCopier(torch.device("cpu")))
    processor = Qwen2VLImageProcessor(size={"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS})

    def read(data: bytes) -> ResizedImage:
        picture = read_picture(data, settings, "image")
        picture.digest()
        return ResizedImage(picture, resize_picture(picture.size, MIN_PIXELS, MAX_PIXELS, 2 * PATCH_SIZE))

    stages = {
        "header and hash": read,
        "decode and resize": ResizedImage.load,
        "patches": lambda pixels: normalise(cut_patches(as_clip(pixels), PATCH_SIZE)),
    }
    times: dict[str, list[float]] = {name: [] for name in (*stages, "vl-serve", "transformers")}
    for _ in range(args.repeats):  # in turn, so that both meet the same load on the machine
        ours = data
        for name, stage in stages.items():
            start = time.perf_counter()
            ours = stage(ours)
            times[name].append(time.perf_counter() - start)
        times["vl-serve"].append(sum(times[name][-1] for name in stages))
        start = time.perf_counter()
        theirs = processor(Image.open(io.BytesIO(data)), return_tensors="pt")["pixel_values"]
        times["transformers"].append(time.perf_counter() - start)

    # The reference repeats a still image in time, and puts the channels first.
    torch.testing.assert_close(ours.view(-1, 14, 14, 3), theirs.view(-1, 3, 2, 14, 14)[:, :, 0].permute(0, 2, 3, 1))
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"{args.size[0]}x{args.size[1]} JPEG of {len(data) // 1000} kB, {torch.get_num_threads()} threads, median")
    for name, seconds in medians.items():
        print(f"{name:>18} {seconds * 1000:7.1f} ms")
    print(f"{'ratio':>18} {medians['vl-serve'] / medians['transformers']:7.2f}")


if __name__ == "__main__":
    main()
