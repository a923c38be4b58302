"""Compile every CUDA kernel to machine code with NVRTC, which needs no GPU and no driver."""

import argparse
import ctypes
import sys
from pathlib import Path

# V100, T4, A100, L4, H100, B200 and RTX 50: each NVRTC compiles for those that it knows.
ARCHITECTURES = (70, 75, 80, 89, 90, 100, 120)


class Nvrtc:
    def __init__(self, folder: Path) -> None:
        libraries = sorted(folder.rglob("libnvrtc.so.*"))
        if not libraries:
            sys.exit(f"no libnvrtc under {folder}")
        # NVRTC opens its builtins by bare name, which finds them only if they are already loaded.
        for builtins in libraries[0].parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins.resolve()))
        self.library = ctypes.CDLL(str(libraries[0].resolve()))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"nvrtc{name}")(*arguments):
            raise RuntimeError(f"nvrtc{name} failed with status {status}")

    def architectures(self) -> list[int]:
        count = ctypes.c_int()
        self.call("GetNumSupportedArchs", ctypes.byref(count))
        supported = (ctypes.c_int * count.value)()
        self.call("GetSupportedArchs", supported)
        return [architecture for architecture in ARCHITECTURES if architecture in supported]

    def text(self, program: ctypes.c_void_p, what: str) -> str:
        size = ctypes.c_size_t()
        self.call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.call(f"Get{what}", program, buffer)
        return buffer.value.decode(errors="replace")

    def compile(self, path: Path, architecture: int) -> tuple[int, str]:
        """The number of kernels that came out, 0 on failure, and the compiler's messages."""
        program = ctypes.c_void_p()
        source = path.read_bytes()
        self.call("CreateProgram", ctypes.byref(program), source, bytes(path), 0, None, None)
        options = [b"--std=c++17", f"--gpu-architecture=sm_{architecture}".encode()]
        options.append(b"--include-path=" + bytes(path.parent))
        try:
            array = (ctypes.c_char_p * len(options))(*options)
            failed = self.library.nvrtcCompileProgram(program, len(options), array)
            kernels = 0 if failed else self.text(program, "PTX").count(".entry ")
            return kernels, self.text(program, "ProgramLog")
        finally:
            self.call("DestroyProgram", ctypes.byref(program))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="a folder to search for .cu files")
    parser.add_argument("--nvrtc", type=Path, required=True, help="a folder to search for NVRTC")
    options = parser.parse_args()
    paths = sorted(options.sources.rglob("*.cu"))
    if not paths:
        sys.exit(f"no .cu files under {options.sources}")
    nvrtc = Nvrtc(options.nvrtc)
    if not (architectures := nvrtc.architectures()):
        sys.exit(f"this NVRTC knows none of the architectures {ARCHITECTURES}")
    failures = 0
    for path in paths:
        for architecture in architectures:
            kernels, log = nvrtc.compile(path, architecture)
            print(f"{path}, sm_{architecture}: {kernels or 'FAILED, no'} kernels\n{log}", end="")
            failures += kernels == 0
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
