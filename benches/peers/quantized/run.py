"""Times the peers with quantised experts: python run.py OWN_RESULTS [DRIVER...] >peers.jsonl

OWN_RESULTS is the output of `moekit bench --json --expert-ids`. Each driver that has a layer's format is timed on that
layer's routing. All compile at once, and then take turns on the GPU. It needs pack.py's site.tar.xz beside it.
"""

import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import own_results  # noqa: E402

# The formats of each driver.
DRIVERS = {
    "humming_a16": ("int4", "mxfp4"),
    "openai_ogs": ("mxfp4",),
    "vllm_triton": ("bf16", "fp8-fp8", "int4"),
    "vllm_marlin": ("int4", "int4_g32", "mxfp4"),
    "humming_a8": ("fp8-fp8", "mxfp4-fp8"),
    "vllm_deepgemm": ("fp8-fp8",),
    "deepgemm_matmuls": ("fp8-fp8",),
}
COMPILE_SECONDS, TURN_SECONDS = 130, 75
ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "HF_HUB_OFFLINE": "1",
    # The libraries hold only the images that are used.
    "CUDA_MODULE_LOADING": "LAZY",
    "CUDA_CACHE_MAXSIZE": str(2**32 - 1),
    "OMP_NUM_THREADS": "1",
}


class Job:
    """One driver on one model and format, in a process of its own."""

    def __init__(self, driver: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name, self.is_ready = " ".join([driver, *arguments[1:]]), threading.Event()
        self.process = subprocess.Popen(
            [sys.executable, HERE / f"{driver}.py", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self) -> None:
        for line in self.process.stdout or ():
            if line == "READY\n":
                self.is_ready.set()
            else:
                print(line, end="", file=sys.stdout if line.startswith('{"workload"') else sys.stderr, flush=True)
        self.is_ready.set()

    def take_turn(self) -> bool:
        self.process.send_signal(signal.SIGCONT)
        try:
            if self.process.stdin:
                self.process.stdin.close()
            self.process.wait(TURN_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.reader.join(1)
        return self.process.wait() == 0


def environment_for(site: str) -> dict[str, str]:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("the peers need torch")
    # DeepGEMM links to torch's NVRTC, with no search path.
    nvrtc = Path(torch.origin).parent.parent / "nvidia/cu13/lib"
    paths = {"PYTHONPATH": [site, str(HERE.parent)], "LD_LIBRARY_PATH": [str(nvrtc)]}
    joined = {name: os.pathsep.join(filter(None, [*own, os.environ.get(name)])) for name, own in paths.items()}
    return ENVIRONMENT | dict(os.environ) | joined


def main(path: str, drivers: list[str], site: str) -> int:
    """A driver may be limited to one format, as in `vllm_triton:bf16`."""
    if unknown := [driver for driver in drivers if driver.partition(":")[0] not in DRIVERS]:
        raise SystemExit(f"{unknown[0]} is not one of the drivers: {', '.join(DRIVERS)}")
    timed = dict.fromkeys((own.model, own.kind) for own in own_results.read(path))
    with tarfile.open(HERE / "site.tar.xz") as archive:
        archive.extractall(site, filter="data")
    jobs = [
        Job(driver, [path, model, kind], environment_for(site))
        for driver, kinds in DRIVERS.items()
        for model, kind in timed
        if kind in kinds and (not drivers or driver in drivers or f"{driver}:{kind}" in drivers)
    ]
    deadline = time.monotonic() + COMPILE_SECONDS
    late = [job for job in jobs if not job.is_ready.wait(max(0, deadline - time.monotonic()))]
    # They finish compiling in their own turn.
    for job in late:
        job.process.send_signal(signal.SIGSTOP)
    failed = [job.name for job in sorted(jobs, key=late.__contains__) if not job.take_turn()]
    if failed:
        print(f"these did not time every workload: {'; '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as site:
        sys.exit(main(sys.argv[1], sys.argv[2:], site))
