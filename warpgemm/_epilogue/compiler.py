"""Compiles generated source with NVRTC, and keeps the machine code on disk. Nothing else is compiled at run time."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from warpgemm import _C
from warpgemm._runtime import cache
from warpgemm._runtime.headers import include_dir
from warpgemm._runtime.native import SOURCE_DIGEST

# NVRTC gets an empty file for each of these. arch/nvrtc has what the kernels need of them.
_SYSTEM_HEADERS = b"""algorithm array atomic bit climits cmath concepts cstddef cstdint optional string_view type_traits
    utility cuda.h cuda_bf16.h cuda_fp16.h cuda_runtime.h cuda_runtime_api.h""".split()

_DIGEST_BYTES = hashlib.sha256().digest_size


def _options(capability: int) -> list[str]:
    return [
        f"--gpu-architecture=sm_{capability}{'a' if capability == 90 else ''}",
        "--std=c++20",
        "--device-as-default-execution-space",  # so that it can parse the host's functions, which no kernel calls
        "--prec-sqrt=false",
        f"--define-macro=WARPGEMM_TENSOR_MAP_ALIGNMENT={_C._TENSOR_MAP_ALIGNMENT}",
    ]


def compile_source(source: str, capability: int) -> bytes:
    """Machine code for a GPU of that compute capability, as 10 * major + minor. It needs no GPU."""
    from cuda.bindings import nvrtc  # which PyTorch installs

    def checked(error: Any, *results: Any) -> Any:  # noqa: ANN401
        if error != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"warpgemm.epilogue: NVRTC failed with {error.name}")
        return results[0] if results else None

    count, options = len(_SYSTEM_HEADERS), [one.encode() for one in _options(capability)]
    options.append(b"--include-path=" + bytes(Path(include_dir())))
    unit = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"formula.cu", count, [b""] * count, _SYSTEM_HEADERS))
    try:
        if nvrtc.nvrtcCompileProgram(unit, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            checked(*nvrtc.nvrtcGetProgramLog(unit, log := bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(unit)))))
            raise RuntimeError(
                f"warpgemm.epilogue: NVRTC cannot compile for sm_{capability}:\n{log.decode(errors='replace')}"
            )
        checked(*nvrtc.nvrtcGetCUBIN(unit, code := bytearray(checked(*nvrtc.nvrtcGetCUBINSize(unit)))))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def machine_code(source: str, capability: int) -> bytes:
    """From the cache, or else compiled into it. An entry begins with a digest, so a damaged one is compiled again."""
    key = hashlib.sha256("\n".join([str(SOURCE_DIGEST), *_options(capability), source]).encode()).digest()
    path = cache.folder() / "kernels" / key.hex()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(key + (code := entry[_DIGEST_BYTES:])).digest():
            return code
    code = compile_source(source, capability)
    with contextlib.suppress(OSError):  # it is then compiled once in each process
        cache.store(path, hashlib.sha256(key + code).digest() + code)
    return code
