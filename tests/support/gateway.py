"""Runs the real `rehit serve` and the other commands, as a user would."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2

ADMIN_TOKEN = "admin-token-for-tests"
REHIT = (sys.executable, "-m", "rehit")
PATIENCE = 120  # seconds; a wait ends as soon as its condition holds


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def environment(folder, extra=None):
    """Nothing of the developer's own settings or cache reaches the command. None unsets a variable."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("REHIT_")}
    home = inherited.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    own = {"XDG_CACHE_HOME": str(Path(folder) / "user-cache"), "REHIT_ADMIN_TOKEN": ADMIN_TOKEN}
    merged = {"HF_HOME": f"{home}/huggingface", **inherited, **own, **(extra or {})}
    return {name: value for name, value in merged.items() if value is not None}


def rehit(folder, *arguments, env=None, stdin=None, command=REHIT):
    """Runs a command in `folder`."""
    command = [*command, *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=folder,
        env=environment(folder, env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )


def cache_status(response):
    """Our member of Cache-Status as a dict; a parameter without a value is True."""
    member = response.headers["cache-status"].rpartition("rehit; ")[2]
    return {
        name: value.strip('"') or True for name, _, value in (p.partition("=") for p in member.split("; "))
    }


def is_hit(response):
    return "hit" in cache_status(response)


def chat_request(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def text_of(response):
    """The first choice of a chat reply, plain or streamed."""
    if "event-stream" not in response.headers["content-type"]:
        return response.json()["choices"][0]["message"]["content"]
    chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)]
    return "".join(
        choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"][:1]
    )


class Gateway:
    """`rehit serve` on a free port, working in `folder`, with `folder/store` unless `--store` is given."""

    def __init__(self, folder, *arguments, config=None, env=None, command=REHIT):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store = self.folder / "store"
        if config is not None:
            (self.folder / "rehit.toml").write_text(config)
        self._log = self.folder / f"gateway-{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", "--store", self.store, *map(str, arguments)],
                cwd=self.folder,
                env=environment(self.folder, env),
                stdout=log,
                stderr=log,
            )
        try:
            self.url = wait_for(self._announced_url, 600)
        except BaseException:
            self.process.kill()
            raise
        self.client = httpx2.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False, limits=httpx2.Limits()
        )

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on (http://[^\s\"]+)[\n\"]", self.log)
        return found and found[1].replace("0.0.0.0", "127.0.0.1")

    @property
    def log(self):
        return self._log.read_text()

    def post(self, path, body, headers=None, key="sk-one"):
        credential = {"authorization": f"Bearer {key}"} if key else {}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **credential, **(headers or {})}
        return self.client.post(path, content=content, headers=headers)

    def ask(self, text, headers=None, key="sk-one", **fields):
        return self.post("/v1/chat/completions", chat_request(text, **fields), headers, key)

    def admin(self, route, body=None):
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}"}
        return self.client.request(
            "GET" if body is None else "POST", f"/rehit/{route}", json=body, headers=headers
        )

    def stats(self):
        return self.admin("api/stats").json()

    def purge(self, **filters):
        return self.admin("api/purge", filters).json()["purged"]

    def stop(self, how=signal.SIGTERM):
        self.client.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
