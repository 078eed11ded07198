"""Turns LLVM IR into machine code: loaded into this process, or as an object file."""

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
_routines: dict[str, str] = {}  # The source of each that has been `linked`, by its name.


def load(module: Any, target: Target, *, thorough: bool = False) -> tuple[str, int]:
    """Returns the name and the address of a module's entry, compiling it on first sight.

    The name is a hash of the code and the target. Executables call kernels by name, and one that
    comes from the persistent cache must never find another kernel under it.
    """
    name, source = _named(module, target)
    with _lock:
        return name, _load(name, source, target, thorough)


@functools.cache
def linked(write: Callable[..., Any], target: Target, *options: Any) -> str:
    """The name by which kernels call the routine `write(target, *options)`, compiled once."""
    name, source = _named(write(target, *options), target)
    _routines[name] = source
    return name


def object_file(module: Any, target: Target) -> bytes:
    """A module with the routines that it calls, to be linked into any program or library."""
    with _lock:
        machine = _machine(target, jit=False)
        whole = _optimize(str(module), machine, thorough=True)
        for name in _called(whole):
            whole.link_in(_optimize(_routines[name], machine))
            whole.get_function(name).linkage = "internal"
        return machine.emit_object(whole)


def assembly(module: Any, target: Target) -> str:
    """The machine code of a module, as text. The target need not be this machine."""
    with _lock:
        machine = _machine(target)
        return machine.emit_assembly(_optimize(str(module), machine))


def _named(module: Any, target: Target) -> tuple[str, str]:
    source = str(module)
    digest = hashlib.sha256(f"{target.triple} {target.name} {source}".encode()).hexdigest()
    name = f"jaxrnn_{module.name}_{digest[:24]}"
    return name, source.replace(ENTRY, name)


def _load(name: str, source: str, target: Target, thorough: bool = False) -> int:
    if name not in _addresses:
        machine, engine = _machine(target), _engine()
        module = _optimize(source, machine, thorough)
        for routine in _called(module):
            _load(routine, _routines[routine], target)
        engine.add_object_file(binding.ObjectFileRef.from_data(machine.emit_object(module)))
        engine.finalize_object()
        _addresses[name] = engine.get_function_address(name)
    return _addresses[name]


def _called(module: Any) -> list[str]:
    return [one.name for one in module.functions if one.is_declaration and one.name in _routines]


def _optimize(source: str, machine: Any, thorough: bool = False) -> Any:
    """It pays to be `thorough` with code whose sizes are constants."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code is already vectorised and unrolled. LLVM's -O1 doubles the time that it takes to
    # compile, and makes it no faster.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()  # Variables go into registers.
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    (builder.getModulePassManager() if thorough else passes).run(module, builder)
    return module


@functools.cache
def _machine(target: Target, jit: bool = True) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    architecture = binding.Target.from_triple(target.triple)
    features = ",".join(f"+{feature}" for feature in sorted(target.needs))
    where: Any = {"jit": True} if jit else {"reloc": "pic", "codemodel": "small"}
    return architecture.create_target_machine(target.cpu, features, opt=2, **where)


@functools.cache
def _engine() -> Any:
    """The one engine. Each costs megabytes, and freeing one with calls pending would crash."""
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise Unsupported("the system does not let this process make memory executable") from error
    machine = binding.Target.from_default_triple().create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
