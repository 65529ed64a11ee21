"""Compiles a kernel to an object file that needs neither Numba nor Python to run."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types

from vl_kernels.cpu.jit.vectors import Activations, bfloat16

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
_WORD = ir.IntType(64)

# For the functions that kernels call. They cannot raise or allocate.
function: Callable[[Callable[..., Any]], Any] = numba.njit(**_OPTIONS)
inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, **_OPTIONS)


def compile_kernel(
    path: str, options: tuple[str, ...], dtype: str, entry: str, triple: str, cpu: str, features: str
) -> bytes:
    """A kernel's first parameter is its task. The annotations give the parameters' types.

    `dtype` is that of the parameters that are `Activations`.
    """
    source = resolve_name(f"{__package__}.{path}")
    source = source(*options) if options else source
    element = {"float32": types.float32, "bfloat16": bfloat16}[dtype]
    kinds = {int: types.int64, float: types.float32, Activations: types.CPointer(element)}
    parameters = inspect.signature(source).parameters.values()
    signature = tuple(kinds.get(each.annotation, each.annotation) for each in parameters)
    kernel = function(source)
    kernel.compile(signature)

    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 3, "pic", "small")
    module = llvm.parse_assembly(kernel.inspect_llvm(signature))
    module.link_in(llvm.parse_assembly(str(_task_loop(kernel.overloads[signature], entry))))
    module.triple, module.data_layout = triple, str(machine.target_data)
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != entry:
            each.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def _task_loop(compiled: Any, entry: str) -> ir.Module:
    """What each thread runs: it reads the arguments, and takes the next task until none is left."""
    context, signature = compiled.target_context, compiled.signature
    module = context.create_module(entry)
    loop = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()]), entry)
    start, take, run, end = (loop.append_basic_block() for _ in range(4))
    builder, (frame,) = ir.IRBuilder(start), loop.args
    tasks, *arguments = (builder.load(builder.gep(frame, [_WORD(1 + index)])) for index in range(len(signature.args)))
    for index, kind in enumerate(signature.args[1:]):
        if isinstance(kind, types.CPointer):
            arguments[index] = builder.inttoptr(arguments[index], context.get_value_type(kind))
        elif kind == types.float32:
            arguments[index] = builder.bitcast(builder.trunc(arguments[index], ir.IntType(32)), ir.FloatType())
    builder.branch(take)
    builder.position_at_end(take)
    task = builder.atomic_rmw("add", frame, _WORD(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, tasks), run, end)
    builder.position_at_end(run)
    callee = context.declare_function(module, compiled.fndesc)
    context.call_conv.call_function(builder, callee, signature.return_type, signature.args, [task, *arguments])
    builder.branch(take)
    builder.position_at_end(end)
    builder.ret_void()
    return module
