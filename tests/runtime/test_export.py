import shutil
import struct
import subprocess

import numpy as np
import pytest

from handwritten import add, add_twice, loop_kernel
from support import needs
from tilewright.codegen.binary import Param
from tilewright.runtime.export import export
from tilewright.runtime.kernel import Kernel

CALLER = r"""
#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include "bound.h"
#include "unbound.h"
#define N 4096

static void *work(void *seed) {
    float a[N], b[N], c[N], d[N];
    for (int i = 0; i < N; i++) a[i] = (float)(size_t)seed, b[i] = -i;
    for (int call = 0; call < 50; call++) {
        if (bound(a, c) || unbound(a, b, d)) exit(1);
        for (int i = 0; i < N; i++)
            if (c[i] != a[i] + 2 * i || d[i] != a[i] - 2 * i) exit(2);
    }
    return NULL;
}

int main(void) {
    work(NULL);
#ifndef EMULATED /* qemu has threads of its own, and cannot start any after a fork */
    int entries = 0, status;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) entries++;
    if (entries > 4) return 3; /* ".", "..", this thread and one worker */
    if (!fork()) exit(work(NULL) != NULL);
    wait(&status);
    if (status) return 4;
#endif
    pthread_t threads[3];
    for (size_t i = 0; i < 3; i++) pthread_create(&threads[i], NULL, work, (void *)i);
    for (size_t i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    return 0;
}
"""
UNLOADER = r"""
#include <dlfcn.h>
int main(void) {
    static float a[4096], c[4096];
    for (int round = 0; round < 20; round++) {
        void *library = dlopen("./libboth.so", RTLD_NOW);
        int (*bound)(const float *, float *) = (int (*)(const float *, float *))dlsym(library, "bound");
        for (int call = 0; call < 50; call++)
            if (bound(a, c) || c[7] != 14) return 1;
        dlclose(library);
    }
    return 0;
}
"""


@pytest.fixture
def run(tmp_path):
    needs(shutil.which("cc"), "a C compiler")

    def run(command):
        done = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and not done.stderr, (command, done.returncode, done.stderr)

    return run


def test_kernels_link_into_a_program_or_a_library_and_share_a_pool(tmp_path, run):
    binary = add_twice(4096, threads=2)
    export(binary, "unbound", tmp_path)
    export(Kernel(binary).bind(B=np.arange(4096, dtype="f")), "bound", tmp_path)
    (tmp_path / "caller.c").write_text(CALLER)
    (tmp_path / "unloader.c").write_text(UNLOADER)
    run("cc -Wall -Werror caller.c bound.o unbound.o -pthread -lm -o linked")
    run("./linked")
    run("cc -shared -Wl,--no-undefined bound.o unbound.o -pthread -lm -o libboth.so")
    run("cc caller.c ./libboth.so -pthread -o loaded")
    run("./loaded")
    run("cc unloader.c -ldl -o unloader")
    run("./unloader")


def test_the_pool_on_emulated_aarch64(tmp_path, run):
    needs(shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"), "qemu and gcc for AArch64")
    binary = add_twice(4096, threads=2, target="llvm:triple=aarch64-linux-gnu")
    export(binary, "unbound", tmp_path)
    export(Kernel(binary).bind(B=np.arange(4096, dtype="f")), "bound", tmp_path)
    (tmp_path / "caller.c").write_text(CALLER)
    run("aarch64-linux-gnu-gcc -O1 -static -DEMULATED caller.c bound.o unbound.o -pthread -lm -o linked")
    run("qemu-aarch64 ./linked")


def test_any_name_gives_a_header_that_compiles_and_a_file_in_the_folder(tmp_path, run):
    names = ["../up", "*/ #error", "main", "free", "exp", "kernel", "2d", "int", "größe", "", "x" * 999]
    binary = loop_kernel([Param("A", (2,), "bool", True)], 1, "")
    params = ["int", "a.b", "a b", "I", "*/ x", "7", "uint8_t", "", "tilewright"]
    binary = type(binary)(**vars(binary) | {"params": tuple(Param(p, (1,), "bool", False) for p in params)})
    made = [export(binary, name, tmp_path / str(i)) for i, name in enumerate(names[:-2] + names[-1:])]
    assert all(path.parent == tmp_path / str(i) for i, each in enumerate(made) for path in each.paths)
    assert export(binary, "", tmp_path).symbol == "kernel"
    text = "#include <complex.h>\n#include <math.h>\n#include <stdlib.h>\n"
    text += "".join(f'#include "{each.paths[1]}"\n' for each in made)
    calls = " + ".join(f"{each.symbol}({', '.join('0' * len(params))})" for each in made)
    (tmp_path / "all.c").write_text(text + f"int main(void) {{ return {calls}; }}\n")
    run("cc -Wall -Werror -o all all.c -pthread -lm " + " ".join(str(each.paths[0]) for each in made))
    run("./all")


@pytest.mark.parametrize(
    "target, machine",
    [
        ("llvm:triple=aarch64-linux-gnu", 183),
        ("llvm:triple=x86_64-linux-gnu,cpu=haswell", 62),
        ("hexagon", 164),
    ],
)
def test_other_machines(tmp_path, target, machine):
    for kernel in (add(target=target), Kernel(add_twice(target=target)).bind(B=np.ones(64, "f"))):
        code = export(kernel, "add", tmp_path).paths[0].read_bytes()
        assert code[:4] == b"\x7fELF" and struct.unpack_from("<H", code, 18) == (machine,)
