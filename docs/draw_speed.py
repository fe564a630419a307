"""Draws the README's chart from the first table of results.md: python docs/draw_speed.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent


def main() -> None:
    table = re.findall(r"(?:^\|.*\n)+", (HERE / "results.md").read_text(), re.M)[0]
    head, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (platform, kind, *cells) in zip(figure.subplots(1, len(rows)), rows, strict=True):
        style = {"color": "C0"} if kind.startswith("measured") else {"fill": False, "hatch": "//"}
        axes.bar_label(axes.bar(head[2:], [float(x) for x in cells], **style))
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_title(f"{platform.replace('`', '')}\n{kind}", fontsize="medium")
        axes.set(yticks=[], ymargin=0.15)
        axes.tick_params(labelsize="x-small")
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle("MXFP4 weights: times as quick as a dense product, by rows of activations")
    figure.savefig(HERE / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
