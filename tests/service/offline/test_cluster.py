import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import vitforge
from tests.support.jobs import assert_same_rows, many_images, read_rows
from tests.support.serving import eventually

# In a process of its own, since Ray reads its settings on being imported.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(monkeypatch):
    pytest.importorskip("ray.data")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on the loopback address
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as nodes:
        yield nodes.stdout.readline().strip(), psutil.Process(nodes.pid)


def actor_at_work(nodes):
    """One of this cluster's workers that has opened the engine, and is inside a block."""
    for process in nodes.children(recursive=True):
        try:
            title = " ".join(process.cmdline())
            in_block = "MapWorker" in title and ".submit" in title
            if in_block and any("onnxruntime" in each.path for each in process.memory_maps()):
                return process
        except psutil.Error:
            continue
    return None


def test_two_nodes_with_a_worker_killed(cluster, named_original, images, tmp_path):
    (address, nodes), folder = cluster, many_images(images, tmp_path / "many", 3000)
    vitforge.predict(named_original, folder, tmp_path / "calm.jsonl")
    vitforge.predict(named_original, folder / "0.png", output := tmp_path / "ray.jsonl")
    command = ["-m", "vitforge", "predict", named_original, folder, "-o", output, "--ray", address]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as job:
        try:
            eventually(lambda: actor_at_work(nodes), 120).kill()
            said = job.communicate(timeout=240)[1]
        finally:
            job.kill()
    assert job.returncode == 2 and "on 2 Ray actors" in said, said  # 2: there are bad images
    assert_same_rows(read_rows(output), read_rows(tmp_path / "calm.jsonl"))
