import json

import pytest

from tests.bench.files import PODS, bench, write
from tests.manifests import node, pod, share, snapshot_file


@pytest.mark.slow
def test_compare_writes_its_report_and_resumes(tmp_path):
    out = tmp_path / "out"
    (marked := tmp_path / "<b>x.csv").write_text(PODS)
    words = ["compare", *write(tmp_path), marked, "--seeds", "1-2", "--out", out]
    words += ["--policy", "snug", "--policy", "random"]
    assert "| random |" in bench(*words).output
    runs = json.loads((out / "results.json").read_text())["runs"]
    assert len(runs) == 8
    page = (out / "report.html").read_text()
    assert page.count("<svg") == 3
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page

    cut, *kept = sorted((out / "runs").iterdir())
    times = [path.stat().st_mtime_ns for path in kept]
    cut.write_text('{"interrupted')
    bench(*words)
    assert [path.stat().st_mtime_ns for path in kept] == times
    assert json.loads(cut.read_text())["violations"] == []


def test_a_kubectl_dump_replays(tmp_path):
    daemon = pod("agent", on="a", cpu=30)
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet"}]
    dump = snapshot_file(
        tmp_path,
        node("a", gpus=1),
        node("b", resources={"nvidia.com/gpu": 3}),
        daemon,
        pod("running", share(500, index=0), on="a"),
        pod("no-cpu-left", share(500), cpu=2),
        pod("whole", limits={"nvidia.com/gpu": 2}),
    )
    for files in (["--snapshot", dump], ["--nodes", dump, "--pods", dump]):
        summary = json.loads(bench("replay", *files, "--in-order", "--json").stdout)
        assert (summary["allocated_pct"], summary["refused"], summary["violations"]) == (
            62.5,
            1,
            [],
        )


def test_analyses_during_and_after_a_replay(tmp_path):
    words = ["--in-order", "--analyze-every", 70, "--inflate", 200, "--json"]
    summary = json.loads(bench("replay", *write(tmp_path), *words).stdout)
    *during, after, inflated = summary["analyses"]
    assert [a["allocation"]["arrived_milli"] for a in during] == [4600, 8600]
    assert (after["tag"], inflated["tag"]) == ("InitSchedule", "ScheduleInflation")
    assert inflated["allocation"]["used_milli"] > after["allocation"]["used_milli"]
