"""Looks in every Triton candidate for the dots that Triton gets wrong on data-centre Blackwell.

Two dots that are chained through one accumulator are miscompiled (triton-lang/triton#10821). A dot in a loop races if
it has up to 32 columns and takes the tcgen05 path, which needs 64 rows and 4 or 8 warps (#9871, #10590). Both show in
Triton's first IR, so nothing here is compiled any further.
"""

import dataclasses
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import vl_kernels
from tests.kernels.test_self_test import QWEN_7B
from vl_kernels import WeightFormat, device
from vl_kernels.delta_shapes import DeltaShapes
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.table import OPERATIONS
from vl_kernels.shapes import ExpertShapes

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.slow

FORMATS = (
    WeightFormat("int4", 32),
    WeightFormat("int4", 128),
    WeightFormat("int8", 128),
    WeightFormat("fp8", fp8_activations=True),
    WeightFormat("fp8", 128, fp8_activations=True),
)
EVERYTHING = dataclasses.replace(
    QWEN_7B,
    hidden_size=512,
    weight_formats=FORMATS,
    adapters=True,
    experts=ExpertShapes(128, 8, 768, FORMATS),
    delta=DeltaShapes(2, 4, 128, 128),
)


def risky_dots(ttir, warps):
    is_dot, loops = {}, []  # by the name of each value; the indents of the enclosing loops
    for line in ttir.splitlines():
        indent, statement = len(line) - len(line.lstrip()), line.strip()
        if not statement.startswith("} do"):  # which begins the body of a while loop
            loops = [each for each in loops if each < indent]
        dot = re.match(r"%\S+ = tt\.dot \S+, \S+, (%[^\s,]+).*-> tensor<(\d+)x(\d+)x", statement)
        if dot and is_dot.get(dot[1]):
            yield "two dots are chained through one accumulator"
        if dot and loops and int(dot[2]) >= 64 and int(dot[3]) <= 32 and warps in (4, 8):
            yield "a dot in a loop is narrow"
        is_dot |= dict.fromkeys(re.findall(r"(%\S+) = ", statement), bool(dot))
        if re.search(r"\bscf\.(for|while)\b", statement):
            loops.append(indent)


@pytest.fixture
def first_ir(monkeypatch):
    """Makes the card a B200, and turns each launch into its first IR. Returns the kernels' names, IRs and warps."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    lowered, run = [], triton.JITFunction.run

    def lower(source, target, options, **_):
        backend, context = triton.compiler.make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, functions, backend.get_module_map(), context)
        lowered.append((source.name, str(backend.make_ttir(module, {}, options, target.arch)), options.num_warps))
        return SimpleNamespace()

    name = f"a B200 of {id(lowered)}"  # Triton keeps what it has compiled by device
    driver = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", 100, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.compiler, "compile", lower)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, warmup, **options: run(*args, warmup=True, **options))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=148))
    device.generation.cache_clear()
    yield lowered
    device.generation.cache_clear()
    device.programs_to_fill.cache_clear()


def write_state_slots():
    """Our one kernel behind flash-linear-attention's, which need a card."""
    from vl_kernels.gpu.delta_slots import write_slots

    rows, sums, indices = (
        torch.empty(2, 2, dtype=each, device="meta") for each in (torch.bfloat16, torch.float, torch.long)
    )
    inputs = SimpleNamespace(k=rows, log_decays=sums)
    state = SimpleNamespace(shapes=EVERYTHING.delta, matrices=sums, windows=rows)
    slots = dict.fromkeys(("sources", "targets", "saves", "query_starts"), indices)
    write_slots(rows, rows, rows, rows, inputs, state, SimpleNamespace(num_chunks=1, num_decodes=0, **slots))


def test_no_candidate_chains_two_dots_or_loops_over_a_narrow_one(first_ir):
    target = KernelTarget(torch.device("cuda"), torch.bfloat16, EVERYTHING)
    # Sampling's case and the 8-bit write's read values on the host. Neither operation has a dot.
    for name in OPERATIONS.keys() - {"sampling", "rope_and_quantize"}:
        operation = OPERATIONS[name]
        candidates = [each for each in operation.candidates_for(target) if each.backend == "triton"]
        for case in operation.cases(target) if candidates and operation.needed(target) else ():
            for candidate in candidates:
                case.call(candidate.load(), *case.inputs_on(torch.device("meta")))
    write_state_slots()
    assert {(kernel, fault) for kernel, *code in first_ir for fault in risky_dots(*code)} == set()

    reached = {file for _, ttir, _ in first_ir if "tt.dot" in ttir for file in re.findall(r'/(\w+\.py)"', ttir)}
    with_dots = {
        file.name for file in Path(vl_kernels.__file__).parent.glob("gpu/*.py") if "tl.dot(" in file.read_text()
    }
    assert with_dots <= reached


@triton.jit
def _planted(x, count, WIDTH: tl.constexpr, SUMMED: tl.constexpr):
    places = x + tl.arange(0, 64)[:, None] * 64
    total = tl.zeros((64, WIDTH), tl.float32)
    for step in range(count):
        a, b = tl.load(places + step + tl.arange(0, 64)), tl.load(places + tl.arange(0, WIDTH))
        total += tl.dot(a, b)
        if SUMMED:
            total += tl.dot(a * a, b)
    tl.store(places + tl.arange(0, WIDTH), total)


@pytest.mark.parametrize(
    ("width", "summed", "words"),
    [(64, False, []), (32, False, ["narrow"]), (16, False, ["narrow"]), (64, True, ["accumulator"])],
)
def test_planted_dots_are_found(first_ir, width, summed, words):
    _planted[(1,)](torch.empty(1, dtype=torch.bfloat16, device="meta"), 3, width, summed)
    assert [fault.split()[-1] for fault in risky_dots(*first_ir[0][1:])] == words
