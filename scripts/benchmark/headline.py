"""The README's table, drawn from the measured ones so that the two cannot differ."""

from models import HEADLINE

OURS = ("edgekit native", "ONNX Runtime, edgekit's int8", "LiteRT, edgekit's int8")


def table(speed: list[dict[str, str]], accuracy: list[dict[str, str]]) -> list[list[str]]:
    files: dict[str, dict[str, dict[str, str]]] = {}
    for row in accuracy:
        if row["Model"]:
            files[row["Model"]] = of_model = {}
        of_model[row["File"]] = row
    rows = [["int8 model", "Agreement %", "Peers' best", "ONNX, MB", "Peers' least", "Native, ms", "Fastest other"]]
    for timed in (row for row in speed if row["Model"] in files.keys() & HEADLINE.keys()):
        found = files[timed["Model"]]
        peers = [row for name, row in found.items() if name not in (*OURS, "Float")]
        rows.append(
            [
                timed["Model"],
                f"**{min(float(found[name]['Agreement %']) for name in OURS):.1f}**",
                f"{max(float(row['Agreement %']) for row in peers):.1f}",
                f"**{found[OURS[1]]['MB']}**",
                f"{min(float(row['MB']) for row in peers):.2f}",
                f"**{timed['Native, ms']}**",
                f"{timed['Its ms']} ({timed['Speed-up']})",
            ]
        )
    return rows
