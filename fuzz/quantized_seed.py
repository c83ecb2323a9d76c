"""Prints a quantised checkpoint's folder as an input of quantized.rs: python quantized_seed.py FOLDER"""

import json
import sys
from pathlib import Path

# The loader checks these tensors' values, so they are kept whole. A few bytes stand for any other.
CHECKED = ("g_idx", "weight_shape")


def main(folder: Path) -> None:
    # The target reads both files' settings from one object.
    settings = {key: own for file in folder.glob("*config.json") for key, own in json.loads(file.read_text()).items()}
    print(json.dumps(settings, separators=(",", ":")), end="\0")
    file = (folder / "model.safetensors").read_bytes()
    data_start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:data_start])
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        start, end = tensor["data_offsets"]
        data = file[data_start + start : data_start + end]
        extents = ",".join(map(str, tensor["shape"]))
        print(name, tensor["dtype"], extents, (data if name.endswith(CHECKED) else data[:4]).hex())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
