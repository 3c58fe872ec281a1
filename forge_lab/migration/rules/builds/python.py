"""Port Python files. Little changes, because PyTorch for ROCm keeps `torch.cuda`, "cuda" and "nccl"."""

import ast
import re
import warnings
from dataclasses import replace
from itertools import accumulate

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.builds.commands import port_command
from forge_lab.migration.rules.builds.nvcc import WITH_VALUE, port_flags
from forge_lab.migration.rules.code import Span, edited
from forge_lab.migration.rules.context import Context, Ported

_MODULES = {
    r"pynvml|nvidia_smi|py3nvml|GPUtil|gpustat|nvitop": "reads NVML. AMD SMI's package, amdsmi, has another interface",
    r"pycuda|cuda|numba\.cuda|tensorrt|cudf|cuml|nvidia": "works on NVIDIA's GPUs only",
    r"cupy|apex|flash_attn|xformers|transformer_engine": "needs its build for ROCm",
}
_RUNS = re.compile(r"subprocess\.\w+|os\.(?:system|popen)|check_output|check_call|Popen")
_LISTS, _LOOKUPS = (ast.List, ast.Tuple), (ast.Dict, ast.Subscript)
_EITHER = "(torch.version.cuda or torch.version.hip)"


def parse(text: str) -> ast.Module:
    """Parse Python, without its warnings about escape sequences and the like."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def port_python(text: str, context: Context) -> Ported:
    """Port a Python file. One that does not parse is flagged if it mentions CUDA."""
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    source = text.removeprefix(mark)
    try:
        tree = parse(re.sub(r"[\udc80-\udcff]", "???", source))  # keeps ast's byte offsets right
    except (SyntaxError, ValueError, RecursionError) as error:
        unread = Finding(getattr(error, "lineno", 0) or 0, "This is not valid Python 3, so no rule read it.")
        return Ported(text, text, [unread] if re.search(r"cuda|nvidia|nvcc", text, re.I) else [])
    porter = _PythonPorter(source, tree, context)
    for node in ast.walk(tree):
        porter.visit(node)
    edits = [(*span, new.encode(errors="surrogatepass")) for span, new in porter.edits.items()]
    ported = mark + edited(porter.source, edits).decode(errors="surrogatepass")
    return Ported(ported, ported, porter.findings)


def _dotted(node: ast.AST, parts: int = 4) -> str:
    """Return a name such as `torch.version.cuda`, with "?" for what is no name and for all but its last `parts`."""
    if isinstance(node, ast.Attribute) and parts:
        return f"{_dotted(node.value, parts - 1)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


class _PythonPorter:
    """Visits a syntax tree and collects edits to the source text, so that its formatting is kept."""

    def __init__(self, text: str, tree: ast.AST, context: Context) -> None:
        self.context, self.source = context, text.encode(errors="surrogatepass")  # ast counts bytes
        self.line_starts = [0, *accumulate(map(len, self.source.splitlines(keepends=True)))]
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        # For each node: the name of the innermost call around it, and whether any call around it runs a command.
        self.calls: dict[ast.AST, tuple[str, bool]] = {tree: ("", False)}
        for node in ast.walk(tree):
            name, runs = self.calls[node]
            name = _dotted(node.func) if isinstance(node, ast.Call) else name
            inside = name, runs or bool(_RUNS.fullmatch(name))
            self.calls |= dict.fromkeys(ast.iter_child_nodes(node), inside)
        attributes = (node for node in self.parents if getattr(node, "attr", None) == "hip")
        self.knows_hip = any(_dotted(node).endswith("version.hip") for node in attributes)
        self.builds = re.search(r"\bcpp_extension\b", text) is not None
        self.knows_rocm_home = "ROCM_HOME" in text
        self.ported: set[ast.AST] = set()
        self.edits: dict[Span, str] = {}
        self.findings: list[Finding] = []

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            self._import(node)
        elif isinstance(node, ast.Attribute):
            self._attribute(node)
        elif isinstance(node, ast.List) and self.builds:
            self._options(node)
        elif isinstance(node, ast.Compare) and self.builds and not (self.knows_hip or self.knows_rocm_home):
            if _dotted(node.left).endswith("CUDA_HOME") and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
                reason = "CUDA_HOME is None on ROCm, so this may skip the GPU code. Test ROCM_HOME too."
                self._flag(node, reason)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in self.ported:
            self._string(node, node.value)

    def _flag(self, node: ast.expr | ast.stmt, reason: str) -> None:
        self.findings.append(Finding(node.lineno, reason))

    def _span(self, node: ast.expr) -> Span:
        """Return the span of a node that is written on one line."""
        line = self.line_starts[node.lineno - 1]
        return line + node.col_offset, line + (node.end_col_offset or 0)

    def _replace(self, node: ast.expr, old: str, new: str) -> None:
        """Replace `old` with `new` in the source text of `node`, or flag the node if that is not possible."""
        span = self._span(node) if node.lineno == node.end_lineno else (0, 0)
        if old != new and old in (written := self.source[slice(*span)].decode(errors="surrogatepass")):
            self.edits[span] = written.replace(old, new, 1)
        elif old != new:
            self._flag(node, f"Write {new!r} here for ROCm.")

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        if isinstance(node, ast.ImportFrom) and node.level:
            return
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for pattern, reason in _MODULES.items():
            for name in {m[0] for a in node.names if (m := re.match(rf"(?:{pattern})\b", package + a.name))}:
                self._flag(node, f"{name} {reason}.")

    def _attribute(self, node: ast.Attribute) -> None:
        if self.knows_hip:
            return
        if node.attr == "get_device_capability":
            self._flag(node, "AMD GPUs report their gfx number as the capability: gfx90a is (9, 0).")
        if node.attr != "cuda" or _dotted(node) != "torch.version.cuda":
            return
        parent = self.parents[node]
        with_none = isinstance(parent, ast.Compare) and getattr(parent.comparators[0], "value", "") is None
        tested = getattr(parent, "test", None) is node or isinstance(parent, (ast.UnaryOp, ast.BoolOp))
        called = _dotted(parent.func) if isinstance(parent, ast.Call) else ""
        if with_none or tested or called == "bool":
            self._replace(node, "torch.version.cuda", _EITHER)
        elif not isinstance(parent, ast.FormattedValue) and called != "print":
            self._flag(node, "torch.version.cuda is None on ROCm, and torch.version.hip counts differently.")

    def _string(self, node: ast.Constant, value: str) -> None:
        parent = self.parents[node]
        called, runs = self.calls[node]
        if value == "TORCH_CUDA_ARCH_LIST":
            self._architectures(node, parent)
        elif isinstance(parent, ast.Expr) or called == "print":
            return
        elif runs or (value == "nvidia-smi" and isinstance(parent, _LISTS) and parent.elts[0] is node):
            self._command(node, value, parent)
        elif re.match(r"(?:nvidia-smi|nvcc)(?: +-|$)", value) and not isinstance(parent, _LOOKUPS):
            self._flag(node, "ROCm has amd-smi for nvidia-smi and hipcc for nvcc, with other options.")
        elif re.search(r"\b__global__\s+void\b", value):
            reason = "CUDA source inside a string is not ported. Move it to a .cu file, and port that."
            self._flag(node, reason)
        elif self.builds and value.startswith("-"):
            flags = port_flags(value, self.context)
            if flags and " " not in flags and not re.fullmatch(WITH_VALUE, value):
                self._replace(node, value, flags)
            else:
                reason = f"hipcc does not take {value}. PYTORCH_ROCM_ARCH chooses the GPUs to build for."
                self._flag(node, reason)
        elif self.builds and re.fullmatch(r"\S*\.cu", value):
            self._replace(node, value, self.context.with_new_names(value))
        elif re.fullmatch(r"\S+\.cu", value):
            self._flag(node, f"{value} is called {self.context.with_new_names(value)} once it is ported.")

    def _options(self, node: ast.List) -> None:
        """Port a list of nvcc's options. Architectures are dropped: PyTorch passes PYTORCH_ROCM_ARCH's itself."""
        constants = (item for item in node.elts if isinstance(item, ast.Constant))
        texts: dict[ast.expr | None, str] = {c: c.value for c in constants if isinstance(c.value, str)}
        if not next(iter(texts.values()), "").startswith("-"):
            return
        for item, following in zip(node.elts, [*node.elts[1:], None], strict=True):
            if item not in texts or item in self.ported or item.lineno != item.end_lineno:
                continue
            if texts[item] == "-G" and not texts.get(following, "-").startswith("-"):
                self.ported.add(item)  # CMake's generator
                continue
            group = [item]
            if re.fullmatch(WITH_VALUE, texts[item]):
                if following is None or following.lineno != following.end_lineno:
                    continue
                group.append(following)
            old = " ".join(texts.get(one, "sm_") for one in group)
            new = port_flags(old, replace(self.context, continued="nvcc"))
            words = [word for word in new.split() if not word.startswith("--offload-arch")]
            if new != old and not (words and group[-1] not in texts):
                self.ported.update(part for one in group for part in ast.walk(one))
                for one in group:
                    self._set_items(one, words if one is item else [])

    def _set_items(self, item: ast.expr, words: list[str]) -> None:
        """Replace one list item with the strings `words`. If there are none, remove the item and its comma."""
        start, end = self._span(item)
        quote = "'" if self.source.endswith(b"'", start, end) else '"'
        if not words and (comma := re.compile(rb"[^\S\r\n]*, ?").match(self.source, end)):
            end = comma.end()
        self.edits[start, end] = ", ".join(f"{quote}{word}{quote}" for word in words)

    def _command(self, node: ast.Constant, value: str, parent: ast.AST) -> None:
        words = parent.elts if isinstance(parent, _LISTS) else None
        if value == "nvidia-smi" and words is not None:
            if len(words) == 1:
                self._replace(node, value, "amd-smi")
            self._flag(node, "amd-smi takes other options than nvidia-smi, and prints another format.")
            return
        ported, reasons = port_command(value, self.context)
        if words is None or len(ported.split()) == len(value.split()):
            self._replace(node, value, ported)
        elif ported != value:
            reasons.append(f"On ROCm, {value!r} is {ported.split()}.")
        if "amd-smi" in ported and ported != value:
            reasons.append("amd-smi prints another format than nvidia-smi. Check whatever reads it.")
        for reason in reasons:
            self._flag(node, reason)

    def _architectures(self, node: ast.Constant, parent: ast.AST) -> None:
        value: ast.AST | None = None
        if isinstance(parent, ast.Subscript) and isinstance(assignment := self.parents[parent], ast.Assign):
            value = assignment.value
        elif isinstance(parent, ast.Call) and len(parent.args) == 2:
            value = parent.args[1]
        if isinstance(value, ast.Constant) and isinstance(value.value, str) and value.value:
            self._replace(node, "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
            self._replace(value, value.value, self.context.arch)
        elif not self.knows_hip:
            self._flag(node, f"ROCm reads PYTORCH_ROCM_ARCH, with names such as {self.context.arch}.")
