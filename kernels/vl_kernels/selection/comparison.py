"""A test case for a kernel, and the comparison of its results with the reference kernel's."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vl_kernels.selection.candidates import KernelTarget

# One rounding errs by at most half of the type's epsilon, and a right kernel rounds up to four times. float32 gets far
# more than its epsilon: its sums are long, and the reference is no more exact.
EPSILON = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
MAX_ERROR = 4  # epsilons, in any one value. This catches a wrong key, slot or row
MAX_RMS_ERROR = 1  # epsilons, over a whole result, where roundings average to under a half. This catches a small bias

NamedTensors = dict[str, Tensor]


class KernelCheck(Protocol):
    def __call__(self, kernel: Any, repeats: int = 0) -> float | None:
        """Raises if the kernel is wrong, or if a repeat gives other bits. Returns its largest relative error."""


class WrongResult(Exception):
    """A kernel ran, and its result differs from the reference kernel's by more than rounding."""


def require_equal_bits(again: NamedTensors, first: NamedTensors) -> None:
    """A race between a kernel's threads may stay within the limits on a small case, and exceed them on a large one."""
    for name, tensor in first.items():
        if not torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (again[name], tensor))):
            raise WrongResult(f"{name} differs between two runs on the same inputs")


def compare_rounded(
    actual: NamedTensors, expected: NamedTensors, dtype: torch.dtype, max_error: float = MAX_ERROR
) -> float:
    """The largest error, as a share of the expected value plus the root mean square of its row. Raises WrongResult."""
    worst = 0.0
    for name, truth in expected.items():
        if (actual[name].shape, actual[name].dtype) != (truth.shape, dtype):
            found = f"{actual[name].dtype} {list(actual[name].shape)}"
            raise WrongResult(f"{name} is {found}, not {dtype} {list(truth.shape)}")
        values = actual[name].to(truth.device, torch.float32)
        if not values.isfinite().all():
            raise WrongResult(f"{name} is not finite")
        difference, tiny = (values - truth).abs_(), torch.finfo(dtype).tiny
        scale = truth.abs().add_(truth.square().mean(dim=-1, keepdim=True).sqrt_()).clamp_(min=tiny)
        rms_error = float(difference.norm() / truth.norm().clamp(min=tiny))
        error = float(difference.div_(scale).max())
        for what, value, epsilons in ("largest", error, max_error), ("average", rms_error, MAX_RMS_ERROR):
            if not value <= epsilons * EPSILON[dtype]:
                limit = epsilons * EPSILON[dtype]
                raise WrongResult(f"the {what} relative error of {name} is {value:.1e}, over the limit of {limit:.1e}")
        worst = max(worst, error)
    return worst


@dataclass(frozen=True)
class KernelCase:
    """The reference kernel runs where `inputs` lie: on the CPU, unless the case is too large for that."""

    name: str
    # (kernel, *inputs) -> what the kernel returned, and what it changed or had to leave alone
    call: Callable[..., NamedTensors]
    inputs: tuple[Any, ...]
    max_error: float = MAX_ERROR

    def check_against(self, reference: Any, target: KernelTarget) -> KernelCheck:
        """The reference runs once, now, in float32 on the same rounded inputs."""
        expected = self.call(reference, *_copied(self.inputs, _widened))

        def check(kernel: Any, repeats: int = 0) -> float:
            try:
                first = self.call(kernel, *self.inputs_on(target.device))
                error = compare_rounded(first, expected, target.dtype, self.max_error)
                for _ in range(repeats):
                    require_equal_bits(self.call(kernel, *self.inputs_on(target.device)), first)
                return error
            except WrongResult as wrong:
                raise WrongResult(f"{self.name}: {wrong}") from None

        return check

    def inputs_on(self, device: torch.device) -> tuple[Any, ...]:
        """A copy, which a kernel may overwrite."""
        return _copied(self.inputs, lambda tensor: tensor.to(device, copy=True))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _copied(value: Any, copy: Callable[[Tensor], Tensor]) -> Any:
    """Applies `copy` to every tensor in tuples and dataclasses."""
    if isinstance(value, Tensor):
        return copy(value)
    if isinstance(value, tuple):
        return tuple(_copied(item, copy) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: _copied(getattr(value, name), copy) for name in names})
    return value


class RandomInputs:
    """Seeded tensors that leave torch's global generator alone."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        empty = torch.empty(shape, dtype=torch.float32, device=self.device)
        return empty.normal_(0, scale, generator=self._generator).to(self.dtype)

    def integers(self, levels: int, *shape: int) -> Tensor:
        return torch.randint(levels, shape, dtype=torch.uint8, generator=self._generator, device=self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device)

    def cos_and_sin(self, tokens: int, head_dim: int) -> tuple[Tensor, Tensor]:
        angles = self.normal(tokens, head_dim // 2, scale=10).float()
        return angles.cos(), angles.sin()


def prepared_once() -> Callable[..., Any]:
    """Gives `prepare(weights, ...)`, which it calls again only for other weights, so that packing is not timed."""
    last: list[Any] = [None, None]

    def prepared(prepare: Callable[..., Any], weights: object, *others: object) -> Any:
        if last[0] is not weights:
            last[:] = weights, prepare(weights, *others)
        return last[1]

    return prepared
