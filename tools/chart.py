"""Draw docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANEL, LABELS, UNIT, ROW, TOP = 200, 125, 70, 28, 78
OURS, THEIRS, INK = "#2f6fde", "#8a919c", "#24292f"
PEER, NOT_MEASURED = "vLLM", "–"


def first_table(page: str) -> list[list[str]]:
    lines = page[page.index("\n|") + 1 :].split("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{INK}" {style}>{words}</text>'


def panel(left: int, ours: list[str], theirs: list[str]) -> list[str]:
    """Both rows are the weights, the engine with any flag, and then the figures."""
    flag = ours[1].partition(", ")[2].strip("`")
    shapes = [text(left, TOP - 26, theirs[0], 'font-weight="600"'), text(left, TOP - 10, flag)]
    for row, pair in enumerate(zip(ours[2:], theirs[2:], strict=True)):
        if NOT_MEASURED in pair:
            continue
        own, other = (float(cell.strip("*†").replace(",", "")) for cell in pair)
        y, width = TOP + row * ROW, UNIT * own / other
        footnote = "†" if "†" in pair[0] else ""
        shapes.append(f'<rect x="{left}" y="{y}" width="{width:.0f}" height="14" fill="{OURS}"/>')
        shapes.append(f'<rect x="{left}" y="{y + 15}" width="{UNIT}" height="6" fill="{THEIRS}"/>')
        shapes.append(text(left + width + 5, y + 12, f"{own / other:.2f}×{footnote}"))
    return shapes


def main() -> None:
    header, _, *rows = first_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    panels: list[list[str]] = []
    for row in rows:
        if row[1] == PEER:
            theirs = row
        else:
            panels.append(panel(LABELS + PANEL * len(panels), row, theirs))
    width, height = LABELS + PANEL * len(panels), TOP + ROW * len(header[2:]) + 6
    legend = f'<tspan fill="{OURS}">■</tspan> Verbatim  <tspan fill="{THEIRS}">■</tspan> {PEER}'
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(10, 22, f"Tokens a second of Llama-3.1-8B on one H100, with random weights:  {legend}"),
    ]
    shapes += [text(10, TOP + row * ROW + 15, label) for row, label in enumerate(header[2:])]
    shapes += [shape for drawn in panels for shape in drawn]
    size = f'viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>", ""]
    (DOCS / "performance.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
