"""A model's patches: what it is asked, what is kept, and the client for a server."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forge_lab.errors import ForgeError
from forge_lab.migration import endpoint, migrate, migrate_text
from forge_lab.migration.endpoint import Endpoint
from forge_lab.migration.repair import ModelUnavailableError, rejection_reason
from forge_lab.settings import MigrateSettings

from support import free_port

BROKEN = "__global__ void k(int* out, int n) {\n  int i = threadIdx.x;\n  out[i] = __unknown(n);\n}"


class Scripted:
    """Stands in for a model: each answer is the code that it is shown, after the next of `edits`."""

    def __init__(self, *edits):
        self.edits, self.asked = list(edits), []

    def __call__(self, instruction, text):
        self.asked.append(f"{instruction}\n{text}")
        for old, new in (self.edits.pop(0) if self.edits else {}).items():
            text = text.replace(old, new)
        return text


def test_a_header_is_patched_with_feedback_and_through_the_rules(hipcc, tree, tmp_path):
    helper = "#include <cuda_fp16.h>\n__device__ int votes(int n) { return __ballot_sync(~0u, n + sizeof(half)); }\n"
    model = Scripted(
        {"__unknown": "__unheard_of"}, {"__unheard_of": "votes", "__global__": helper + "__global__"}
    )
    source = tree({"a.cu": '#include "k.cuh"\n', "k.cuh": f"int other() {{ return 1; }}\n{BROKEN}\n"})
    report = migrate(source, tmp_path / "out", propose=model)
    assert (
        "identifier '__unknown'" in model.asked[0]
        and BROKEN in model.asked[0]
        and "other" not in model.asked[0]
    )
    assert "identifier '__unheard_of'" in model.asked[1]
    assert [file.state for file in report.files] == ["needs review"] * 2
    ported = (tmp_path / "out/k.cuh").read_text()
    assert "return forge_ballot_sync(" in ported and "<hip/hip_fp16.h>" in ported
    assert "-  out[i] = __unknown(n);" in str(report) and "+  out[i] = votes(n);" in str(report)


def test_a_store_in_place_of_a_barrier_is_refused(hipcc):
    barrier = 'asm volatile("bar.sync 1;")'
    model = Scripted({barrier: "arr[0] = 42"}, {barrier: "arr[0] = 42"})
    text = f"__global__ void k(int* arr) {{\n  arr[threadIdx.x] = 1;\n  {barrier};\n}}\n"
    [file] = migrate_text(text, propose=model, settings=MigrateSettings(repair_tries=2)).files
    assert len(model.asked) == 2 and "lost a barrier" in model.asked[1]
    assert file.state == "failed" and barrier in file.after and not file.patches


def test_with_run_a_patch_must_pass_the_programs_check(hipcc, program):
    program("g++")
    main = "\nint main() { int* a; cudaMallocManaged(&a, 4); k<<<1, 1>>>(a, 7); return *a != 3; }\n"
    model = Scripted({"__unknown": "__clz"}, {"__clz": "__popc"})
    report = migrate_text(BROKEN + main, propose=model, settings=MigrateSettings(run_programs=True))
    assert "ended with status 1" in model.asked[1] and "__popc(n)" in report.files[0].after
    assert (report.files[0].state, report.runs[0].outcome) == ("needs review", "runs")


def test_a_patch_for_code_that_compiles_is_only_suggested(hipcc):
    text = "__global__ void k(int* a) { *a = __any_sync(0xffff, *a); }\n"
    [file] = migrate_text(text, propose=Scripted({"0xffff,": "0xffffffff,"})).files
    [patch] = file.patches
    assert not patch.applied and "0xffffffff," in patch.diff and "(0xffff, *a)" in file.after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("__global__", "__device__"),
        ("void k", "void j"),
        ("out[i] = __unknown(n);", ""),
        ("out[i] = __unknown(n);", "// out[i] = __unknown(n);"),
        ("out[i] = __unknown(n);", "\n#if 0\nout[i] = __unknown(n);\n#endif\n"),
        ("out[i] = __unknown(n);", "i = out[n];"),
        ("out[i]", "out[0]"),
        ("__unknown(n)", "0"),
        ("int i", "return; int i"),
        ("__global__", "#define __unknown(n) 0\n__global__"),
        ("__global__", "__device__ int __unknown(int n) { return 0; }\n__global__"),
    ],
)
def test_a_patch_that_drops_work_is_rejected(old, new):
    assert rejection_reason(BROKEN, BROKEN.replace(old, new))


def test_a_patch_may_add_helpers_macros_and_includes():
    added = "#include <cmath>\n#define ONE 1\n__device__ int __unknown(int n) { return n + ONE; }\n"
    assert rejection_reason(BROKEN, added + BROKEN) == ""


KEY = "made-up-key-123"
ODD_REPLIES = {
    "empty": '{"choices": []}',
    "page": "<html>",
    "object": '{"choices": {"a": 1}}',
    "number": '{"choices": [{"message": {"content": 1}}]}',
    "null": "null",
    "cut": '{"choices": [{"message": {"content": "a',
    "deep": "[" * 10**5,
    "huge": json.dumps({"choices": [{"message": {"content": "a" * 2**23}}]}),
}


@pytest.fixture
def seen():
    """The path and the key of each request to `server`."""
    return []


@pytest.fixture
def server(monkeypatch, seen):
    """A mock of an OpenAI-compatible server on loopback. The model's name says how it behaves."""
    monkeypatch.delenv("FORGE_LAB_ENDPOINT_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(f"{self.path} {self.headers['Authorization']}")
            with suppress(OSError):
                self.answer(request["model"], request["messages"][-1]["content"])

        def answer(self, name, prompt):
            if name.startswith("slow"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if name == "slow body" else b"A:"))
                while not ended.wait(0.02):
                    self.wfile.write(b" ")
                return
            code = prompt.partition("\n")[2].replace("__unknown", "__popc")
            echo = seen[-1] * (name == "echo")
            answer = {
                "choices": [{"message": {"content": f"<think>```no```</think>Here:{code}\nDone.{echo}"}}]
            }
            status = int(name) if name.isdecimal() else 503 if (name, len(seen)) == ("busy", 1) else 200
            reply = answer if status == 200 else {"error": {"message": f"{'.' * 140}{seen[-1]}"}}
            body = ODD_REPLIES.get(name, json.dumps(reply)).encode()
            self.send_response(status if self.path.startswith("/v1/chat/completions") else 404)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", str(len(body) + (name == "short")))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}/v1"
        ended.set()
        mock.shutdown()


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "openai"),
        ("https://API.OpenAI.com:443/v1/", "openai"),
        ("http://api.openai.com/v1", "own"),
        ("https://api.openai.com:8443/v1", "own"),
        ("https://api.openai.com.example/v1", "own"),
        ("https://api.openai.com@other.example/v1", "own"),
        ("https://other.example/api.openai.com", "own"),
    ],
)
def test_only_openai_gets_openais_key(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("FORGE_LAB_ENDPOINT_KEY", "own")
    sent = []

    def post(client, *_):  # in place of any connection
        sent.append(client.headers["Authorization"])
        return 401, None

    monkeypatch.setattr(endpoint, "_post", post)
    with pytest.raises(ModelUnavailableError, match="OPENAI_API_KEY" if key == "openai" else "ENDPOINT_KEY"):
        Endpoint(url, "any", 60)("Fix this", BROKEN)
    assert sent == [f"Bearer {key}"]


def test_no_key_is_sent_unasked_and_no_redirect_is_followed(server, seen, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(ModelUnavailableError, match="redirect"):
        Endpoint(server, "307", 60)("Fix this", BROKEN)
    assert seen == ["/v1/chat/completions Bearer none"]


@pytest.mark.parametrize("model", ["400", "401", "404", "echo"])
def test_a_key_that_the_server_repeats_is_hidden(server, seen, monkeypatch, model):
    monkeypatch.setenv("FORGE_LAB_ENDPOINT_KEY", f"{KEY}\n")
    try:
        shown = Endpoint(f"{server}?key=made-up-too", model, 60)("Fix this", BROKEN)
    except ForgeError as error:
        shown = str(error)
    assert seen == [f"/v1/chat/completions?key=made-up-too Bearer {KEY}"]
    assert "made" not in shown and ("Bearer ***" in shown or model == "401")


def test_a_login_in_the_address_is_refused_and_not_shown():
    with pytest.raises(ForgeError, match="FORGE_LAB_ENDPOINT_KEY") as raised:
        MigrateSettings(endpoint=f"http://me:{KEY}@127.0.0.1/v1", endpoint_model="any")
    assert KEY not in str(raised.value)


def test_a_busy_server_is_asked_again(server):
    assert "__popc" in Endpoint(server, "busy", 60)("Fix this", BROKEN)


@pytest.mark.parametrize(
    "answer",
    [
        "__popc(n) /* \ud83d */",
        "__popc(n) /* \0 */",
        f"n{' ' * 10**5}",
        f"n; {'if (i) ' * 2500}__syncthreads(); __syncthreads()",
        None,
    ],
    ids=["surrogate", "nul", "huge", "deep", "exception"],
)
def test_no_answer_loses_the_port(hipcc, answer):
    report = migrate_text(BROKEN, propose=lambda _, code: code.replace("__unknown(n)", answer))
    assert report.files[0].after.endswith(BROKEN) and "model" in str(report)


def test_a_server_patches_from_the_command_line(cli, hipcc, server, tree, tmp_path):
    source = tree({"a.cu": BROKEN})
    printed = cli("migrate", source, "--out", tmp_path / "out", "--endpoint", server, "--model", "good")
    assert "+  out[i] = __popc(n);" in printed
    assert "--model NAME" in cli("migrate", source, "--out", tmp_path / "no", "--endpoint", server, status=1)


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ("401", "FORGE_LAB_ENDPOINT_KEY"),
        ("404", "model's name"),
        ("500", "See its log"),
        ("slow head", "did not answer in 0.2 s"),
        ("slow body", "did not answer in 0.2 s"),
        ("short", "broke off"),
        *((name, "not answer with a chat completion") for name in ODD_REPLIES),
    ],
)
def test_a_servers_failure_names_its_remedy(server, model, remedy):
    with pytest.raises(ModelUnavailableError, match=remedy):
        Endpoint(server, model, 0.2 if "slow" in model else 60)("Fix this", BROKEN)


def test_a_refused_prompt_does_not_end_the_questions(server):
    with pytest.raises(ForgeError, match="refused") as raised:
        Endpoint(server, "400", 60)("Fix this", BROKEN)
    assert not isinstance(raised.value, ModelUnavailableError)


def test_the_port_is_still_written_when_the_server_is_down(hipcc, server):
    report = migrate_text(BROKEN, propose=Endpoint(f"http://127.0.0.1:{free_port()}/v1", "good", 60))
    assert report.files[0].state == "failed" and "cannot be reached" in str(report)
