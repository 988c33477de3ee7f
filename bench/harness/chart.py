"""Draws the comparison of the peers as bar charts in one SVG."""

from collections.abc import Iterator
from statistics import median

from figures import PEERS, Samples, number

PANELS = {
    "rate 20": "Messages a second, 20 ms round trip (more is better)",
    "cpu": "CPU µs a message, loopback (less is better)",
    "memory": "Peak memory in MB, loopback (less is better)",
}
WIDTH, LABELS, BARS, ROW = 720, 200, 440, 22


def panel(title: str, values: dict[str, list[float]], top: int) -> Iterator[str]:
    yield f'<text x="16" y="{top}" font-weight="bold">{title}</text>'
    scale = BARS / max(map(max, values.values()), default=1)
    for row, (peer, runs) in enumerate(values.items(), start=1):
        y = top + row * ROW
        low, middle, high = (pick(runs) * scale for pick in (min, median, max))
        name = PEERS[peer].replace("`", "")
        colour = "#d9622b" if peer in ("ours", "auto") else "#9db2c7"
        yield f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>'
        yield f'<rect x="{LABELS}" y="{y - 12}" width="{middle:.1f}" height="15" fill="{colour}"/>'
        yield f'<path d="M{LABELS + low:.1f} {y - 4.5}H{LABELS + high:.1f}" stroke="#222"/>'
        yield f'<text x="{LABELS + high + 6:.1f}" y="{y}">{number(median(runs))}</text>'


def svg(samples: Samples) -> str:
    peers = [peer for peer in PEERS if f"{peer} cpu" in samples]
    panel_height = (len(peers) + 2) * ROW
    height = len(PANELS) * panel_height + 40
    lines = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
            ' font-family="sans-serif" font-size="13" fill="#222">'
        ),
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for index, (figure, title) in enumerate(PANELS.items()):
        values = {peer: samples[f"{peer} {figure}"] for peer in peers}
        lines += panel(title, values, 28 + index * panel_height)
    note = "Concurrency 64, against the embedded broker. Bars are medians; lines span the runs."
    return "\n".join(
        [*lines, f'<text x="16" y="{height - 14}" fill="#555">{note}</text>', "</svg>\n"]
    )
