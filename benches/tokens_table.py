"""Joins timings into tables of time against T, for chart.py: python tokens_table.py moekit.jsonl peer.jsonl..."""

import fileinput
import json
import re
from collections.abc import Iterator

from table import figure

NAME = re.compile(r"decode/([^/]+)-(\d+)(?:/(.+))?")

# For each series, the microseconds at each number of tokens.
Series = dict[str, dict[int, float]]


def lines(shape: str, series: Series) -> Iterator[str]:
    columns = sorted({tokens for times in series.values() for tokens in times})
    yield f"| {shape}, T = | {' | '.join(map(str, columns))} |"
    yield "|---" * (len(columns) + 1) + "|"
    for name, times in series.items():
        yield f"| {name} | {' | '.join(figure(times[tokens]) if tokens in times else '' for tokens in columns)} |"


if __name__ == "__main__":
    shapes: dict[str, Series] = {}
    for result in (json.loads(line) for line in fileinput.input() if line.startswith("{")):
        if match := NAME.fullmatch(result["workload"]):
            name = f"{result.get('peer', 'moekit')}, {match[3] or result['dtype']}"
            shapes.setdefault(match[1], {}).setdefault(name, {})[int(match[2])] = result["median_us"]
    print("\n\n".join("\n".join(lines(shape, series)) for shape, series in shapes.items()))
