"""Gangs under the real scheduler."""

from tests.fleet import asking, operator_node


def member(gang, number, size=4, count=8, **spec):
    raw = asking(f"{gang}-{number}", count, **spec)
    raw["metadata"]["labels"] = {"snugfit.io/gang": gang}
    raw["metadata"]["annotations"]["snugfit.io/gang-size"] = str(size)
    return raw


async def test_two_gangs_created_in_turns_run_one_after_the_other(cluster):
    await cluster.create(*(operator_node(f"n{number}") for number in range(6)))
    await cluster.start()
    for number in range(4):
        for gang in "ab":
            await cluster.create(member(gang, number))
    assert len({await cluster.node_of(f"a-{number}") for number in range(4)}) == 4
    assert await cluster.settled("b") == []
    assert await cluster.metric("snugfit_holds") == 0
    for number in range(4):
        await cluster.delete(f"a-{number}")
    assert len({await cluster.node_of(f"b-{number}") for number in range(4)}) == 4
