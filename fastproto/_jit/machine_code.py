"""From LLVM instructions to an object file for the target, and from that to an address.

An object file has one public function, which is called as C. It holds no address and no Python
object, so it can be saved, and then run under other versions of Python, NumPy and Numba.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding

from fastproto._jit import compat, target

# Given the name that its public function must have, it makes a module that lacks no callee.
ModuleMaker = Callable[[str], binding.ModuleRef]


def _target_machine() -> Any:
    """With the options of Numba's own JIT, but for our named target."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    llvm_target = binding.Target.from_triple(binding.get_process_triple())
    relocation = {"x86": "static", "ppc": "pic"}.get(llvm_target.name[:3], "default")
    features = ",".join(f"+{feature}" for feature in sorted(target.FEATURES))
    opt = compat.optimization_level()
    return llvm_target.create_target_machine(
        target.LLVM_CPU, features, opt, relocation, "jitdefault", jit=True
    )


def optimized(module: binding.ModuleRef, symbol: str) -> Any:
    """Optimise a module in place, keeping only what `symbol` needs. Returns the target machine."""
    machine = _target_machine()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"
    compat.run_passes(module, machine)
    return machine


def compile_module(make_module: ModuleMaker, symbol: str) -> bytes:
    """The names of the symbols that the code needs, then a zero byte, then its object file."""
    module = make_module(symbol)
    machine = optimized(module, symbol)
    if compat.holds_an_address(module):
        raise TypeError(f"{symbol} refers to an address, which would be wrong in another process.")
    values = (*module.functions, *module.global_variables)
    needed = (v.name for v in values if v.is_declaration and not v.name.startswith("llvm."))
    return " ".join(needed).encode() + b"\0" + machine.emit_object(module)


_ENGINES: list[Any] = []  # Each owns the memory of one function. So no two symbols can clash.


def load(code: bytes, symbol: str) -> int | None:
    """The function's address. None if a symbol is missing, for which LLVM would end the process."""
    target.require_support()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
    compat.install_runtime_symbols()
    needed, _, object_file = code.partition(b"\0")
    if not all(map(binding.address_of_symbol, needed.decode().split())):
        return None
    engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    _ENGINES.append(engine)
    return engine.get_function_address(symbol)
