"""Formatting a benchmark report for a terminal."""

from typing import Any

from forge_lab.kernels.switch import VARIABLE


def to_text(report: dict[str, Any]) -> str:
    """Format a whole report: every case, then `closing_text`."""
    return "\n\n".join([*map(case_text, report["cases"]), closing_text(report)])


def case_text(case: dict[str, Any]) -> str:
    """Format one case: its timings, warnings and figures."""
    if case["reason"]:
        return f"{case['name']}: {_absent(case)}"
    lines = [f"{case['name']}: {case['work']}"]
    width = max((len(variant["name"]) for variant in case["ways"]), default=0)
    lines += [f"  {variant['name']:<{width}}  {_variant_text(variant)}" for variant in case["ways"]]
    if case["kernels"]:
        lines.append(f"  with the kernels {', '.join(case['kernels'])}")
    lines += [f"  warning: {warning}" for warning in case["warnings"]]
    return "\n".join([*lines, *(f"  => {_figure_text(figure)}" for figure in case["figures"])])


def closing_text(report: dict[str, Any]) -> str:
    """Format the machine, the versions, and the kernels that won."""
    lines = [
        f"Card: {report['card'] or 'none'}. CPU: {report['cpu']}.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()) + ".",
        f"Preset: {report['preset']}{', quick' if report['quick'] else ''}, in {report['dtype']}.",
    ]
    if ceilings := report["ceilings"]:
        rates = f"{ceilings['flops'] / 1e12:.3g} TFLOP/s and {ceilings['bytes'] / 1e9:,.0f} GB/s"
        sheet = f" The data sheet has {report['peak']['bf16_tflops']:g} TFLOP/s." if report["peak"] else ""
        lines.append(f"Floors are from the ceilings measured here: {rates}.{sheet}")
    if report["preset"] == "smoke":
        lines.append("The smoke size shows that the cases run. Its figures say nothing about speed.")
    elif report["preset"] != "gpu":
        lines.append("These sizes say nothing about the targets for a GPU.")
    lines.append(f"The JSON and the log are in {report['folder']}.")
    won = report["winning_kernels"]
    lines.append(
        "Add the kernels that won on this card to the default:" if won else "No kernel won in this run:"
    )
    return "\n".join([*lines, f"{VARIABLE}={','.join(['auto', *won])}"])


def _variant_text(variant: dict[str, Any]) -> str:
    if (seconds := variant["seconds"]) is None:
        return _absent(variant)
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    parts = [f"{seconds * scale:6.4g} {unit:<2}"]
    if len(samples := variant["samples"]) > 1:
        parts[0] += f" ±{(max(samples) - min(samples)) / seconds / 2:.0%}"
    if variant["floor_seconds"]:
        parts.append(f"{seconds / variant['floor_seconds']:,.2f}× its floor")
    if variant["peak_bytes"]:
        parts.append(f"peak {variant['peak_bytes'] / 1e6:,.1f} MB")
    if variant["difference"] is not None:
        parts.append(f"agrees to {variant['difference']:.1g}")
    return ", ".join(parts)


def _figure_text(figure: dict[str, Any]) -> str:
    text = f"{figure['label']}: " + (
        "no figure" if figure["value"] is None else f"{figure['value']:.3g}{figure['unit']}"
    )
    if figure["target"] is None:
        return text
    bound = "at least" if figure["better"] == "higher" else "at most"
    reason = f" ({figure['reason']})" if figure["reason"] else ""
    return f"{text}; target {bound} {figure['target']:g}{figure['unit']}: {figure['verdict']}{reason}"


def _absent(row: dict[str, Any]) -> str:
    return f"{'FAILED' if row['failed'] else 'not measured'}: {row['reason']}"
