"""Port CMake files from the CUDA language and `find_package(CUDA)` to the HIP language and `find_package(hip)`."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import NamedTuple

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.builds import nvcc
from forge_lab.migration.rules.context import Context, Ported

_COMMENT = r"#\[(?P<fence>=*)\[.*?\](?P=fence)\]|#[^\n]*"
_QUOTED = r'"(?:\\.|[^"\\])*"'
_TOKEN = re.compile(rf"(?P<comment>{_COMMENT})|(?:{_QUOTED}|\\.|[^\s()#\"\\])+|[()]", re.S)
_TARGETS = {
    "amdhip64": "hip::host",
    "hipblas": "roc::hipblas",
    "hipblaslt": "roc::hipblaslt",
    "hipsparse": "roc::hipsparse",
    "hiprand": "hip::hiprand",
    "hipfft": "hip::hipfft",
    "hipsolver": "roc::hipsolver",
    "hiprtc": "hiprtc::hiprtc",
}
_LIBRARY = r"\bCUDA::(\w+)|\$\{CUDA_(\w+)_LIBRAR(?:Y|IES)\}|(?i:\bcuda_add_(\w+)_to_target\b)"
_ROOT = "CMAKE_HIP_COMPILER_ROCM_ROOT"
_NAMES = {
    r"\$\{CUDA_LIBRARIES\}": "hip::host",
    r"\$\{CMAKE_CUDA_(?:TOOLKIT|IMPLICIT)_INCLUDE_DIRECTORIES\}": f"${{{_ROOT}}}/include",
    r"\$\{CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES\}": f"${{{_ROOT}}}/lib",
    r"\$\{(?:CUDA_TOOLKIT_ROOT_DIR|CUDAToolkit_(?:LIBRARY_ROOT|ROOT|TARGET_DIR))\}": "${hip_INCLUDE_DIR}/..",
    r"\b(?:CUDA_INCLUDE_DIRS|CUDA_TOOLKIT_INCLUDE|CUDAToolkit_INCLUDE_DIRS)\b": "hip_INCLUDE_DIRS",
    r"\bCUDAToolkit_LIBRARY_DIR\b": "hip_LIB_INSTALL_DIR",
    r"\bCUDA(?:Toolkit)?_FOUND\b": "hip_FOUND",
    r"\bCUDA_NVCC_FLAGS": "HIP_HIPCC_FLAGS",
    r"\b(?:CUDA|CUDAToolkit|CMAKE_CUDA_COMPILER)_VERSION(?:_STRING)?(_MAJOR|_MINOR)?\b": r"FORGE_CUDA_VERSION\1",
    r"\b(CMAKE_)?CUDA_(?=ARCHITECTURES|STANDARD|EXTENSIONS|VISIBILITY_PRESET)": r"\1HIP_",
    r"\bCMAKE_CUDA_(?=FLAGS|COMPILER|OUTPUT_EXTENSION)": "CMAKE_HIP_",
    r"\bcuda_std_": "hip_std_",
    r"(_LANGUAGE:[\w,]*?|\b(?:LINKER_)?LANGUAGE\s+\"?)\bCUDA\b": r"\1HIP",
    r"_LANG_AND_ID:CUDA,NVIDIA\b": "_LANGUAGE:HIP",
    nvcc.CUDA_HOME: nvcc.ROCM_HOME,
}
# Settings that only choose among NVIDIA's tools.
_NOT_NEEDED = (
    r"CMAKE_CUDA_(?:COMPILER|HOST_COMPILER|RUNTIME_LIBRARY)|CUDAToolkit_ROOT|CUDA_(?:TOOLKIT_ROOT_DIR|HOST_COMPILER"
    r"|NVCC_EXECUTABLE|USE_STATIC_CUDA_RUNTIME|VERBOSE_BUILD|PROPAGATE_HOST_FLAGS|ATTACH_VS_BUILD_RULE_TO_CUDA_FILE)"
)
_RUNS_PROGRAMS = r"execute_process|add_test|add_custom_(?:command|target)|externalproject_add"
_FINDS_CUDA = (("find_package", "CUDA"), ("find_package", "CUDAToolkit"), ("include", "FindCUDA"))
# Matches before each name that the project defines itself.
_DEFINES = r"(?i:set|option|function|macro|GLOB\w*|APPEND|find_\w+)[\s(]+(?=([\w:-]+))"
_ADD_TARGET = """\
# What FindCUDA's cuda_add_executable and cuda_add_library did, with the HIP language.
function(forge_add_hip_target kind name)
  cmake_parse_arguments(ARG "" "" OPTIONS ${ARGN})
  cmake_language(CALL add_${kind} ${name} ${ARG_UNPARSED_ARGUMENTS})
  string(REGEX MATCHALL " -(D[^ ]+|I[^ ]+|fPIC)" host_flags " ${CMAKE_CXX_FLAGS}")
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  string(REPLACE ";" " " flags "${host_flags};${HIP_HIPCC_FLAGS};${HIP_HIPCC_FLAGS_${type}};${ARG_OPTIONS}")
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:HIP>:SHELL:${flags}>")
  set_property(TARGET ${name} APPEND PROPERTY LINK_LIBRARIES hip::host)
  set_property(TARGET ${name} APPEND PROPERTY INTERFACE_LINK_LIBRARIES hip::host)
