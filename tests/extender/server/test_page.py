import os
import re
import signal
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from bench.plane.control_plane import control_plane
from extender.reports.status import status
from tests import dra
from tests.e2e.cluster import Cluster
from tests.fleet import asking, mig_node, operator_node, replica
from tests.gangs import gang
from tests.manifests import (
    INDEX,
    gpu_mem,
    gpushare_node,
    kept_for,
    node,
    pod,
    share,
    store_of,
    update,
    with_uid,
)
from tests.programs import installed

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 390, "height": 760}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=installed("chromium"))


@pytest.fixture
async def visit(browser):
    page, faults = await browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    expect.set_options(timeout=30_000)

    async def open_page(server, address=""):
        origin = server if isinstance(server, str) else str(server.make_url("/"))
        page.on("request", lambda r: r.url.startswith(origin) or faults.append(r.url))
        page.on("request", lambda r: r.method == "GET" or faults.append(r.method))
        await page.goto(origin + address)
        return page

    yield open_page
    await page.close()
    assert faults == []


async def picture(page, name):
    """Saves a screenshot if SNUGFIT_SCREENSHOTS names a folder."""
    if folder := os.environ.get("SNUGFIT_SCREENSHOTS"):
        await page.screenshot(path=Path(folder) / f"{name}.png")


def aws(number):
    return f"ip-10-0-1-{number}.us-west-2.compute.internal"


async def test_a_standby_explains_a_waiting_pod_and_a_stall_is_flagged_on_a_phone(visit):
    async with control_plane() as plane:
        cluster = Cluster(plane)
        tenants = [replica(asking(f"web-{n}", nodeName=aws(17 + n % 2))) for n in range(6)]
        nodes = [operator_node(aws(n), gpus=4) for n in (17, 18)]
        await cluster.create(*nodes, *tenants, asking("big", 2))
        await cluster.start(scheduler=False)  # No scheduler calls a standby.
        page = await visit(f"{cluster.snugfit.url}/")
        await expect(page.locator("#decisions")).to_contain_text("Only the replica that leads")
        await expect(page.locator("#waiting")).to_contain_text("No node fits")
        await page.click("#waiting >> text=default/big")
        detail = page.locator("#detail")
        await expect(detail).to_contain_text("As of", timeout=90_000)
        await picture(page, "pod")
        await expect(detail).to_contain_text("It fits 0 of 2 nodes")
        await expect(detail.locator("tr")).to_have_text(["MoveFromTo", re.compile("^default/web-")])

        await page.set_viewport_size(PHONE | {"height": 400})
        assert await page.evaluate("scrollTo(0, document.body.scrollHeight), scrollY") > 100
        await expect(page.get_by_role("alert")).to_be_hidden()
        os.kill(cluster.snugfit.pid, signal.SIGSTOP)
        try:
            await expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1, timeout=10_000)
            await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"updated at \d+:"))
            await picture(page, "stalled")
        finally:
            os.kill(cluster.snugfit.pid, signal.SIGCONT)
        await expect(page.get_by_role("alert")).to_be_hidden()


async def test_all_that_wait_are_listed_and_found_and_deleted_ones_go(serve, visit):
    pods = [asking(f"job-{n:03}", 2) for n in range(260)]
    client = await serve(operator_node("n", gpus=4), asking("t", 3, nodeName="n"), *pods)
    await client.post("/filter", json={"Pod": pods[259], "NodeNames": ["n"]})
    page = await visit(client)
    await page.click("#waiting >> text=Show 160 more")
    await expect(page.locator("#waiting a")).to_have_count(260)
    await page.fill("#search", "job-259")
    await expect(page.locator("#waiting a")).to_have_text(["default/job-259"])
    await expect(page.locator("#decisions")).to_contain_text("job-259 refused")

    client.service.store.ledger.forget("job-259")
    await expect(page.locator("#waiting-count")).to_contain_text("0 of 259 pods")
    await expect(page.locator("#decisions")).not_to_contain_text("job-259")


async def test_the_worst_of_1213_nodes_comes_first_with_how_much_and_why(serve, visit):
    nodes = [node(f"n{n}", gpus=8, model="T4" if n % 100 else "A100") for n in range(1213)]
    hog = pod("hog", share(1000, index=0), on="n341", cpu=32)
    client = await serve(*nodes, hog, pod("tenant", share(700, index=3), on="n700"))
    page = await visit(client)
    tiles = page.locator(".tile")
    await expect(tiles.first).to_have_text(re.compile("^n341.*7 GPU stranded.*too little CPU"))
    await expect(page.locator("#map h3")).to_contain_text(["T4 1,200 nodes", "A100 13 nodes"])
    await picture(page, "large")
    await page.fill("#filter", "a100")
    await expect(tiles).to_have_count(13)
    await page.check("#wasteful")
    await expect(tiles.locator(".name")).to_have_text(["n700"])
    await expect(tiles).to_contain_text("no usual pod fits what is left")
    await expect(tiles.locator(".wasted")).to_have_count(1)
    await tiles.click()
    await expect(page.locator("#detail")).to_contain_text("default/tenant")


