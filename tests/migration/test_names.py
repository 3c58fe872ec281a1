"""The table of names, against HIP's headers and AMD's hipify-perl."""

import re
import subprocess
import sys

import pytest

from forge_lab.migration import rewrite
from forge_lab.migration.rules.cuda import names
from forge_lab.migration.toolchain import hipify_perl

# What hipify-perl renames and we leave: cuDNN and cuTENSOR, whose counterparts differ, Caffe2's macros, and fp4.
LEFT = re.compile(
    r"(?i:cudnn|cutensor|\w*fp4)|REGISTER_CUDA_OP|CUDAContext|cuda_stream|CUoccupancyB2DSize|__NV_E2M1"
)


@pytest.fixture(scope="module")
def declared(current_hip):
    """The words of the current HIP's headers, without their comments, by library."""

    def words(library):
        headers = (current_hip.parent / "usr/include").glob(f"{library}/**/*.h*")
        text = "".join(path.read_text(errors="replace") for path in headers if "nvidia" not in str(path))
        return set(re.findall(r"\w+", re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.S)))

    hip = words("hip")
    return {"hip": hip, "hipblas": hip | words("hipblas*"), "hipcub": words("hipcub")}


@pytest.fixture(scope="module")
def perl_table(current_hip):
    script = (current_hip.parent / "usr/bin/hipify-perl").read_text()
    default = script[script.index("sub simpleSubstitutions") : script.index("sub transformKernelLaunch")]
    pairs = re.findall(r'subst\("(\w+)", "([^"]*)", "(?!include)', default)
    return {old: new for old, new in pairs if old != new}


def test_every_name_that_we_write_is_declared(declared):
    """Debian does not package the other libraries' current headers, so hipify-perl alone vouches for those."""
    elsewhere = {
        old for library, table in names.libraries().items() if library not in declared for old in table
    }
    written = {
        new for old, new in names.table().items() if old not in elsewhere and re.match("(?i)_*hip|make_", new)
    }
    assert len(written) > 1800
    # Clang defines the first, and a helper the second.
    assert written.difference(*declared.values()) - {"__HIPCC__"} == {"hipMemLocationTypeHost"}


def test_we_agree_with_hipify_perl_where_we_do_not_differ_on_purpose(perl_table, declared):
    known = set().union(*declared.values())
    ours = {
        old: names.table().get(old)
        for old in perl_table
        if not LEFT.match(old) and not names.FP8.fullmatch(old)
    }
    assert len(ours) > 4000
    assert {old for old, new in ours.items() if new and new != perl_table[old]} == set(names.DIFFERENCES)
    left = {old for old, new in ours.items() if not new}
    assert len(left) < 15 and not {perl_table[old] for old in left} & known


def test_the_baseline_is_the_real_hipify_perl(current_hipcc):
    text = "cublasSetMathMode(h, CUBLAS_OP_N); cuMemsetD32Async(p, 1, n, s); cuEventCreate(&e, 0);\n"
    expected = "hipblasSetMathMode(h, HIPBLAS_OP_N); hipMemsetD32Async(p, 1, n, s); hipEventCreateWithFlags(&e, 0);\n"
    assert hipify_perl([text]) == [expected] and rewrite(text, "a.cu").endswith(expected)


def test_porting_loads_no_torch():
    port = "from forge_lab.migration import rewrite; rewrite('cudaFree(p);', 'a.cu')"
    subprocess.run(
        [sys.executable, "-c", f"import sys; {port}; assert 'torch' not in sys.modules"], check=True
    )
