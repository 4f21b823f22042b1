"""Filling the package's folder of precompiled code: `python -m fastproto._jit.build [all]`.

By default it compiles the common kernels, for the best target that this processor can run. With
`all` it compiles every listed kernel, for every target of this architecture.
"""

import os
import subprocess
import sys

from fastproto._jit import code_files, compat, kernel_list, precompiled, target, threads
from fastproto._jit.bulk import compile_each

COMMON_GROUPS = ("inner_product", "filters", "nan_euclidean", "gower")


def build(kernels: list[kernel_list.Listed]) -> None:
    if not compat.has_default_settings() or os.environ.get("FASTPROTO_VECTOR_BITS"):
        raise SystemExit("Kernels are precompiled only under Numba's and our default settings.")
    folder = precompiled.folder_for(target.NAME)
    for routine, code in compile_each(kernels, threads.count_workers(None)):
        code_files.write(routine.path_in(folder), code)
    print(f"Compiled {len(kernels)} kernels for {target.NAME}.")


def main(arguments: list[str]) -> None:
    if not arguments:
        build(kernel_list.within_groups(COMMON_GROUPS))
    elif os.environ.get("FASTPROTO_TARGET"):
        build(kernel_list.everything())
    else:  # A process has one target, since that fixes the shapes of its tiles.
        for name in target.INSTRUCTION_SETS:
            command = sys.executable, "-m", "fastproto._jit.build", *arguments
            subprocess.run(command, env=os.environ | {"FASTPROTO_TARGET": name}, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
