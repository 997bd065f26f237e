"""The plot of ``speed.py``: for each row and peer, how many times as fast hccl-emu is, as SVG."""

import math
import statistics

_LEFT, _OCTAVE, _LINE, _LEAST, _MOST = 420, 44, 20, -4, 6


def plot(rows: dict[str, dict[str, list[float]]]) -> str:
    def x(ratio: float) -> float:
        return round(_LEFT + _OCTAVE * (min(max(math.log2(ratio), _LEAST), _MOST) - _LEAST), 1)

    pairs = [(row, who) for row, times in rows.items() for who in times if who != "emu"]
    bottom = _LINE * (len(pairs) + 2)
    parts = [
        f'<text x="{x(1)}" y="16" text-anchor="middle">Times as fast as the peer: median, and range of rounds</text>'
    ]
    for power in range(_LEAST, _MOST + 1):
        at, label = x(2.0**power), 2**power if power >= 0 else f"1/{2**-power}"
        parts.append(f'<path d="M{at} 26V{bottom}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{at}" y="{bottom + 14}" text-anchor="middle">{label}</text>')
    for line, (row, who) in enumerate(pairs):
        y, ours, theirs = _LINE * (line + 2), rows[row]["emu"], rows[row][who]
        ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
        ratio = statistics.median(theirs) / statistics.median(ours)
        colour = "#1b7837" if ratio >= 1 else "#b35806"
        parts.append(f'<text x="{_LEFT - 10}" y="{y + 4}" text-anchor="end">{row}; {who}</text>')
        parts.append(f'<path d="M{x(min(ratios))} {y}H{x(max(ratios))}" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{x(ratio)}" cy="{y}" r="4" fill="{colour}"/>')
    size = f'width="{x(2**_MOST) + 20}" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
