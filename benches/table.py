"""Joins timings into a table for docs/performance.md: python table.py moekit.jsonl peer.jsonl...

The files hold the output of `moekit bench --json`, and of the scripts in peers/.
"""

import fileinput
import json
from typing import Any

Result = dict[str, Any]


def figure(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def row(own: Result, others: list[Result]) -> str:
    peers = sorted((other for other in others if other["peer"] != "copy"), key=lambda peer: peer["median_us"])
    copies = [f" (copy {figure(other['median_us'])})" for other in others if other["peer"] == "copy"]
    cells = [
        own["workload"],
        own["dtype"],
        figure(own["median_us"]),
        "; ".join(f"{peer['peer']} {figure(peer['median_us'])}" for peer in peers),
        f"{peers[0]['median_us'] / own['median_us']:.2f}" if peers else "",
        figure(own["limit_us"]) + "".join(copies),
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    results = [json.loads(line) for line in fileinput.input() if line.startswith("{")]
    print("| Workload | dtype | moekit | Peers | Speed-up | Limit |\n|---|---|---|---|---|---|")
    for own in (result for result in results if "peer" not in result):
        key = (own["workload"], own["dtype"])
        print(row(own, [other for other in results if "peer" in other and (other["workload"], other["dtype"]) == key]))
