"""Muon beside AdamW on the demo's GPT, each at its best rate, and then Muon in each format."""

import json
import statistics
from pathlib import Path

from perf import markdown
from perf.loss import convergence

RATES = (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)
NARROW = ("bf16", "bf16, 8-bit state")
# The mean of three seeds moves by 0.15%, which is too much beside a target of 0.5%.
_TASK = convergence.TASKS["scratch"]._replace(weight_decay=0.1, seeds=8)

Curve = dict[int, float]


def measure(device: str, out: Path) -> None:
    def train(muon: bool, lr: float, format: str, seed: int) -> Curve:
        curve = convergence.train(_TASK._replace(lr=lr), format, seed, device, muon)
        print(
            "Muon" if muon else "AdamW", lr, format, seed, f"{curve[_TASK.steps]:.4f}", flush=True
        )
        return curve

    sweeps, runs = {}, {}
    for name, formats in (("AdamW", ()), ("Muon", NARROW)):
        muon = name == "Muon"
        by_rate = {lr: train(muon, lr, "fp32", 0) for lr in RATES}
        final = sweeps[name] = {lr: curve[_TASK.steps] for lr, curve in by_rate.items()}
        best = min(final, key=final.__getitem__)
        for format in ("fp32", *formats):
            runs[f"{name}, {format}"] = [
                by_rate[best] if (format, seed) == ("fp32", 0) else train(muon, best, format, seed)
                for seed in range(_TASK.seeds)
            ]
    (out / "muon.json").write_text(json.dumps({"sweeps": sweeps, "runs": runs}, indent=1))


def report(out: Path) -> bool:
    """Prints and plots what was measured in `out`. Returns whether both targets were met."""
    import matplotlib.pyplot as plt

    saved = json.loads((out / "muon.json").read_text())
    figure, (by_rate, by_step) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name, losses in saved["sweeps"].items():
        by_rate.semilogx([*map(float, losses)], [*losses.values()], ".-", label=name)
    by_rate.set(title="By rate, one seed", xlabel="learning rate", ylabel="final validation loss")
    finals = {}
    for name, curves in saved["runs"].items():
        means = [statistics.mean(curve[step] for curve in curves) for step in curves[0]]
        by_step.plot([*map(int, curves[0])], means, ".-", label=name, linewidth=1)
        finals[name] = means[-1]
    by_step.set(title="At the best rate, eight seeds", xlabel="step", ylabel="validation loss")
    for axis in (by_rate, by_step):
        axis.legend()
    figure.savefig(out / "muon.png", dpi=110)
    gaps = {name: loss / finals["Muon, fp32"] - 1 for name, loss in finals.items()}
    rows = [(name, f"{finals[name]:.4f}", f"{gap:+.2%}") for name, gap in gaps.items()]
    print(markdown.table("Optimizer; Validation loss; Gap", rows))
    close = all(abs(gaps[f"Muon, {format}"]) <= convergence.TARGET for format in NARROW)
    return close and gaps["AdamW, fp32"] > 0
