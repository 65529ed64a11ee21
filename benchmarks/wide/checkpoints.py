"""The models with random weights, and their adapters. Each is written once, and found again by its name."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.wide.workloads import Setup

ADAPTER_RANK = 16


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    reference_files: Path | None

    def model(self, setup: Setup) -> str:
        """A folder or a hub id."""
        return str(self._checkpoint(setup.model)) if setup.random_weights else setup.model

    def adapters(self, setup: Setup) -> dict[str, str]:
        """Folders, by the name that a request gives."""
        return {
            adapter_name(seed): str(
                self._written(
                    f"{setup.model}-{adapter_name(seed)}",
                    lambda folder, seed=seed: write_adapter(folder, self._checkpoint(setup.model), seed),
                )
            )
            for seed in range(setup.adapters)
        }

    def _checkpoint(self, name: str) -> Path:
        return self._written(name, lambda folder: self._write(folder, name))

    def _write(self, folder: Path, name: str) -> Path:
        from benchmarks.checkpoint import BUILDERS
        from testbed.standins.pooling import as_embedding_model

        if name.endswith("-awq"):
            return write_awq(folder, self._checkpoint(name.removesuffix("-awq")))
        if name.endswith("-embed"):
            return as_embedding_model(self._checkpoint(name.removesuffix("-embed")), folder)
        if not self.reference_files:
            raise SystemExit(f"{self.folder} has no checkpoint named {name}. Give --reference-files to write it.")
        return BUILDERS[name](folder, self.reference_files)

    def _written(self, name: str, write: Callable[[Path], Path]) -> Path:
        if not (self.folder / name).is_dir():
            print(f"Writing {self.folder / name}", flush=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # so that an interruption leaves no half
                write(Path(scratch, name)).rename(self.folder / name)
        return self.folder / name


def adapter_name(number: int) -> str:
    return f"adapter-{number}"


def write_awq(folder: Path, base: Path) -> Path:
    """Random 4-bit codes in place of the decoder's matrices. As in Qwen's AWQ checkpoints, the head and ViT stay."""
    import torch

    from testbed.standins.quantized import matrices, with_modules

    shapes = {name: matrix.shape for name, matrix in matrices(base, "model.layers.").items()}
    group = math.gcd(128, *(inputs for _, inputs in shapes.values()))
    generator, tensors = torch.Generator().manual_seed(0), {}

    def codes(rows: int, columns: int) -> torch.Tensor:
        return torch.randint(256, (rows, columns // 2), dtype=torch.uint8, generator=generator).view(torch.int32)

    for name, (outputs, inputs) in shapes.items():
        scale = (42.5 * inputs) ** -0.5  # 42.5 is the variance of a random code less a random zero point
        tensors[f"{name}.qweight"] = codes(inputs, outputs)
        tensors[f"{name}.qzeros"] = codes(inputs // group, outputs)
        tensors[f"{name}.scales"] = torch.full((inputs // group, outputs), scale, dtype=torch.float16)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return with_modules(base, folder, shapes, tensors, config | {"modules_to_not_convert": ["visual"]})


def write_adapter(folder: Path, base: Path, seed: int) -> Path:
    """Random factors in float32, as trainers save them, on every linear layer of the decoder."""
    import torch

    from testbed import adapter_files
    from testbed.standins.quantized import matrices

    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, matrix in matrices(base, "model.layers.").items():
        outputs, inputs = matrix.shape
        down = torch.randn(ADAPTER_RANK, inputs, generator=generator) * inputs**-0.5
        factors[name] = down, torch.randn(outputs, ADAPTER_RANK, generator=generator) * 0.01
    return adapter_files.write_adapter(
        folder, factors, target_modules=sorted({name.split(".")[-1] for name in factors})
    )
