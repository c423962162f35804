"""Builds libwarpgemm.so, which holds the kernels and ops, and the Python module _C beside it."""

import hashlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from buildsupport import versions  # noqa: E402

versions.check_packages()

import torch  # noqa: E402
from setuptools import Extension, setup  # noqa: E402

from buildsupport import progress, sources, targets, toolkit  # noqa: E402

# torch.utils.cpp_extension reads CUDA_HOME as it is imported, and looks for ninja on the PATH.
os.environ["CUDA_HOME"] = str(toolkit.require())
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
os.environ.setdefault("MAX_JOBS", str(len(os.sched_getaffinity(0))))

from torch.utils import cpp_extension  # noqa: E402

cpp_extension._run_ninja_build = progress.run_ninja


def files(*patterns: str) -> list[str]:
    """Relative to the root, as setuptools wants them."""
    return sorted(str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern))


def extensions() -> list[Extension]:
    """The library first, since the module links to it. The GPUs are queried only if TORCH_CUDA_ARCH_LIST is empty."""
    present = (torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count()))
    try:
        chosen = targets.choose(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), present)
        families = sources.select(os.environ.get("WARPGEMM_KERNELS", ""))
    except ValueError as error:
        sys.exit(str(error))
    host = ["-std=c++20", "-O2", "-g0", "-DAT_PER_OPERATOR_HEADERS", *chosen.host_flags()]
    # nvcc's -O is for the host code that launches kernels; device code is always fully optimised.
    device = ["-std=c++20", "-O1", *toolkit.compression_flags(toolkit.require()), *chosen.nvcc_flags()]
    includes = [str(ROOT / "csrc"), str(ROOT / "csrc" / "include")]

    library = cpp_extension.CUDAExtension(
        "warpgemm.libwarpgemm",
        [sources.host_unit("ops"), *sources.kernel_units(families), *files("csrc/kernels/*.cu", "csrc/kernels/*.cpp")],
        include_dirs=list(includes),
        extra_compile_args={"cxx": list(host), "nvcc": device},
        extra_link_args=["-Wl,-soname,libwarpgemm.so", "-s"],
    )
    library.libraries.remove("torch_python")
    module = cpp_extension.CUDAExtension(
        "warpgemm._C",
        [sources.host_unit("python")],
        include_dirs=list(includes),
        libraries=["warpgemm"],
        extra_compile_args={"cxx": [*host, "-fvisibility=hidden"]},
        extra_link_args=["-Wl,-rpath,$ORIGIN", "-s"],
    )
    for extension in (library, module):
        # NVIDIA's wheels have the runtime only under its versioned name.
        extension.libraries[extension.libraries.index("cudart")] = f":libcudart.so.{toolkit.cuda_major()}"
    return [library, module]


class Build(cpp_extension.BuildExtension):
    """Leaves it to ninja, which also sees headers and flags, to decide what is out of date."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args, no_python_abi_suffix=True)

    def build_extension(self, ext: Extension) -> None:
        """Builds one extension, with the library on the linker's path."""
        self.force = True
        ext.library_dirs.append(str(Path(self.build_lib) / "warpgemm"))
        super().build_extension(ext)

    def run(self) -> None:
        """Also notes, beside the library, the torch that it is for, a digest of its source, and any selection."""
        super().run()
        folder = ROOT if self.inplace else Path(self.build_lib)
        digest = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in files("csrc/**/*.*"))).hexdigest()
        record = f"{torch.__version__} {digest[:16]} {os.environ.get('WARPGEMM_KERNELS', '')}"
        (folder / "warpgemm" / "_built_for.txt").write_text(record.strip() + "\n", encoding="utf-8")


TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])

setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": Build},
    install_requires=[f"torch=={TORCH_RELEASE}.*", "cuda-bindings"],
)
