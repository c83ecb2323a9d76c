"""Packs vLLM 0.26.0 and Humming from PyPI into FOLDER/site.tar.xz, for run.py: python pack.py FOLDER

It is for Python 3.12, torch 2.11, CUDA 13 and a Hopper card. vLLM's wheel also holds DeepGEMM, Marlin and
triton_kernels. Its Python is unchanged. GPU images that the drivers never load are blanked, to keep it small.
"""

import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

WHEELS = """vllm==0.26.0 humming-kernels==0.1.21.post1 annotated-types==0.8.0 cachetools==8.0.5 cbor2==6.3.0
httpcore2==2.18.2 httpx2==2.18.2 jiter==0.21.0 msgspec==0.23.0 openai==3.76.1 openai-harmony==0.0.8 pydantic==2.14.4
pydantic-core==2.50.5 pyzmq==27.3.0 sniffio==1.3.1 truststore==0.10.5 typing-inspection==0.4.5""".split()
# The positions, in each library, of the GPU modules that the drivers use.
USED = {"_C": {2, 4, 6, 7, 17, 69, 71}, "_moe_C": {0, 1, 3, 6, 7, 10, 33}}
LIBRARIES = ("_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so", "_C.cpython-312-x86_64-linux-gnu.so")
UNUSED = ("/static/", "/tml_fa4/", "/benchmarks/", "AMD", "H20,", "H20-", "A100", "B200", "A800")
FATBIN_MAGIC, PTX, MACHINE_CODE = 0xBA55ED50, 1, 2
# A module of up to this many bytes is not worth blanking.
SMALL = 40000


class Module(NamedTuple):
    start: int
    body: int
    end: int


class Image(NamedTuple):
    kind: int
    architecture: int
    data: bytearray


def modules(path: Path) -> tuple[bytearray, list[Module]]:
    """The library's bytes, and where its GPU modules are."""
    data = bytearray(path.read_bytes())
    sections = subprocess.check_output(["readelf", "-SW", path], text=True).splitlines()
    fields = next(line for line in sections if " .nv_fatbin" in line).split("]")[1].split()
    at, found = int(fields[3], 16), []
    while at < int(fields[3], 16) + int(fields[4], 16):
        magic, _, header, length = struct.unpack_from("<IHHQ", data, at)
        if magic == FATBIN_MAGIC:
            found.append(Module(at, at + header, at + header + length))
        at += header + length if magic == FATBIN_MAGIC else 8
    return data, found


def images(data: bytearray, module: Module) -> Iterator[Image]:
    at = module.body
    while at < module.end:
        kind, _, header, payload = struct.unpack_from("<HHIQ", data, at)
        yield Image(kind, struct.unpack_from("<I", data, at + 28)[0], data[at : at + header + payload])
        at += header + payload


def for_hopper(own: list[Image]) -> bytes:
    native = [image.data for image in own if (image.kind, image.architecture) == (MACHINE_CODE, 90)]
    return b"".join(native or [image.data for image in own if image.kind == PTX and image.architecture <= 90])


def trim(site: Path) -> None:
    data, found = modules(site / "vllm" / LIBRARIES[0])
    # A valid image for sm_75, which stands in for each blanked module.
    stand_in = bytes(next(images(data, found[1])).data)
    for name, used in USED.items():
        path = site / f"vllm/{name}_stable_libtorch.abi3.so"
        data, found = modules(path)
        for index, module in enumerate(found):
            if index in used or module.end - module.body > SMALL:
                body = for_hopper(list(images(data, module))) if index in used else stand_in
                whole = data[module.start : module.start + 8] + struct.pack("<Q", len(body)) + body
                data[module.start : module.end] = whole.ljust(module.end - module.start, b"\0")
        path.write_bytes(data)


def is_wanted(name: str) -> bool:
    if not name.startswith("vllm/"):
        return True
    if name.endswith(".so"):
        return name.endswith(LIBRARIES) and "flash" not in name
    return not any(word in name for word in UNUSED)


def pack(folder: Path, scratch: Path) -> None:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_26", "_2_17", "2014")]
    download = ["pip", "download", "-q", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms]
    subprocess.run([sys.executable, "-m", *download, "-d", scratch, *WHEELS], check=True)
    site = scratch / "site"
    for wheel in scratch.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in filter(is_wanted, archive.namelist()):
                Path(archive.extract(member, site)).chmod(0o755)
    trim(site)
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-cJf", folder / "site.tar.xz", "-C", site, "."], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pack(Path(sys.argv[1]), Path(scratch))
