"""Apply a rule to each line of a script, Makefile, Dockerfile or requirements file, leaving comments alone."""

import re
from collections.abc import Callable
from dataclasses import replace

from forge_lab.migration.builds.commands import port_command, split_comment
from forge_lab.migration.context import Context
from forge_lab.migration.report import Finding

LineRule = Callable[[str, Context], tuple[str, list[str]]]


def port_lines(text: str, rule: LineRule, context: Context) -> tuple[str, list[Finding]]:
    lines, findings, continued = [], [], ""
    for number, line in enumerate(text.split("\n"), 1):
        code, comment = split_comment(line)
        ported, reasons = rule(code, replace(context, continued=continued))
        continued = continued + code.rstrip()[:-1] if code.rstrip().endswith("\\") else ""
        lines.append(ported + comment)
        findings += [Finding(number, reason) for reason in reasons]
    return "\n".join(lines), findings


def requirement(line: str, context: Context) -> tuple[str, list[str]]:
    if re.match(r"\s*nvidia[-_](?:cu|nccl|nv)\w*", line, re.I):
        if line.rstrip().endswith("\\"):
            return line, [
                "This is a part of CUDA, which PyTorch for ROCm does not need. Lock the file again."
            ]
        return f"# Not needed on ROCm: {line}", []
    ported, reasons = port_command(line, context)
    if not reasons and re.match(r"\s*nvidia[-_]", line, re.I):
        reasons.append("This package is for NVIDIA's GPUs. Find what does its work on ROCm.")
    if re.match(r"\s*triton\b(?!-)", line):
        reasons.append("PyTorch for ROCm brings its own Triton, which this one would replace.")
    return ported, reasons
