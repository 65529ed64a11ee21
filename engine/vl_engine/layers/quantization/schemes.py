"""Reads a checkpoint's quantization_config. It imports no torch.

Only bits, group sizes and conventions are taken from it. Its lists of skipped modules come in several spellings and go
stale, so which modules are quantised is told from the tensors that they store.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vl_engine.errors import StartupError
from vl_kernels import WeightFormat
from vl_kernels.shapes import GROUP_MULTIPLE

_LAYOUTS = "vl_engine.layers.quantization.layouts:"
_SUPPORTED = (
    "vl-serve runs AWQ (gemm, 4 bits), GPTQ and AutoRound (4 and 8 bits), compressed-tensors (W4A16, W8A16, W8A8 and "
    "FP8) and FP8 (e4m3) checkpoints, and unquantised ones, which --quantization fp8 can halve."
)
# Every quantised module has one of these. The last two are those of fused experts.
SCALE_SUFFIXES = (".scales", ".weight_scale", ".weight_scale_inv", "_proj_scale", "_proj_scale_inv")
# Calibration for rounding activations or the KV cache, for which we take scales at run time, and a redundant shape.
UNUSED_SUFFIXES = (
    *(f".{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point")),
    *(f".{name}_scale" for name in ("activation", "q", "k", "v", "kv")),
    ".weight_shape",
)
# By `packing_format`. Those that store zero points as they are, and not less one, are GPTQ's second version.
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}


@dataclass(frozen=True)
class Scheme:
    """One way in which a checkpoint may store a matrix."""

    layout: str  # "module:class" of its `StoredLayout`
    format: WeightFormat
    scale_outputs: int | None = 1  # the outputs that share a scale; None: all of them
    symmetric: bool = True  # if so, compressed-tensors stores no zero points
    act_order: bool = False  # a group's inputs are scattered, and a tensor gives each input's group


@dataclass(frozen=True)
class Quantization:
    method: str  # its `quant_method`
    schemes: tuple[Scheme, ...]
    modules: frozenset[str] | None = None  # those that are quantised, if that is known before the download
    at_load: bool = False  # the checkpoint itself is not quantised

    @property
    def input_multiple(self) -> int:
        """Cutting a matrix's inputs at multiples of this leaves every group whole."""
        return math.lcm(GROUP_MULTIPLE, *(scheme.format.group_size or 1 for scheme in self.schemes))


FP8_AT_LOAD = Quantization(
    "fp8", (Scheme(_LAYOUTS + "RoundedAtLoad", WeightFormat("fp8", fp8_activations=True)),), at_load=True
)


def parse_quantization(raw: Mapping[str, Any]) -> Quantization:
    """Refuses a format that cannot be served, by name."""
    method = str(raw.get("quant_method") or "an unnamed method").lower().replace("_", "-")
    if method not in METHODS:
        raise StartupError(f"This checkpoint is quantised with {raw.get('quant_method') or method}. {_SUPPORTED}")
    try:
        return Quantization(method, tuple(dict.fromkeys(METHODS[method](raw))))
    except _UnsupportedOption as option:
        raise StartupError(f"This {method} checkpoint has {option}. {_SUPPORTED}") from None


def requested(found: Quantization | None, setting: str) -> Quantization | None:
    """What is served, given what the checkpoint has and the `quantization` setting."""
    if setting == "auto":
        return found
    if found is None:
        if setting == "fp8":
            return FP8_AT_LOAD
        raise StartupError(
            f"--quantization {setting} needs a checkpoint in that format, and this one is not quantised. "
            "Only --quantization fp8 is applied as the weights load."
        )
    is_repacked = found.method == "auto-round" and all(setting in each.layout.lower() for each in found.schemes)
    if setting != found.method and not is_repacked and {scheme.format.kind for scheme in found.schemes} != {setting}:
        raise StartupError(
            f"--quantization is {setting}, but the checkpoint is quantised with {found.method}. Leave the flag out."
        )
    return found


class _UnsupportedOption(Exception):
    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key} {value!r}")


