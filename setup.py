"""Builds the C++ kernels with ninja, once for each instruction set. Everything else is in pyproject.toml.

The extension does not link torch. Without a compiler the package installs without it, and runs its reference backend.
CXX picks the compiler, CXXFLAGS and LDFLAGS add flags, and MAX_JOBS limits the compilers that run at once.
"""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES, REFERENCES = Path("csrc"), Path("dcn_kernels/backends/reference")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wall",
    "-Wno-psabi",
]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    FLAGS.append("-DDCN_X86")
    INSTRUCTION_SETS["baseline"] = ["-O2"]  # few processors lack AVX2, so this one is built for a quick install
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"]


def from_environment(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name, default))


class BuildWithNinja(build_ext):
    def run(self) -> None:
        self.folder = Path(self.build_temp).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.cxx = from_environment("CXX", "c++")
        if not self.compiles("#include <string_view>\n#include <Python.h>\n__attribute__((used)) int x;", []):
            self.warn(
                "found no C++17 compiler (GCC or Clang) with Python's headers: installing without the C++ kernels"
            )
            self.extensions = []
        super().run()

    def compiles(self, program: str, flags: list[str]) -> bool:
        probe = self.folder / "probe.cpp"
        probe.write_text(program + "\nint main() {}\n")
        command = [
            *self.cxx,
            "-std=c++17",
            f"-I{sysconfig.get_path('include')}",
            *flags,
            probe,
            "-o",
            probe.with_suffix(""),
        ]
        try:
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:
            return False

    def build_extension(self, extension: Extension) -> None:
        threads = (
            ["-fopenmp"] if self.compiles("#include <omp.h>\nint n = omp_get_max_threads();", ["-fopenmp"]) else []
        )
        compiler = [*self.cxx, *FLAGS, *threads, *from_environment("CXXFLAGS")]
        linker = [*self.cxx, "-shared", *threads, *from_environment("LDFLAGS")]
        if sys.platform == "darwin":
            linker += ["-undefined", "dynamic_lookup"]

        # The others are built for each instruction set.
        once = {SOURCES / f"{name}.cpp" for name in ("module", "crowding", "scratch")}
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        ops = [path.stem for path in sorted(SOURCES.glob("*.cpp")) if (REFERENCES / f"{path.stem}.py").exists()]
        table = "-DDCN_FOR_EACH_OP(X)=" + " ".join(f"X({op})" for op in ops)
        objects = {f"{source.stem}.o": (source, [*includes, table]) for source in sorted(once)}
        for name, flags in INSTRUCTION_SETS.items():  # the baseline first: of equal symbols, the linker keeps the first
            for source in sorted(set(map(Path, extension.sources)) - once):
                objects[f"{name}/{source.stem}.o"] = (source, [f"-DDCN_ISA={name}", *flags])

        with (self.folder / "build.ninja").open("w") as file:
            script = ninja.Writer(file)
            command = f"{ninja.escape(shlex.join(compiler))} $flags -MMD -MF $out.d -c $in -o $out"
            script.rule("compile", command, depfile="$out.d", deps="gcc")
            script.rule("link", f"{ninja.escape(shlex.join(linker))} $in -o $out")
            for target, (source, flags) in objects.items():
                script.build(
                    target, "compile", str(source.resolve()), variables={"flags": ninja.escape(shlex.join(flags))}
                )
            script.build("native.so", "link", list(objects))
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-j", jobs], cwd=self.folder, check=True)

        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # writing over it would crash a process that has it loaded
        shutil.copy(self.folder / "native.so", target)


setup(
    packages=find_packages(include=["dcn_kernels*"]) + find_packages("python"),
    package_dir={"dcn_kernels": "dcn_kernels", "dcn_meta": "python/dcn_meta"},
    package_data={"": ["py.typed"]},
    ext_modules=[
        Extension(
            "dcn_kernels.backends.cpu._native",
            sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
        )
    ],
    cmdclass={"build_ext": BuildWithNinja},
)
