"""Recovered images beside the originals."""

import io

import numpy as np
from matplotlib.figure import Figure

from ddpsa_actors.threats.probing import ProbeReport


def recovered_png(report: ProbeReport) -> bytes | None:
    """One row per coalition, or None if inversion was not tried on images."""
    rows = {number: each for number, each in report.recovered.items() if each.originals.ndim in (3, 4)}
    if not rows:
        return None
    pairs = max(len(each.originals) for each in rows.values())
    figure = Figure(figsize=(max(5, 2.6 * pairs), 1.9 * len(rows)), layout="constrained")
    for panel, (number, found) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items(), strict=True):
        verdict = report.coalitions[number]
        scores = verdict.attacks["inversion"]
        title = f"{', '.join(verdict.members)}: score {scores['score']:z.2f}, chance {scores['chance']:z.2f}"
        panel.suptitle(title, fontsize=9, wrap=True)
        axes = panel.subplots(1, 2 * pairs)
        for each in axes:
            each.set_axis_off()
        images = [image for pair in zip(found.originals, found.guesses, strict=True) for image in pair]
        for position, image in enumerate(images):
            channels = image.reshape(-1, *image.shape[-2:])
            shown = np.moveaxis(channels, 0, -1) if len(channels) == 3 else channels.mean(axis=0)
            axes[position].imshow((shown - shown.min()) / (np.ptp(shown) or 1), cmap="gray")
            axes[position].set_title("recovered" if position % 2 else "original", fontsize=8)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()
