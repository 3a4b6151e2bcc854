from tests.e2e.cluster import until
from tests.fleet import asking, operator_node


async def test_a_large_pod_starts_when_the_first_eight_small_ones_have_ended(cluster):
    await cluster.create(operator_node("n"), *(asking(f"first-{n}", on="n") for n in range(8)))
    await cluster.start({"reserve_after_seconds": 1})
    await cluster.create(asking("big", 8))
    await cluster.until_metric("snugfit_reserved_nodes", 1)
    for number in range(8):
        await cluster.delete(f"first-{number}")
        await cluster.create(asking(f"next-{number}"))
        if number < 7:
            await cluster.refusal_of(f"next-{number}", "kept for a pod that has waited long")
        if number == 3:
            await cluster.restart_snugfit()
    assert await cluster.node_of("big") == "n"
    await cluster.until_metric("snugfit_reserved_nodes", 0)
    await cluster.delete("big")

    async def all_run():
        return len(await cluster.settled("next")) == 8

    await until(all_run)
