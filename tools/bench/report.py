"""The table and the chart."""

from pathlib import Path

from timing import Row


def ratio(row: Row) -> float:
    return row.ours[0] / row.theirs[0] if row.theirs else row.ours[0]


def _figures(pair: tuple[float, float] | None, unit: str) -> str:
    if pair is None:
        return ""
    best, median = (f"{value:,.0f}" if value >= 10 or unit != "ms" else f"{value:.1f}" for value in pair)
    return f"{best} / {median} ms" if unit == "ms" else f"{best} {unit}"


def table(rows: list[Row]) -> str:
    lines = ["| Work | Ours | Peer | Theirs | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    for row in rows:
        target = ""
        if row.target is not None:
            verdict = "met" if ratio(row) <= row.target else "**missed**"
            target = f"{row.target:g}{'' if row.theirs else ' ' + row.unit}, {verdict}"
        shown = f"{ratio(row):.2f}" if row.theirs else ""
        cells = (
            row.work,
            _figures(row.ours, row.unit),
            row.peer,
            _figures(row.theirs, row.unit),
            shown,
            target,
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def chart(rows: list[Row], path: Path) -> None:
    """The rows that have a peer and a target."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if row.theirs and row.target]
    labels = [f"{row.work.replace('`', '')}, against {row.peer}" for row in rows]
    figure = Figure(figsize=(10, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        labels, list(map(ratio, rows)), color=["#2a7ab0" if ratio(row) <= 1 else "#c9822b" for row in rows]
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Our time / the peer's time (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.01)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
