"""Builds lstm_ext._native with ninja. It needs no torch, GPU, CUDA toolkit or compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
FLAGS = "-std=c++17 -O3 -DNDEBUG -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall"
KERNEL_FLAGS = "-ffp-contract=fast -fno-math-errno"

# _PYTHON_HOST_PLATFORM changes this, for a cross build.
PLATFORM = re.sub("^macosx.*", "macos", sysconfig.get_platform())
HAS_CUDA = PLATFORM != "macos"
# Zig's package on PyPI is clang, with the headers and libraries of every system.
ZIG_TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.28",
    "linux-aarch64": "aarch64-linux-gnu.2.28",
    # Or dyld would merge pybind11's exception types with torch's, which use another C++ library.
    "macos": "aarch64-macos.14.0 -Dpybind11=lstm_pybind11",
    "win-amd64": "x86_64-windows-gnu -DMS_WIN64",
}
IS_NATIVE_LINUX = sys.platform == "linux" and "_PYTHON_HOST_PLATFORM" not in os.environ
OWN_COMPILER = os.environ.get("CXX") or (IS_NATIVE_LINUX and shutil.which("c++") and "c++")
if PLATFORM == "win-amd64":  # MSVC has no vector types, and GCC misaligns them on the stack there
    OWN_COMPILER = None

# Narrowest first: the linker keeps the first copy of an inline function, which all can run.
INSTRUCTION_SETS = {"baseline": ""}
if PLATFORM.endswith(("x86_64", "amd64")):
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"


def quote(path: object) -> str:
    """For a command in build.ninja."""
    return ninja.escape(f'"{path}"' if os.name == "nt" else shlex.quote(str(path)))


def compiler() -> str:
    if OWN_COMPILER:
        return OWN_COMPILER
    if PLATFORM not in ZIG_TARGETS:
        sys.exit(f"lstm_ext has no compiler for {PLATFORM}: set CXX to GCC or clang")
    zig = distribution("ziglang").locate_file("ziglang/zig")
    return f"{quote(zig)} c++ -target {ZIG_TARGETS[PLATFORM]} -s"


def link_flags() -> str:
    if PLATFORM == "win-amd64":
        folder = Path(sys.base_prefix, "libs")
        return f"-L{quote(folder)} -lpython{sysconfig.get_config_var('py_version_nodot')}"
    if PLATFORM == "macos":
        return "-undefined dynamic_lookup"
    # Zig links its own C++ library in, whose exceptions do not mix with those of torch's.
    return "-ldl -pthread" if OWN_COMPILER else "-Wl,-Bsymbolic"


def translation_units() -> dict[str, tuple[Path, str]]:
    """Map each object file to its source and its own flags."""
    includes = [pybind11.get_include(), sysconfig.get_path("include")]
    sources = sorted(path.relative_to(SOURCES) for path in SOURCES.rglob("*.cpp"))
    if HAS_CUDA:
        includes.append(str(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")))
    else:
        sources = [source for source in sources if "cuda" not in source.parts]
    host_flags = " ".join(f"-isystem {quote(path)}" for path in includes)
    host_flags += "" if HAS_CUDA else " -DNO_CUDA"
    kernels = [source for source in sources if source.name == "kernels.cpp"]
    units = {f"{source}.o": (source, host_flags) for source in sources if source not in kernels}
    for name, flags in INSTRUCTION_SETS.items():
        for source in kernels:
            own_flags = f"{flags} {KERNEL_FLAGS} -DINSTRUCTION_SET={name}"
            units[f"{source}.{name}.o"] = source, own_flags
    return units


def write_kernel_sources(path: Path) -> None:
    """What NVRTC will need, as the initialiser of a map from name to text."""
    names = sorted(file.relative_to(SOURCES).as_posix() for file in SOURCES.rglob("*.cu*"))
    text = ""
    for name in names:  # grows by the headers that the kernels share with the host
        source = (SOURCES / name).read_text("utf-8")
        included = re.findall(r'^#include "(.+)"', source, re.MULTILINE)
        names += [header for header in included if header not in names]
        text += f'{{"{name}", R"file({source})file"}},\n'
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")


class BuildWithNinja(build_ext):
    def run(self) -> None:
        super().run()
        # Python started in a checkout imports the package from there, however it was installed.
        self.copy_extensions_to_source()

    def build_extension(self, extension: Extension) -> None:
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        cxx = f"{compiler()} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        units = translation_units()
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        write_kernel_sources(Path(self.build_temp, "kernel_sources.inc"))
        command = f"{cxx} -I. -I{quote(SOURCES)} $flags -MMD -MF $out.d -c $in -o $out"
        libraries = f"{os.environ.get('LDFLAGS', '')} {link_flags()}"
        with Path(self.build_temp, "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)  # type: ignore[arg-type]
            writer.rule("compile", command, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{cxx} -shared $in {libraries} -o $out")
            for name, (source, flags) in units.items():
                writer.build([name], "compile", [str(SOURCES / source)], variables={"flags": flags})
            writer.build([str(module)], "link", list(units))
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", self.build_temp], check=True)


setup(
    ext_modules=[Extension("lstm_ext._native", [])],
    cmdclass={"build_ext": BuildWithNinja},
    setup_requires=[] if OWN_COMPILER else ["ziglang==0.17.*"],
)
