"""`deletion-costs` on dumps. tests/e2e has it under the real ReplicaSet controller."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extender.objects.deletion_cost import COST, OWN_COST
from policies.planning.deletion_costs import LIMIT, changed_costs
from policies.planning.scale_down import Replica, ReplicaSet, removal_order
from tests.extender.test_cli import snugfit
from tests.fleet import asking, counted_node, operator_node, replica
from tests.gangs import annotated
from tests.manifests import owned, pod, snapshot_file, store_of


def web(nodes, owner="web", **spec):
    return [replica(asking(f"{owner}-{n}", on=name, **spec), owner) for n, name in enumerate(nodes)]


@pytest.fixture
def run(tmp_path):
    def report(objects, *words, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        where = (
            "--snapshot",
            snapshot_file(tmp_path, *objects),
            "--config",
            tmp_path / "config.json",
        )
        result = snugfit("deletion-costs", *where, *words)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in words else result.stdout

    return report


def order(report):
    return "".join(write["node"] for write in sorted(report["writes"], key=lambda w: w["cost"]))


MARK = {"key": "DeletionCandidateOfClusterAutoscaler", "effect": "PreferNoSchedule"}


@pytest.mark.parametrize(
    ("changed", "others", "config", "expected"),
    [
        ({}, [], {}, "abbcccbc"),
        ({}, [], {"spread_replicas": "never"}, "abbbcccc"),
        ({}, [], {"spread_replicas": "always"}, "cbcbcabc"),
        ({}, [owned(pod("agent", on="a"), "DaemonSet")], {}, "abbcccbc"),
        ({}, [pod("notebook", on="a")], {}, "bbbcccca"),
        ({}, web("a", "lone"), {}, "bbbcccca"),
        ({"c": {"taints": [MARK]}}, [], {}, "ccccbbab"),
        ({"a": {"gpus": 1}}, [], {}, "bbbcccca"),
        ({"c": {"product": "H100"}}, [], {"prices": {"H100": 10, "A100": 2}}, "ccccbbab"),
    ],
    ids=["least used", "never", "always", "daemon", "bare", "lone", "marked", "small", "dear"],
)
def test_nodes_drain_in_order(run, changed, others, config, expected):
    nodes = [operator_node(name, **changed.get(name, {})) for name in "abc"]
    assert order(run([*nodes, *web("abbbcccc"), *others], "--json", **config)) == expected


def test_it_says_what_a_scale_down_would_free(run):
    objects = [*map(operator_node, "abc"), *web("aabbbcccc"), *web("acc", "api")]
    printed = " ".join(run(objects, prices={"A100": 2}).split())
    assert "Of 12 replicas in 2 ReplicaSets, 12 need a new deletion cost." in printed
    assert "3 of 8 16.00 ReplicaSet default/web goes from 9 to" in printed
    assert "c 6 of 8" not in printed


def test_only_replica_sets_of_the_chosen_schedulers_on_gpu_nodes_get_costs(run):
    cpu = [replica(pod(f"cpu-{name}", on=name), "cpu") for name in "xy"]
    stateful = [replica(asking(f"db-{name}", on=name), "db", "StatefulSet") for name in "ab"]
    objects = [
        *map(operator_node, "ab"),
        *(counted_node(name, {}) for name in "xy"),
        *cpu,
        *stateful,
    ]
    objects += [*web("ab"), *web("ab", "stock", schedulerName="default-scheduler")]

    def owners(*words, **config):
        writes = run(objects, "--json", *words, **config)["writes"]
        return {write["pod"].removeprefix("default/").partition("-")[0] for write in writes}

    assert (owners(), owners("--scheduler=default-scheduler")) == ({"web"}, {"stock"})
    assert owners(pack_cpu_nodes=True) == {"web", "cpu"}
    assert "No ReplicaSet has a pod of other" in run(objects, "--scheduler=other")


@pytest.mark.parametrize(
    "theirs", [{COST: "100"}, {COST: "0"}, {COST: "junk"}, {COST: "100", OWN_COST: "5"}]
)
def test_someone_elses_cost_is_left_alone(run, theirs):
    pods = web("aabb")
    annotated(pods[0], theirs)
    report = run([*map(operator_node, "ab"), *pods], "--json")
    assert report["set_by_others"] == ["default/web-0"]
    assert len(report["writes"]) == 3
    assert theirs[COST] != "100" or all(write["cost"] < 100 for write in report["writes"])


@pytest.mark.parametrize(
    "words", [["--watch", "--remove"], ["--ops-listen=:1"], ["--apply", "--snapshot=x"]]
)
def test_flags_that_do_not_go_together_are_refused(words):
    assert snugfit("deletion-costs", *words).exit_code == 2


costs = st.none() | st.integers(-3, 12) | st.integers(-2 * LIMIT, 2 * LIMIT)


@given(
    st.lists(st.lists(costs, min_size=1, max_size=3), min_size=2, max_size=12),
    st.lists(costs, max_size=2),
)
def test_the_costs_follow_the_order_and_then_stand(present, foreign):
    groups = [
        [Replica(f"{n}-{i}", "", True, c) for i, c in enumerate(own)]
        for n, own in enumerate(present)
    ]
    foreign = [cost for cost in foreign if cost]
    written = changed_costs(groups, foreign)
    after = [
        [one._replace(cost=written.get(one.key, one.cost)) for one in group] for group in groups
    ]
    ranges = [(min(one.cost for one in group), max(one.cost for one in group)) for group in after]
    assert all(abs(cost) < LIMIT for pair in ranges for cost in pair)
    assert all(ranges[-1][1] < cost if cost > 0 else ranges[0][0] > cost for cost in foreign)
    roomy = not any(-20 < cost < 0 for cost in foreign)
    assert all(a[1] < b[0] if roomy else a[1] <= b[0] for a, b in pairwise(ranges))
    assert changed_costs(after, foreign) == {}


def test_a_node_that_changes_its_place_costs_only_its_own_writes():
    groups = [[Replica(f"{n}-{i}", "", True, 1000 * n) for i in range(4)] for n in range(1, 50)]
    groups.insert(3, groups.pop(40))
    assert changed_costs(groups).keys() == {one.key for one in groups[3]}


def test_many_insertions_at_one_place_stay_cheap():
    groups, writes = [[Replica(str(n), "")] for n in range(200)], 0
    for number in range(400):
        written = changed_costs(groups)
        groups = [[one._replace(cost=written.get(one.key, one.cost))] for (one,) in groups]
        groups.insert(100, [Replica(f"new-{number}", "")])
        writes += len(written) * bool(number)
    assert writes < 400 * 12


@given(
    st.lists(st.integers(0, 5), min_size=2, max_size=30),
    st.integers(1, 3),
    st.permutations(range(6)),
)
def test_no_scale_down_widens_a_required_spread_or_leaves_one_node(on, skew, places):
    objects = [operator_node(str(n), labels={"zone": str(n % 3)}) for n in range(6)]
    nodes, replicas = (
        store_of(*objects).cluster.nodes,
        [Replica(f"p{i}", str(n)) for i, n in enumerate(on)],
    )
    groups = removal_order(
        ReplicaSet(replicas, [("zone", skew)]), dict(zip(nodes, places, strict=True)), nodes
    )
    left = [one for group in groups for one in group]
    assert sorted(left) == sorted(replicas)

    def skew_of(some):
        counts = Counter(int(one.node) % 3 for one in some)
        return max(counts.values()) - min(counts[int(one.node) % 3] for one in replicas)

    for start in range(1, len(left) - 1):
        assert skew_of(left[start:]) <= max(skew, skew_of(left[start - 1 :]))
        assert len({one.node for one in left[start:]}) >= min(len(set(on)), 2)
