"""The cards that `vl-serve plan` knows, from their data sheets, and any other by its memory."""

import re
from dataclasses import dataclass

from vl_engine.config.declaration import suggestion
from vl_engine.errors import StartupError

_MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    memory: int  # bytes
    bandwidth: float = 0  # bytes a second; 0 for a card known only by its memory
    flops: float = 0  # dense bfloat16


GPUS = {
    "rtx-4060-ti": Gpu(15_900 * _MIB, 0.288e12, 44e12),  # the model with 16 GB
    "rtx-a4000": Gpu(15_900 * _MIB, 0.448e12, 77e12),
    "rtx-4080": Gpu(15_900 * _MIB, 0.717e12, 97e12),
    "rtx-5080": Gpu(15_800 * _MIB, 0.96e12, 112e12),
    "l4": Gpu(22_500 * _MIB, 0.3e12, 121e12),
    "a10g": Gpu(22_500 * _MIB, 0.6e12, 70e12),
    "rtx-3090": Gpu(24_000 * _MIB, 0.936e12, 71e12),
    "rtx-4090": Gpu(24_000 * _MIB, 1.008e12, 165e12),
    "rtx-5090": Gpu(32_000 * _MIB, 1.792e12, 209e12),
    "l40s": Gpu(45_400 * _MIB, 0.864e12, 362e12),
    "a100-40gb": Gpu(40_300 * _MIB, 1.555e12, 312e12),
    "a100-80gb": Gpu(81_000 * _MIB, 2.039e12, 312e12),
    "h100": Gpu(81_000 * _MIB, 3.35e12, 989e12),
    "rtx-pro-6000": Gpu(97_000 * _MIB, 1.792e12, 503e12),  # Blackwell, the workstation edition
    "h200": Gpu(143_000 * _MIB, 4.8e12, 989e12),
    "b200": Gpu(182_500 * _MIB, 7.7e12, 2250e12),
}


def find_gpu(name: str) -> Gpu:
    """By its name, by the size that it is sold with (`16GB`), or by the memory that is usable (`15109MiB`)."""
    key = name.strip().lower()
    if known := [gpu for each, gpu in GPUS.items() if _model_name(each) == _model_name(key)]:
        return known[0]
    if match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(gb?|gib|mib)", key):
        size = float(match[1]) * (1 if match[2] == "mib" else 1024)
        if match[2] in ("g", "gb"):
            # Up to 48 GB, error correction may take a sixteenth, as on the L4 and L40S. The driver keeps a little too.
            size = size * 15 / 16 - 540 if size <= 48 * 1024 else size * 0.985
        if size > 0:
            return Gpu(int(size) * _MIB)
    advice = f"{suggestion(key, GPUS)} Give its memory, such as 16GB, or one of {', '.join(GPUS)}."
    raise StartupError(f"Unknown GPU {name!r}. {advice.strip()}")


def _model_name(name: str) -> str:
    """The same for `rtx-5090`, `5090` and `nvidia geforce rtx 5090`."""
    return re.sub(r"nvidia|geforce|rtx|[ _-]", "", name)
