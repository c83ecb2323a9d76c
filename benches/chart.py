"""Draws docs/speed.svg and docs/tokens.svg from the tables of docs/performance.md: python benches/chart.py"""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import tokens_chart

DOCS = Path(__file__).resolve().parent.parent / "docs"
FAMILIES = {
    "layer": "layer",
    "train": "training step",
    "decode": "decoding",
    "gmm": "grouped matmul",
    "permute": "permutations",
    "plan": "planning",
    "spmm": "SpMM",
    "sddmm": "SDDMM",
    "softmax": "sparse softmax",
    "attention": "attention",
    "attention-train": "attention, training",
}
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)
WIDTH, LEFT, RIGHT, TOP, LINE = 720, 150, 650, 58, 20

# For each device and family.
SpeedUps = dict[str, dict[str, list[float]]]


def read(page: str) -> SpeedUps:
    """Takes every table with a column "Speed-up" that stands under a device's heading."""
    found: SpeedUps = {}
    device, column = "", None
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            column = None
            if line.startswith("## "):
                device = line[3:]
        elif "Speed-up" in cells and device:
            column = cells.index("Speed-up")
        elif column is not None and cells[column] and (family := FAMILIES.get(cells[0].split("/")[0])):
            found.setdefault(device, {}).setdefault(family, []).append(float(cells[column]))
    return found


def across(speed_up: float) -> str:
    share = math.log(speed_up / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return f"{LEFT + (RIGHT - LEFT) * min(max(share, 0), 1):.1f}"


def draw(speed_ups: SpeedUps) -> Iterator[str]:
    height = TOP + LINE * sum(len(families) + 1 for families in speed_ups.values()) + 8
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" style="font: 13px sans-serif">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    yield '<text x="10" y="20" font-weight="bold">Speed-up over the fastest peer, a dot for each workload</text>'
    yield f'<text x="{WIDTH - 10}" y="{TOP - 12}" text-anchor="end">mean</text>'
    for tick in TICKS:
        x, colour = across(tick), "#444" if tick == 1 else "#ddd"
        yield f'<path d="M{x} {TOP - 6}V{height - 8}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{TOP - 12}" text-anchor="middle">{"≥" * (tick == TICKS[-1])}{tick}</text>'
    y = TOP - 6
    for device, families in speed_ups.items():
        yield f'<text x="10" y="{(y := y + LINE)}" font-weight="bold">{device}</text>'
        for family, values in families.items():
            yield f'<text x="22" y="{(y := y + LINE)}">{family}</text>'
            yield f'<text x="{WIDTH - 10}" y="{y}" text-anchor="end">{statistics.geometric_mean(values):.2f}</text>'
            for value in values:
                colour = "#1769aa" if value >= 1 else "#d9480f"
                yield f'<circle cx="{across(value)}" cy="{y - 4}" r="4.5" fill="{colour}" opacity="0.6"/>'
    yield "</svg>"


def save(name: str, lines: Iterator[str]) -> None:
    (DOCS / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    save("speed.svg", draw(read(page)))
    if shapes := tokens_chart.read(page):
        save("tokens.svg", tokens_chart.draw(shapes))
