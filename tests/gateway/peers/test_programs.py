"""Real clients and a real server that are not Python's, through the gateway."""

import json
import shutil
import socket
import subprocess

import pytest

from tests.gateway.dashboard.conftest import browser  # noqa: F401 (a fixture)
from tests.support.gateway import PATIENCE, Gateway, chat_request, is_hit, wait_for
from tests.support.provider import Provider, Scripted, chat_reply

CHAT = "/v1/chat/completions"
JAVA = """
import java.net.URI;
import java.net.http.*;

public class Ask {
    public static void main(String[] given) throws Exception {
        var client = HttpClient.newHttpClient();
        var known = HttpRequest.BodyPublishers.ofString(given[1]);
        for (var body : java.util.List.of(known, known, HttpRequest.BodyPublishers.fromPublisher(known))) {
            var request = HttpRequest.newBuilder(URI.create(given[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""
FETCH = """async ([url, body]) => {
    const headers = {"content-type": "application/json", authorization: "Bearer sk-one"};
    return fetch(url, {method: "POST", headers, body}).then(reply => reply.text(), () => "blocked");
}"""


def output_of(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"needs {program} on the PATH")
    return subprocess.run(
        [program, *arguments], capture_output=True, text=True, check=True, timeout=PATIENCE
    ).stdout


@pytest.mark.parametrize(
    "flags",
    [
        ["--http2"],
        ["--http1.0"],
        ["--compressed"],
        ["-H", "Transfer-Encoding: chunked"],
        ["-H", "Expect: 100-continue"],
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_curl(gateway, upstream, flags, stream):
    body = json.dumps(chat_request("A", stream=stream))
    command = ["-sSf", "--noproxy", "*", *flags, "-H", "content-type: application/json", "-d", body]
    first, second = (output_of("curl", *command, gateway.url + CHAT) for _ in range(2))
    assert first == second and '"finish_reason": "stop"' in first
    assert [call.body.decode() for call in upstream.calls] == [body]


def test_javas_http_client_which_offers_h2c(gateway, upstream, tmp_path):
    if shutil.which("javac") is None:
        pytest.skip("needs a JDK on the PATH")
    (tmp_path / "Ask.java").write_text(JAVA)
    body = json.dumps(chat_request("A"))
    replies = output_of("java", "-XX:TieredStopAtLevel=1", tmp_path / "Ask.java", gateway.url + CHAT, body)
    assert [json.loads(line)["choices"][0]["message"]["content"] for line in replies.splitlines()] == [
        "answer 1"
    ] * 3
    assert [call.body.decode() for call in upstream.calls] == [body]


def test_a_page_can_read_a_hit_exactly_when_it_could_read_a_miss(browser, start_gateway, provider):  # noqa: F811
    with Provider() as allowed_site, Provider() as other_site, browser.new_context() as context:
        cors = {"access-control-allow-origin": allowed_site.url, "vary": "Origin"}
        preflight = Scripted(
            b"", 204, headers={**cors, "access-control-allow-headers": "authorization, content-type"}
        )
        answer = Scripted(chat_reply("for the page"), headers=cors)
        provider._usual_reply = lambda seen, _: preflight if seen.method == "OPTIONS" else answer

        def ask(site, gateway):
            page = context.new_page()
            page.goto(site.url)
            return page.evaluate(FETCH, [gateway.url + CHAT, json.dumps(chat_request("A"))])

        for _ in ("first start", "restart"):
            with start_gateway("--upstream", provider.url) as gateway:
                assert all("for the page" in ask(allowed_site, gateway) for _ in range(2))
                assert ask(other_site, gateway) == "blocked"
        assert [call.method for call in provider.calls].count("POST") == 1


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    """llama.cpp's server, with a model of random weights whose every token is a letter."""
    program = shutil.which("llama-server")
    if program is None:
        pytest.skip("needs llama-server on the PATH, as from conda-forge's llama.cpp")
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    path, width = tmp_path_factory.mktemp("llama") / "tiny.gguf", 32
    tokens = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % byte for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in {
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": width,
        "block_count": 1,
        "head_count": 1,
    }.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256)
    random = numpy.random.default_rng(0)
    output = numpy.zeros((len(tokens), width), "f")
    output[3 + ord("a") : 4 + ord("z")] = random.normal(size=(26, width))
    tensors = {"token_embd": random.normal(size=output.shape), "output": output}
    tensors |= {name: numpy.ones(width) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split():
        tensors[f"blk.0.{name}"] = random.normal(size=(width, width)) / width
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype("f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        program,
        "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-n",
        "8",
        "--chat-template",
        "chatml",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with Gateway(path.parent, "--upstream", f"http://127.0.0.1:{port}") as gateway:
                wait_for(
                    lambda: server.poll() is not None or gateway.client.get("/health").status_code == 200
                )
                yield gateway
        finally:
            server.kill()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat_request("A", max_tokens=8)),
        ("/v1/completions", {"model": "m", "prompt": "A", "max_tokens": 8}),
        ("/v1/responses", {"model": "m", "input": "A", "max_output_tokens": 8}),
        ("/v1/messages", chat_request("A", max_tokens=8)),
    ],
)
def test_llama_servers_answers_are_stored(llama_server, path, body, stream):
    asked = {**body, "stream": stream, "temperature": 0, "seed": int(stream)}
    first, second = (llama_server.post(path, asked) for _ in range(2))
    assert (first.status_code, is_hit(second), second.content) == (200, True, first.content), first.text


def test_llama_servers_native_stream_is_delivered_and_calls_follow_its_closed_connections(llama_server):
    for number in range(20):
        reply = llama_server.post("/completions", {"prompt": f"{number}", "n_predict": 4, "stream": True})
        assert json.loads(reply.text.strip().rpartition("data: ")[2])["stop"] is True
        assert llama_server.post("/tokenize", {"content": "A"}).status_code == 200
