"""Programs that were written against a release keep working."""

import inspect
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from policies.aliases import ALIASES
from tests.extender.scheduling import free_milli
from tests.manifests import node, pod, share, store_of

LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()
RELEASED = {words[0]: words[1:] for words in map(str.split, LINES) if words[0] != "#"}


def has_member(owner, name):
    """An attribute of instances shows only in the class's source."""
    declared = rf"self\.{name}\b|^    {name}:"
    return hasattr(owner, name) or re.search(declared, inspect.getsource(owner), re.M)


def test_every_released_name_is_there_and_takes_its_arguments():
    renamed = {old.rpartition(".")[2]: new for old, new in ALIASES.items() if ":" in old}
    for path, names in RELEASED.items():
        module = import_module(path)
        for entry in names:
            name, callable_, arguments = entry.rstrip(")").partition("(")
            outer, _, member = name.partition(".")
            found = getattr(module, outer)
            assert not member or has_member(found, member), f"{path}.{name}"
            if callable_ and member not in renamed:
                found = getattr(found, member) if member else found
                now = list(inspect.signature(getattr(found, "py_func", found)).parameters.values())
                now = [p for p in now if p.name != "self" and not p.name.startswith("_")]
                then = [word for word in arguments.split(",") if word]
                for old, parameter in zip(then, now[: len(then)], strict=True):
                    assert parameter.name in (old, renamed.get(old)), f"{path}.{name}"
                for added in now[len(then) :]:
                    starred = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
                    assert starred or added.default is not added.empty, f"{path}.{name}"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["extender.server.verbs", "policies.defrag.board"])
def test_an_old_path_can_be_the_first_import(path):
    same = f"import {path} as old, {ALIASES[path]} as new; assert old is new"
    subprocess.run([sys.executable, "-P", "-c", same], check=True)


def test_renamed_fields_take_and_give_their_old_names():
    from policies.demand import GpuDemand, ZoneDemand
    from policies.node import Offer

    gpu = GpuDemand(pool="a", requests=())
    assert (gpu.pool, replace(gpu, pool="b").resource) == ("a", "b")
    assert ZoneDemand(binding=True).numa_binding
    assert Offer(pool="a", model="")._replace(pool="b").pool == "b"


def test_retired_what_ifs_still_act_on_the_cluster_itself():
    from policies.departure import without

    nominated = pod("next", share(300)) | {"status": {"nominatedNodeName": "n"}}
    store = store_of(node("n", gpus=1), pod("a", share(600, index=0), on="n"), nominated)
    with without(store.cluster, "n", ["a"]):
        assert free_milli(store) == [1000]
    with store.ledger.reservations.kept_from(None):
        assert free_milli(store) == [100]
    assert free_milli(store) == [400]
    assert store.ledger.learning
    assert store.ledger.census.queued("snugfit") == 1
