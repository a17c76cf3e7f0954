"""Process-wide CPU settings. The commands apply them; importing the library never does."""

import os
import re

lazy import psutil
lazy import torch

# How many times an idle OpenMP thread polls for work before it sleeps. libgomp's default is 300,000.
OPENMP_SPIN_COUNT = 2000


def limit_openmp_spinning() -> None:
    """Makes idle threads spin only long enough to bridge the gap between two operators.

    On a busy machine, a thread that spins for longer occupies the core that the thread it waits for needs. libgomp
    reads the variable once, when torch is first imported. Either variable in the environment takes precedence.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))


def use_all_cores() -> None:
    """Sets one thread for each physical core, if `accelerate launch` defaulted a single process to one thread."""
    launched_alone = "ACCELERATE_MIXED_PRECISION" in os.environ and "LOCAL_RANK" not in os.environ
    if not launched_alone or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    process = psutil.Process()
    launcher = process.parent()
    if "OMP_NUM_THREADS" in launcher.environ() or re.search("--num.cpu.threads", " ".join(launcher.cmdline())):
        return
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    torch.set_num_threads(min(allowed, psutil.cpu_count(logical=False) or allowed))


def use_huge_pages() -> None:
    """Allocates large tensors on huge pages, because page faults of 4 kB can take a third of a training step.

    PyTorch reads the variable when it creates its first tensor.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def use_fastest_matmul() -> None:
    """Sends fp32 matrix products to oneDNN on AMD's Zen 4 and later, where it is twice as fast as MKL.

    The only switch for that also permits bf16 arithmetic. oneDNN uses that on AMX hardware alone, so the switch
    stays on only if a product that bf16 would round is exact.
    """
    cpu = torch.cpu.get_capabilities()
    if not cpu.get("avx512_bf16") or cpu.get("amx_bf16") or "AMD" not in cpu.get("cpu_name", ""):
        return
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    probe = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(probe @ torch.eye(256), probe):
        matmul.fp32_precision = previous_precision


def has_native_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions. Without them bf16 is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
