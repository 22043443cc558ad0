from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def plot_training_curve(points: Sequence[Mapping[str, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    token_millions = [point["tokens"] / 1e6 for point in points]
    loss_axes.plot(token_millions, [point["loss"] for point in points], marker=".", color="black")
    loss_axes.set(xlabel="Training tokens (millions)", ylabel="Loss on answers", yscale="log")
    for task in list(points[0])[2:]:
        accuracy_axes.plot(
            token_millions, [point[task] for point in points], marker=".", label=task.replace("$", r"\$")
        )
    accuracy_axes.set(
        xlabel="Training tokens (millions)", ylabel="Accuracy on short unseen histories", ylim=(-0.02, 1.02)
    )
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=150)
