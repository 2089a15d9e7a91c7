"""The GPUs and releases of Triton on which our kernels are known to be wrong or slow."""

import functools

import torch
from packaging.version import Version

FIRST_WITH_TENSOR_CORES = (8, 0)  # that Triton uses
HOPPER = 9
# These miscompile `tl.dot(tl.trans(a), b)` there, as flash-linear-attention found, and our backward kernels use it.
FIRST_FAULTY, FIRST_MENDED = Version("3.4.0"), Version("3.7.1")


@functools.cache
def known_fault(device: torch.device, is_backward: bool) -> str | None:
    """Why Triton's kernels must not run on this device, if that is known without trying them."""
    if device.type != "cuda" or torch.version.hip:
        return None
    import triton

    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < FIRST_WITH_TENSOR_CORES:
        return f"Triton has no tensor cores on sm_{major}{minor}, and needs sm_80 or later"
    release = Version(Version(triton.__version__).base_version)
    if is_backward and major == HOPPER and FIRST_FAULTY <= release < FIRST_MENDED:
        return f"Triton {release} miscompiles it for sm_90; install {FIRST_MENDED} or later"
    return None
