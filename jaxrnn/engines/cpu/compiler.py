"""Turns LLVM IR into machine code, and loads that into this process."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding

from jaxrnn.engines.cpu.code import ENTRY
from jaxrnn.engines.cpu.targets import Target
from jaxrnn.graphs.vocabulary import Unsupported

_lock = threading.Lock()  # Guards LLVM's global context, the engine and `_addresses`.
_addresses: dict[str, int] = {}


def load(module: Any, target: Target) -> tuple[str, int]:
    """Returns the name and the address of a module's entry, compiling it on first sight.

    The name is a hash of the code and the target. Executables call kernels by name, and one that
    comes from the persistent cache must never find another kernel under it.
    """
    source = str(module)
    digest = hashlib.sha256(f"{target.triple} {target.name} {source}".encode()).hexdigest()
    name = f"jaxrnn_{module.name}_{digest[:24]}"
    with _lock:
        if name not in _addresses:
            machine = _machine(target)
            code = machine.emit_object(_optimize(source.replace(ENTRY, name), machine))
            engine = _engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
        return name, _addresses[name]


@functools.cache
def linked(write: Callable[..., Any], target: Target, *options: Any) -> str:
    """The name by which kernels call the routine `write(target, *options)`, compiled once."""
    return load(write(target, *options), target)[0]


def assembly(module: Any, target: Target) -> str:
    """The machine code of a module, as text. The target need not be this machine."""
    with _lock:
        machine = _machine(target)
        return machine.emit_assembly(_optimize(str(module), machine))


def _optimize(source: str, machine: Any) -> Any:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled. LLVM's -O1 doubles the time that it takes to
    # compile, and makes it no faster.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # Variables go into registers.
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    passes.run(module, builder)
    return module


@functools.cache
def _machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    architecture = binding.Target.from_triple(target.triple)
    features = ",".join(f"+{feature}" for feature in sorted(target.needs))
    return architecture.create_target_machine(target.cpu, features, opt=2, jit=True)


@functools.cache
def _engine() -> Any:
    """The one engine. Each costs megabytes, and freeing one with calls pending would crash."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise Unsupported("the system does not let this process make memory executable") from error
    machine = binding.Target.from_default_triple().create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