endfunction()"""


class Command(NamedTuple):
    name: str  # in lower case
    arguments: list[str]
    start: int
    end: int

    @property
    def first(self) -> str:
        return "".join(self.arguments[:1])

    @property
    def finds_cuda(self) -> bool:
        return (self.name, self.first) in _FINDS_CUDA

    @property
    def enables_cuda(self) -> bool:
        return self.name in ("project", "enable_language") and bool({"CUDA", '"CUDA"'} & {*self.arguments})


def commands(text: str) -> Iterator[Command]:
    """Yield each command of a CMake file. Arguments keep their quotes."""
    words: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text):
        if not token["comment"]:
            words = words if depth or token[0] == "(" else []
            words.append(token)
            depth += (token[0] == "(") - (token[0] == ")" and depth > 0)
            if token[0] == ")" and not depth and len(words) > 2:
                name, arguments = words[0][0].lstrip("\ufeff"), [word[0] for word in words[2:-1]]
                yield Command(name.lower(), arguments, words[0].end() - len(name), token.end())
                words = []


def port_cmake(text: str, context: Context) -> Ported:
    """Port a CMake file, command by command."""
    ported: list[str] = []
    aligned, findings, done, number = [], [], 0, 1
    scripts = f"{context.scripts}\n{text}"
    enabling, finding = _added_lines(scripts, context)
    own = set(re.findall(_DEFINES, scripts))
    targets = set(re.findall(r"(?i:add_library)\s*\(\s*(\w+)\s", context.scripts))
    libraries = {old: new for old, new in nvcc.LIBRARIES.items() if old not in targets}
    indent = ""
    for command in commands(text):
        gap, old, done = text[done : command.start], text[command.start : command.end], command.end
        new = _port_command(command, old, libraries, context)
        new += "\n" * (old.count("\n") - new.count("\n"))
        before, after = finding if command.finds_cuda else enabling if command.enables_cuda else ([], [])
        indent = re.sub(r"\S.*", "", gap.rpartition("\n")[2]) if "\n" in gap or not ported else indent
        ported += [gap, f"\n{indent}".join([*before, new, *after])]
        aligned += [gap, new]
        number += gap.count("\n")
        findings += [Finding(number, reason) for reason in _review_reasons(command, new, own)]
        number += old.count("\n")
    return Ported("".join(ported) + text[done:], "".join(aligned) + text[done:], findings)


def _port_command(command: Command, text: str, libraries: dict[str, str], context: Context) -> str:
    name, first, arguments = command.name, command.first, command.arguments
    if command.finds_cuda:
        return f"find_package(hip{' REQUIRED' * ('REQUIRED' in arguments)})"
    if name == "set" and re.fullmatch(_NOT_NEEDED, first):
        return "# Not needed for HIP: " + text.replace("\n", "\n# ")
    if name == "set" and first == "CMAKE_CUDA_ARCHITECTURES":
        scope = dropwhile(lambda word: word not in ("CACHE", "PARENT_SCOPE"), arguments)
        return f"{text[:3]}({' '.join(['CMAKE_HIP_ARCHITECTURES', context.arch, *scope])})"
    if name == "cuda_select_nvcc_arch_flags":
        return f'set({first} "")'
    if name == "cmake_minimum_required":  # CMake 4 refuses older policies
        old_version = r"(?<=\s)(?:2\.\d+|3\.[0-4])(?:\.\d+)*(?=[\s)])"
        return re.sub(old_version, r"\g<0>...3.5", text) if context.words else text
    parts = re.split(rf"({_QUOTED}|#[^\n]*)", text, flags=re.S)
    # An option and its value may be separate quoted arguments, so split the text only at comments.
    pieces = "".join(f"\0{part}\0" if part.startswith("#") else part for part in parts).split("\0")
    return "".join(p if p.startswith("#") else _port_code(command, p, libraries, context) for p in pieces)


def _port_code(command: Command, text: str, libraries: dict[str, str], context: Context) -> str:
    if command.name == "message":
        return re.sub(r"\$\{\w+\}", lambda variable: _renamed(variable[0]), text)
    if command.name in ("project", "enable_language", "check_language"):
        return re.sub(r'(?<=[\s("])CUDA(?=[\s)"]|$)', "HIP", text)
    if not re.fullmatch(_RUNS_PROGRAMS, command.name):
        text = re.sub(r'"(-gencode|-arch|-Xcompiler|-Xptxas)"\s+"', r'"\1 ', text)
        text = nvcc.port_flags(text, context)
    values = r"(?:\s+[^\s)]+)+" if command.name == "set_property" else rf"\s+(?:{_QUOTED}|[^\s)]+)"
    text = re.sub(rf"(?<![\w{{])CUDA_ARCHITECTURES{values}", f"CUDA_ARCHITECTURES {context.arch}", text)
    if added := re.match(r"(?i)cuda_add_(executable|library)\s*\(", text):
        text = f"forge_add_hip_target({added[1].lower()} {text[added.end() :]}"
    text = re.sub(r"(?i)^cuda_(?=include_directories)", "", text)
    if added := re.match(r"(?i)cuda_add_(cublas|cufft)_to_target\s*\(\s*([^\s)]+)", text):
        linked = f"set_property(TARGET {added[2]} APPEND PROPERTY LINK_LIBRARIES CUDA::{added[1].lower()}"
        text = linked + text[added.end() :]
    if command.name == "target_link_libraries":
        bare_name = rf"(?<=\s)(?:{'|'.join(nvcc.LIBRARIES)})(?=[\s)])"
        text = re.sub(bare_name, lambda name: libraries.get(name[0], name[0]), text)
    text = _renamed(context.with_new_names(re.sub(_LIBRARY, _target, text)))
    return re.sub(r"(HIP_STANDARD\s+)(?:98|11|14)\b", r"\g<1>17", text) if nvcc.needs_cxx17(context) else text


def _renamed(text: str) -> str:
    for old, new in _NAMES.items():
        text = re.sub(old, new, text)
    return text


def _package(use: re.Match[str]) -> str:
    """Return the ROCm package that replaces the CUDA library in a match of `_LIBRARY`, or ""."""
    name = (use[1] or use[2] or use[3]).lower().removesuffix("_driver")
    return next((new for old, new in nvcc.LIBRARIES.items() if old.lower() == name and new in _TARGETS), "")


def _target(use: re.Match[str]) -> str:
    target = _TARGETS.get(_package(use), use[0])
    # Projects often link a library that they never call, so do not require it. The linker reports real uses.
    return target if target in ("hip::host", use[0]) else f"$<TARGET_NAME_IF_EXISTS:{target}>"


def _added_lines(scripts: str, context: Context) -> list[tuple[list[str], list[str]]]:
    """Return the lines to add before and after a command that enables CUDA, and those for one that finds it."""
    before = [f'set(CMAKE_HIP_ARCHITECTURES {context.arch} CACHE STRING "The AMD GPUs to compile for")']
    language = [
        "# As nvcc does, optimize device code in every build type, and default to C++17.",
        'add_compile_options("$<$<COMPILE_LANGUAGE:HIP>:SHELL:-Xarch_device -O3>")',
        *("if(NOT CMAKE_HIP_STANDARD)", "  set(CMAKE_HIP_STANDARD 17)", "endif()"),
    ]
    if nvcc.links_device_code(context):
        language += ['add_compile_options("$<$<COMPILE_LANGUAGE:HIP>:-fgpu-rdc>")']
        language += ['add_link_options("$<$<LINK_LANGUAGE:HIP>:-fgpu-rdc>")']
    versions = []
    if re.search(r"\b(?:CUDA|CUDAToolkit|CMAKE_CUDA_COMPILER)_VERSION", scripts):
        parts = {"": "11.8", "_MAJOR": "11", "_MINOR": "8"}
        versions = [f"set(FORGE_CUDA_VERSION{part} {value})" for part, value in parts.items()]
    packages = sorted({_package(use) for use in re.finditer(_LIBRARY, scripts)} - {"", "amdhip64"})
    after = [f"find_package({package} QUIET)" for package in packages] + versions
    if re.search(r"(?i)\bcuda_add_(?:executable|library)", scripts):
        enabled = (f"  {line}" for line in (*before, "enable_language(HIP)", *language))
        after += ["if(hip_FOUND)", *enabled, "endif()", *_ADD_TARGET.split("\n")]
    search = ["enable_language(CXX)", "list(APPEND CMAKE_PREFIX_PATH $ENV{ROCM_PATH} /opt/rocm)"]
    return [(before, language + versions), (search, after)]


def _review_reasons(command: Command, ported: str, own: set[str]) -> Iterator[str]:
    """Yield a reason for each CUDA setting that is left in the `ported` command. The project defines `own`."""
    code = re.sub(rf"({_QUOTED})|#[^\n]*", lambda match: "" if " " in match[0] else match[1] or "", ported)
    if command.name in ("message", "option", "project") or command.name.startswith("end"):
        return
    if "FORGE_CUDA_VERSION" in code:
        yield "HIP has no CUDA version. The settings for CUDA 11.8 are used: check that they suit."
    setting = r"\b(?:CMAKE_)?CUDA(?:Toolkit)?(?:_[A-Za-z]\w*|::\w+)|(?i:^cuda_\w+)|\bnvcc\b|\bNVIDIA\b"
    option = r"(?<![\w-])(?:-gencode|-Xptxas|-Xcompiler|-dlink|sm_\d+)\b"
    for name in [*re.findall(setting, code), *re.findall(option, ported)]:
        handled = re.search("SEPARABLE_COMPILATION|RESOLVE_DEVICE", name)  # by -fgpu-rdc
        if not handled and (name not in own or "CMAKE_" in name):
            yield f"No rule ports {name} in CMake. Port it to the HIP language or find_package(hip)."
