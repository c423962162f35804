"""Prints the end of a wheel's version, which names the torch and the CUDA that it needs."""

import torch

from buildsupport import versions


def tag(torch_version: str, cuda_version: str) -> str:
    """Such as +torch2.11.cu130."""
    return f"+torch{versions.text(versions.numbers(torch_version))}.cu{cuda_version.replace('.', '')}"


if __name__ == "__main__":
    print(tag(torch.__version__, str(torch.version.cuda)))
