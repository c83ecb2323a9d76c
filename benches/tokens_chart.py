"""The chart of time against the number of tokens, with a panel for each table whose first cell ends in ", T ="."""

import math
from collections.abc import Iterator
from html import escape

WIDTH, PANEL, LEFT, RIGHT, TOP, BOTTOM = 720, 320, 56, 500, 40, 284
COLOURS = ("#1769aa", "#d9480f", "#2b8a3e", "#862e9c", "#a67c00", "#0b7285")
# Ours are solid, and each peer has a dash pattern.
DASHES = ("7 4", "2 3", "9 3 2 3", "4 7")

# For each series, such as "Humming, int4", the microseconds at each number of tokens.
Series = dict[str, dict[int, float]]


def read(page: str) -> dict[str, Series]:
    found: dict[str, Series] = {}
    shape, columns = "", []
    for line in page.splitlines():
        name, *cells = [cell.strip(" *") for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            shape = ""
        elif name.endswith(", T ="):
            shape, columns = name.removesuffix(", T ="), [int(cell) for cell in cells]
        elif shape and not name.startswith("---"):
            times = {tokens: float(cell) for tokens, cell in zip(columns, cells, strict=True) if cell}
            found.setdefault(shape, {})[name] = times
    return found


def position(value: float, limits: tuple[float, float], start: int, end: int) -> str:
    return f"{start + (end - start) * math.log(value / limits[0]) / math.log(limits[1] / limits[0]):.1f}"


def panel(shape: str, series: Series, kinds: list[str], peers: list[str]) -> Iterator[str]:
    columns = sorted({tokens for times in series.values() for tokens in times})
    values = [time for times in series.values() for time in times.values()]
    token_limits, time_limits = (columns[0] / 1.2, columns[-1] * 1.2), (min(values) / 1.2, max(values) * 1.2)
    across = {tokens: position(tokens, token_limits, LEFT, RIGHT) for tokens in columns}
    yield f'<text x="10" y="24" font-weight="bold">{escape(shape)}: microseconds against tokens</text>'
    for tokens, x in across.items():
        yield f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{tokens}</text>'
    for tick in (digit * 10**power for power in range(7) for digit in (1, 2, 5)):
        if time_limits[0] <= tick <= time_limits[1]:
            y = position(tick, time_limits, BOTTOM, TOP)
            yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>'
            yield f'<text x="{LEFT - 6}" y="{y}" dy="4" text-anchor="end">{tick}</text>'
    for index, (name, times) in enumerate(series.items()):
        who, _, kind = name.rpartition(", ")
        style = f'fill="none" stroke="{COLOURS[kinds.index(kind) % len(COLOURS)]}"'
        if who in peers:
            style += f' stroke-width="1.5" stroke-dasharray="{DASHES[peers.index(who) % len(DASHES)]}"'
        else:
            style += ' stroke-width="2.5"'
        points = (f"{across[tokens]},{position(time, time_limits, BOTTOM, TOP)}" for tokens, time in times.items())
        yield f'<polyline points="{" ".join(points)}" {style}/>'
        yield f'<path d="M{RIGHT + 14} {TOP + 8 + 20 * index}h32" {style}/>'
        yield f'<text x="{RIGHT + 52}" y="{TOP + 12 + 20 * index}">{escape(name)}</text>'


def draw(shapes: dict[str, Series]) -> Iterator[str]:
    """A format has one colour in every panel."""
    names = [name.rpartition(", ") for series in shapes.values() for name in series]
    kinds = list(dict.fromkeys(kind for _, _, kind in names))
    peers = list(dict.fromkeys(who for who, _, _ in names if who != "moekit"))
    height = PANEL * len(shapes)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" style="font: 13px sans-serif">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    for index, (shape, series) in enumerate(shapes.items()):
        yield f'<g transform="translate(0 {PANEL * index})">'
        yield from panel(shape, series, kinds, peers)
        yield "</g>"
    yield "</svg>"
