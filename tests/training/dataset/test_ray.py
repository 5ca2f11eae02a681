import subprocess
import sys
import tempfile

from rehit.training.dataset.workers import private_cluster_environment
from tests.training.conftest import sentences, write_jsonl
from tests.training.dataset.test_chat import CHAT, CHAT_TEMPLATE

# Starts a cluster, and runs the command against its address from another process.
ON_A_CLUSTER = """
import subprocess, sys, ray
small = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 << 20}
cluster = ray.init("local", _temp_dir=sys.argv[1], **small)
address = cluster.address_info["gcs_address"]
assert address.startswith("127.0.0.1:"), address
command = "import rehit.cli.main as cli, rehit.training.dataset.build as b; del b.thread_workers; cli.main()"
sys.exit(subprocess.run([sys.executable, "-c", command, *sys.argv[2:], "--ray", address]).returncode)
"""


def test_a_build_on_ray_is_identical_to_a_local_one(tokenizer_file, tmp_path):
    from rehit.cli.main import main

    write_jsonl(tmp_path / "a.jsonl", sentences(12_000))
    write_jsonl(tmp_path / "b.jsonl", [CHAT, "the cache"])
    (tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    command = (
        f"dataset build {tmp_path}/*.jsonl --tokenizer {tokenizer_file} --chat-template {tmp_path}/chat.jinja"
    )
    main([*command.split(), "--out", str(tmp_path / "local")])
    # Ray's sockets need a shorter path than pytest's.
    with private_cluster_environment(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        on_ray = [sys.executable, "-c", ON_A_CLUSTER, short, *command.split(), "--out", tmp_path / "ray"]
        subprocess.run(on_ray, check=True)

    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    assert len(contents(tmp_path / "local")) >= 5
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")