def _option(raw: Mapping[str, Any], key: str, default: Any, *supported: Any) -> Any:
    value = default if raw.get(key) is None else raw[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise _UnsupportedOption(key, value)
    return value


def _group_size(value: Any) -> int | None:
    if value != -1 and not (isinstance(value, int) and value > 0):
        raise _UnsupportedOption("the group size", value)
    return None if value == -1 else value


def _block(value: Any) -> tuple[int | None, int | None]:
    """The outputs and the inputs that share a scale."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _UnsupportedOption("the block size", value)
    return _group_size(value[0]), _group_size(value[1])


def _integers(bits: int, group_size: int | None) -> WeightFormat:
    return WeightFormat("int4" if bits == 4 else "int8", group_size)


def _awq(raw: Mapping[str, Any]) -> list[Scheme]:
    for key in "version", "format":
        _option(raw, key, "gemm", "gemm")
    _option(raw, "zero_point", True, True)
    return [
        Scheme(_LAYOUTS + "AwqLayout", _integers(_option(raw, "bits", 4, 4), _group_size(raw.get("group_size", 128))))
    ]


def _gptq(raw: Mapping[str, Any]) -> list[Scheme]:
    """GPTQModel's `dynamic` gives some modules other bits or groups."""
    _option(raw, "is_marlin_format", False, False)
    _option(raw, "pack_dtype", "int32", "int32")
    version = _option(raw, "checkpoint_format", raw.get("format") or "gptq", "gptq", "gptq_v2")
    layout = _LAYOUTS + ("GptqLayout" if version == "gptq" else "GptqV2Layout")
    variants = [raw, *({**raw, **(changes or {})} for changes in (raw.get("dynamic") or {}).values())]
    return [
        Scheme(
            layout,
            _integers(_option(each, "bits", 4, 4, 8), _group_size(each.get("group_size", 128))),
            act_order=bool(each.get("desc_act")),
        )
        for each in variants
    ]


def _auto_round(raw: Mapping[str, Any]) -> list[Scheme]:
    """AutoRound writes GPTQ's or AWQ's tensors. Its `extra_config` gives some modules other bits or groups."""
    for key in "rotation_config", "spinquant_config", "hadamard_config":
        if raw.get(key):
            raise _UnsupportedOption("rotated weights, by its", key)
    older = raw.get("backend") if str(raw.get("backend")).startswith("auto_round:") else "auto"
    packing = _AUTO_ROUND_PACKINGS[_option(raw, "packing_format", older, *_AUTO_ROUND_PACKINGS)]
    schemes = []
    changes: Mapping[str, Any]
    for changes in ({}, *(raw.get("extra_config") or {}).values()):
        each = {**raw, **changes}
        if (bits := each.get("bits")) not in (16, 32):
            _option(each, "data_type", "int", "int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym")
            _option(each, "act_bits", 16, 16, 32)
            options = {"bits": bits, "group_size": each.get("group_size", 128)}
            schemes += _awq(options) if packing == "awq" else _gptq(options | {"checkpoint_format": packing})
    if not schemes:
        raise _UnsupportedOption("bits", raw.get("bits"))
    return schemes


def _fp8(raw: Mapping[str, Any]) -> list[Scheme]:
    _option(raw, "fmt", "e4m3", "e4m3")
    _option(raw, "scale_fmt", "float", "float")
    if block := raw.get("weight_block_size"):
        outputs, inputs = _block(block)
        return [
            Scheme(_LAYOUTS + "BlockFp8Layout", WeightFormat("fp8", inputs, fp8_activations=inputs == 128), outputs)
        ]
    whole_rows = WeightFormat("fp8", fp8_activations=True)
    return [Scheme(_LAYOUTS + name, whole_rows, None) for name in ("ByteLayout", "BlockFp8Layout")]


def _compressed_tensors(raw: Mapping[str, Any]) -> list[Scheme]:
    _option(raw.get("sparsity_config") or {}, "format", "dense", "dense")
    if raw.get("transform_config"):
        raise _UnsupportedOption("the transforms", sorted(raw["transform_config"].get("config_groups", ())))
    groups = [each for each in (raw.get("config_groups") or {}).values() if isinstance(each, Mapping)]
    if not any(each.get("weights") for each in groups):
        raise _UnsupportedOption("no quantised weights in its config_groups", raw.get("config_groups"))
    return [_config_group(each, raw.get("format")) for each in groups if each.get("weights")]


def _config_group(group: Mapping[str, Any], default_format: str | None) -> Scheme:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    packed, weights = _option(group, "format", default_format, *formats) == formats[0], group["weights"]
    is_fp8 = _option(weights, "type", "int", "int", *(() if packed else ("float",))) == "float"
    bits = _option(weights, "num_bits", 8, 8, *(() if is_fp8 else (4,)))
    implied = "group" if (weights.get("group_size") or 0) > 0 else "channel" if weights.get("group_size") else "tensor"
    strategy = _option(weights, "strategy", implied, "tensor", "channel", "group", "block")
    if strategy == "block":
        outputs, inputs = _block(weights.get("block_structure"))
    else:
        outputs = None if strategy == "tensor" else 1
        inputs = _group_size(weights.get("group_size")) if strategy == "group" else None
    if is_fp8:
        rounds_inputs = (group.get("input_activations") or {}).get("type") == "float" and inputs in (None, 128)
        weight_format = WeightFormat("fp8", inputs, rounds_inputs)
    else:
        weight_format = _integers(bits if packed else 8, inputs)
    return Scheme(
        _LAYOUTS + ("PackedLayout" if packed else "ByteLayout"),
        weight_format,
        outputs,
        symmetric=weights.get("symmetric") is not False,
        act_order=weights.get("actorder") in ("group", "dynamic", True),
    )


# By `quant_method`.
METHODS: dict[str, Callable[[Mapping[str, Any]], list[Scheme]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}
