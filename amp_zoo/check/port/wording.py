"""Put a forecast and a port into words."""

import shlex
import textwrap
from typing import Any

from amp_zoo.check.port import gap
from amp_zoo.check.port.results import Forecast, Port
from amp_zoo.diagnosis.finding import counted, filled

_VERDICTS = {
    "within_rounding": "So rounding explains the gap.",
    "negligible": f"The gap is more than that explains, but under {gap.NEGLIGIBLE:.0%}.",
    "skipped_steps": "So the skipped steps explain the gap.",
    "apart": "Neither rounding nor skipped steps explain the gap.",
}
_MOST_PROBLEMS = 4


def in_megabytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**20:.2g} MiB"


def forecast_paragraphs(forecasts: list[Forecast], command: str | None) -> list[str]:
    title = "Forecast for AMP, estimated by running the ops of an early step again in half:"
    items = [filled(f"{x.dtype}: {_outlook(x)}", "    ", "  - ") for x in forecasts]
    ending = [f"To port it, and see both versions side by side:\n  {command}"] * bool(command)
    return ["\n".join([title, *items]), *ending]


def _outlook(forecast: Forecast) -> str:
    text = "The step would survive."
    if forecast.problems:
        others = len(forecast.problems[_MOST_PROBLEMS:])
        problems = [*map(_problem, forecast.problems[:_MOST_PROBLEMS])]
        problems += [f"and {others} more"] * bool(others)
        # `keep_fp32` comes from a pass that gets past what would raise.
        lines = (x for x in forecast.problems if not x["module"] or x["kind"] == "dtype_error")
        places = [x["location"] for x in lines]
        places = places or [x["location"] for x in forecast.problems if not forecast.keep_fp32]
        kept = ", ".join([*forecast.keep_fp32, *dict.fromkeys(places)])
        text = f"The step would not survive as it is: {'; '.join(problems)}. Keep in fp32: {kept}."
    if forecast.half_flops_share is not None:
        text += f" {forecast.half_flops_share:.0%} of the FLOPs could run in half."
    if size := forecast.activation_bytes:
        text += f" The activations would go from {in_megabytes(size)} to "
        text += f"{in_megabytes(size - forecast.saved_bytes)}, and half copies of the weights "
        text += f"would add {in_megabytes(forecast.weight_copy_bytes)}."
    return text


def _problem(problem: dict[str, Any]) -> str:
    text = problem["kind"] + f" in {problem['module']}" * bool(problem["module"])
    return f"{text} ({problem['op'] or 'a call'} at {problem['location']})"


def port_headline(port: Port, of_the_run: str) -> str:
    if port.status == "checked":
        rest = " Some lines are left to write by hand." * bool(port.by_hand)
        return f"Ported to {port.dtype}, and checked. {of_the_run}{rest}"
    if port.status == "unconfirmed":
        return f"Ported to {port.dtype}, but not confirmed: {port.reason} {of_the_run}"
    return f"Could not port to {port.dtype}: {port.reason} No patch was written."


def port_paragraphs(port: Port, is_emulated: bool) -> list[str]:
    paragraphs = []
    if port.patch:
        paragraphs.append(
            "\n".join(["The patch:", *(filled(x, "    ", "  - ") for x in port.changes)])
        )
    paragraphs += [_curves(port, line, is_emulated) for line in port.gaps]
    if port.gaps:
        paragraphs += [_costs(port), filled(_limits(port))]
    if port.by_hand:
        paragraphs.append("To write by hand:\n" + textwrap.indent("\n".join(port.by_hand), "  "))
    if port.tensorboard:
        paragraphs.append(f"The curves: tensorboard --logdir {shlex.quote(port.tensorboard)}")
    return paragraphs + [f"Apply the patch: {port.command}"] * bool(port.patch)


def _curves(port: Port, line: str, is_emulated: bool) -> str:
    stretches = gap.windows(port.losses["fp32"][line])
    rows = {"steps": [f"{x[0]}-{x[-1]}" for x in stretches]}
    for run, curves in port.losses.items():
        means = (gap.mean_over(curves.get(line, {}), x) for x in stretches)
        name = run + " (emulated)" * (is_emulated and run == port.dtype)
        rows[name] = ["none" if x is None else f"{x:.5g}" for x in means]
    table = [f"  {name:16}" + "".join(f"{x:>12}" for x in row) for name, row in rows.items()]
    measured = port.gaps[line]
    text = f"{port.dtype} is {_percent(measured['port'])} from fp32"
    if measured["beyond_skips"] is not None:
        text += f", and {_percent(measured['beyond_skips'])} from fp32 that skips the same steps"
    text += f". Rounding fp32's first weights once moves it by {_percent(measured['rounding'])}. "
    text += _VERDICTS[measured["verdict"]]
    return "\n".join([f"The mean loss at {line}, from the same seed:", *table, filled(text, "  ")])


def _percent(fraction: float | None) -> str:
    if fraction is None:
        return "an unknown amount"
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _costs(port: Port) -> str:
    memory = ", ".join(f"{in_megabytes(x)} in {run}" for run, x in port.memory.items())
    times = ", ".join(f"{1000 * x:.3g} ms in {run}" for run, x in port.step_seconds.items())
    return (
        f"Skipped steps:  {port.skipped_steps}\n"
        f"Live tensors:   {memory or 'not measured'}\n"
        f"Step time:      {times or 'not measured; that takes a GPU, and 16 applied steps'}"
    )


def _limits(port: Port) -> str:
    steps = counted(max(map(len, port.losses["fp32"].values())), "step")
    return (
        f"These are {steps} from one seed. They show whether the port starts to train as fp32 "
        "does. They do not show the final accuracy, nor an overflow that comes later."
    )
