import json
import subprocess

from tests.bench.files import write
from tests.e2e.test_commands import BENCH


def test_every_measure_runs_on_a_small_cluster(tmp_path):
    nodes = "sn,cpu_milli,memory_mib,gpu,model\n" + "".join(
        f"n{n},64000,99999,8,T4\n" for n in range(20)
    )
    sizes = ["--rounds", "1", "--burst", "20", "--startup-nodes", "20"]
    # A set-up starts two control planes. Those left out differ from `snugfit` by one config key.
    setups = ["--setup", "snugfit", "--setup", "idle_extender"]
    command = [BENCH, "speed", *write(tmp_path, nodes), *sizes, *setups, "--json"]
    found = json.loads(subprocess.check_output(command))
    assert found["throughput"]["pods_per_second"].keys() == {"stock", "snugfit", "idle_extender"}
    assert found["throughput"]["to_stock"] > 0
    assert found["latency"]["p99_to_echo"] >= found["latency"]["median_to_echo"]
    assert found["startup"]["objects"] == 620
