import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from rehit.core.errors import InputError
from tests.training.conftest import documents_in


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.files.get(self.path.partition("?")[0])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        if body and self.server.has_etags:
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.end_headers()
        return body

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads, server.has_etags = {}, 0, True

    def publish(name, text):
        server.files[f"/{name}"] = json.dumps({"text": text}).encode()
        return f"http://127.0.0.1:{server.server_port}/{name}"

    server.publish = publish
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def fetch(build, tmp_path):
    return lambda *args, **options: build(*args, download_dir=str(tmp_path / "downloads"), **options)


def test_a_remote_file_is_downloaded_once_until_it_changes(server, fetch, expected, tmp_path):
    url = server.publish("a.jsonl", "one") + "?signature=hush"
    assert fetch(url).fingerprint == fetch(url, "other").fingerprint
    assert server.downloads == 1
    server.publish("a.jsonl", "two")
    assert documents_in(fetch(url).out) == expected(["two"])
    assert not [path for path in tmp_path.rglob("*.json") if "hush" in path.read_text()]


def test_no_part_of_a_password_is_shown(server, fetch):
    with pytest.raises(InputError, match=r"Cannot fetch http://127") as caught:
        fetch(f"http://me:one@hush@127.0.0.1:{server.server_port}/absent.jsonl")
    assert "hush" not in str(caught.value)


def test_size_and_time_alone_are_trusted_only_on_request(server, fetch, expected):
    server.has_etags = False
    fetch(server.publish("a.jsonl", "one"))
    url = server.publish("a.jsonl", "two")
    assert documents_in(fetch(url).out) == expected(["two"])
    assert fetch(url, trust_mtime=True).shards_built == 0
    fetch(url, "other", trust_mtime=True)
    assert server.downloads == 3


def test_downloads_keep_to_their_limit_and_evicted_ones_are_not_fetched_for_nothing(server, fetch, tmp_path):
    urls = [server.publish(f"{n}.jsonl", str(n) * size) for n, size in enumerate((400, 400, 400, 2000))]
    assert fetch(urls, max_download_size=1000).documents == 4
    assert sorted(path.read_text()[10] for path in tmp_path.glob("downloads/*.download")) == ["1", "2"]
    assert fetch(urls, max_download_size=1000).shards_built == 0
    assert server.downloads == 4


def test_a_damaged_download_is_fetched_again(server, fetch, expected, tmp_path):
    url = server.publish("a.jsonl", "one")
    fetch(url)
    next(tmp_path.glob("downloads/*.download")).write_text('{"text": "odd"}')
    assert documents_in(fetch(url, "other").out) == expected(["one"])


def test_a_copy_stands_in_during_an_outage_but_not_for_a_deleted_file(server, fetch, caplog):
    url = server.publish("a.jsonl", "one")
    first = fetch(url)
    server.files.clear()
    with pytest.raises(InputError, match=r"Cannot fetch .*a\.jsonl: .*(404|no such file)"):
        fetch(url)
    server.shutdown()
    server.server_close()
    assert fetch(url, "other").fingerprint == first.fingerprint
    assert "cannot be reached" in caplog.text


def test_patterns_on_other_file_systems(fetch, expected, tmp_path):
    root = f"memory://{tmp_path.name}"
    for name in ("b", "a"):
        with fsspec.open(f"{root}/{name}.txt", "w") as file:
            file.write(name)
    assert documents_in(fetch(f"{root}/*.txt").out) == expected(["a", "b"])
    with pytest.raises(InputError, match="Protocol not known"):
        fetch("nowhere://a.txt")
