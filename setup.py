"""Builds lstm_ext._native with ninja. It needs neither torch, a GPU nor the CUDA toolkit."""

import os
import platform
import re
import shlex
import subprocess
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
FLAGS = "-std=c++17 -O3 -DNDEBUG -fPIC -fvisibility=hidden -fopenmp -fno-strict-aliasing -Wall"
KERNEL_FLAGS = "-ffp-contract=fast -fno-math-errno"

# Narrowest first: the linker keeps the first copy of an inline function, which all can run.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"


def translation_units() -> dict[str, tuple[Path, str]]:
    """Map each object file to its source and its own flags."""
    driver_header = distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    includes = pybind11.get_include(), sysconfig.get_path("include"), str(driver_header)
    host_flags = " ".join(f"-isystem {shlex.quote(path)}" for path in includes)
    kernels = sorted(SOURCES.rglob("kernels.cpp"))  # built once for each instruction set
    units = {
        f"{source.parent.name}_{source.stem}.o": (source, host_flags)
        for source in sorted(SOURCES.rglob("*.cpp"))
        if source not in kernels
    }
    for name, flags in INSTRUCTION_SETS.items():
        for source in kernels:
            own_flags = f"{flags} {KERNEL_FLAGS} -DINSTRUCTION_SET={name}"
            units[f"{source.parent.name}_{name}.o"] = source, own_flags
    return units


def write_kernel_sources(path: Path) -> None:
    """What NVRTC will need, as the initialiser of a map from name to text."""
    files = sorted(SOURCES.rglob("*.cu*"))
    for file in files:  # grows by the headers that the kernels share with the host
        included = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
        files += [SOURCES / name for name in included if SOURCES / name not in files]
    text = "".join(
        f'{{"{f.relative_to(SOURCES)}", R"file({f.read_text()})file"}},\n' for f in files
    )
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


class BuildWithNinja(build_ext):
    def run(self) -> None:
        super().run()
        # Python started in a checkout imports the package from there, however it was installed.
        self.copy_extensions_to_source()

    def build_extension(self, extension: Extension) -> None:
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        compiler = f"{os.environ.get('CXX', 'c++')} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        units = translation_units()
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        write_kernel_sources(Path(self.build_temp, "kernel_sources.inc"))
        command = f"{compiler} -I. -I{shlex.quote(str(SOURCES))} $flags -MMD -MF $out.d -c $in"
        with Path(self.build_temp, "build.ninja").open("w") as file:
            writer = ninja.Writer(file)  # type: ignore[arg-type]
            writer.rule("compile", f"{command} -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", f"{compiler} -shared $in -ldl -o $out")
            for name, (source, flags) in units.items():
                writer.build([name], "compile", [str(source)], variables={"flags": flags})
            writer.build([str(module)], "link", list(units))
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", self.build_temp], check=True)


setup(ext_modules=[Extension("lstm_ext._native", [])], cmdclass={"build_ext": BuildWithNinja})