async def test_the_place_the_selection_and_the_open_node_are_kept(serve, visit):
    nodes = [operator_node(f"n{n}", product=f"model-{n % 9}") for n in range(90)]
    client = await serve(*nodes, *(asking(f"job-{n}", 16) for n in range(40)))
    page = await visit(client)
    await page.click("[data-key=n44]")
    await expect(page.locator("#detail")).to_contain_text("Pool model-8")
    await page.locator("#waiting").evaluate("list => list.scrollTop = 300")
    await (
        page.locator("#waiting li div").nth(9).evaluate("e => getSelection().selectAllChildren(e)")
    )
    selected = await page.evaluate("getSelection().toString()")

    async def place():
        top = (await page.locator("[data-key=n44]").bounding_box())["y"]
        return round(top), await page.locator("#waiting").evaluate("list => list.scrollTop")

    before = await place()
    update(client.service.store, asking("a-newcomer", 16))
    await expect(page.locator("#waiting-count")).to_contain_text("41 pods")
    assert await page.evaluate("getSelection().toString()") == selected != ""
    assert await place() == before
    await page.reload()
    await expect(page.locator("#detail")).to_contain_text("Pool model-8")
    assert page.url.endswith("#node=n44")
    assert await place() == before


async def test_the_page_the_metrics_and_status_forget_deleted_pods_alike(serve, visit):
    lasting = [node("n", gpus=2), *(pod(f"t{n}", share(600, index=n), on="n") for n in (0, 1))]
    client = await serve(*lasting, pod("a", share(100)), pod("b", share(100)))
    page = await visit(client)
    await expect(page.locator("#usable")).to_have_text("0.8")
    for uid in "ab":
        client.service.store.ledger.forget(uid)
    gpus = status(store_of(*lasting))["totals"]["models"]["V100"]
    assert (gpus["usable"], gpus["stranded"]) == (0, 0.8)
    await expect(page.locator("#usable")).to_have_text("0")
    await expect(page.locator("#stranded")).to_have_text("0.8")
    metrics = await (await client.get("/metrics")).text()
    assert 'snugfit_gpus_usable{model="V100"} 0.0' in metrics


async def test_names_units_gangs_reservations_and_every_kind_of_device(serve, visit):
    gke = [f"gke-research-cluster-pool-5f3a9c1e-{end}" for end in ("x1z9", "k2m4")]
    old = kept_for(asking("starved", 8), aws(17), 1200)
    client = await serve(
        *(operator_node(aws(n)) for n in (17, 18)),
        *(operator_node(name, 2, "L4", replicas=2) for name in gke),
        mig_node("mig", "mixed", {"1g.5gb": 7}),
        gpushare_node("shared", devices=1, each=16),
        *(node("claimed"), dra.device_class(), dra.resource_slice("claimed", [dra.gpu(0)])),
        pod("most", {"ALIYUN_COM_GPU_MEM_IDX": "0"}, on="shared", limits=gpu_mem(12)),
        asking("slice", nodeName=gke[0]),
        *(asking(f"busy-{n}", 3, nodeName=aws(n)) for n in (17, 18)),
        *gang("train", 4),
        old,
    )
    store = client.service.store
    store.kept.trust(store.indexes.counts.unbound.values())
    page = await visit(client, "#node=shared")
    detail = page.locator("#detail")
    await expect(detail).to_contain_text("0.25 GPU, 4 of 16 GiB")
    names = set(await page.locator(".tile .name").all_inner_texts())
    assert names >= {"ip-10-0-1-17", "ip-10-0-1-18", "…-x1z9", "…-k2m4"}
    await expect(page.locator("#gangs")).to_contain_text("0 of 4 members fit")
    await expect(page.locator("#reservations")).to_contain_text(f"{aws(17)}default/starved20m")
    await picture(page, "kinds")
    await page.set_viewport_size(PHONE)
    await picture(page, "phone")
    for name, tag, words in [
        (aws(17), "reserved", "Reserved for default/starved"),
        ("mig", "MIG", "nvidia.com/mig-1g.5gb7 of 7"),
        ("claimed", "DRA", "NVIDIA-A100, DRA1 GPU"),
        (gke[0], "time-sliced", "3 of 4 replicas, on 2 cards"),
    ]:
        await page.click("text=Close")
        await page.click(f"[data-key='{name}'] .tags:text-is('{tag}')")
        await expect(detail).to_contain_text(words)
        await expect(detail.locator("h2")).to_be_in_viewport()
        assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    await picture(page, "phone-node")


async def test_markup_in_an_annotation_stays_text(serve, visit):
    stray = pod("stray", share(100) | {INDEX: MARKUP}, on="n")
    asked = [pod("bad", share(100, model=MARKUP + "!")), pod("good", share(100))]
    client = await serve(node("n", gpus=1, model=MARKUP), node("ok", gpus=1), stray, *asked)
    for raw in asked:
        await client.post("/filter", json={"Pod": with_uid(raw), "NodeNames": ["n", "ok"]})
    page = await visit(client)
    await page.click(".tile.troubled")
    await expect(page.locator("#detail .problem")).to_contain_text(MARKUP)
    await expect(page.locator("#waiting")).to_contain_text(MARKUP)
    await expect(page.locator("#decisions li")).to_contain_text(["good held on ok, GPU 0", MARKUP])
    assert await page.locator("img").count() == 0


async def test_it_says_when_snugfit_is_not_ready(serve, visit):
    page = await visit(await serve(ready=False))
    await expect(page.get_by_role("alert")).to_contain_text("have not been listed yet")
