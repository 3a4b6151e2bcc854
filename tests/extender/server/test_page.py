import pytest
from playwright.async_api import async_playwright, expect

from tests.manifests import INDEX, node, pod, share, update, with_uid
from tests.programs import installed

MARKUP = "<img src=x onerror=alert(1)>"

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

    async def open_page(client):
        origin = str(client.make_url("/"))
        page.on("request", lambda r: r.url.startswith(origin) or faults.append(r.url))
        page.on("request", lambda r: r.method == "GET" or faults.append(r.method))
        await page.goto(origin)
        return page

    yield open_page
    await page.close()
    assert faults == []


async def test_the_map_the_filter_and_tenants_at_1213_nodes(serve, visit):
    nodes = [node(f"n{n}", gpus=8, model="T4" if n % 100 else "A100") for n in range(1213)]
    client = await serve(*nodes, pod("tenant", share(700, index=3), on="n700"))
    page = await visit(client)
    shown = page.locator("#map button:visible")
    await expect(shown).to_have_count(1213)
    await expect(page.locator("#legend")).to_contain_text("0.7 used")
    await expect(page.locator("#legend")).to_contain_text("0.3 stranded")
    await page.fill("#filter", "a100")
    await expect(shown).to_have_count(13)
    await page.check("#wasteful")
    await expect(shown).to_have_text(["n700"])
    await expect(shown.locator(".wasted")).to_have_count(1)
    await shown.click()
    await expect(page.locator("#node")).to_contain_text("default/tenant")

    update(client.service.store, pod("small", share(300, index=3), on="n700"))
    await expect(page.locator("#node")).to_contain_text("default/small")
    await expect(shown).to_have_count(0)


async def test_markup_in_an_annotation_stays_text(serve, visit):
    stray = pod("stray", share(100) | {INDEX: MARKUP}, on="n")
    client = await serve(node("n", gpus=1, model=MARKUP), node("ok", gpus=1), stray)
    for raw in (pod("bad", share(100, model=MARKUP + "!")), pod("good", share(100))):
        await client.post("/filter", json={"Pod": with_uid(raw), "NodeNames": ["n", "ok"]})
    page = await visit(client)
    await page.click("#map button.troubled")
    await expect(page.locator("#node .problem")).to_contain_text(MARKUP)
    await expect(page.locator("#decisions li")).to_contain_text(["good held on ok, GPU 0", MARKUP])
    assert await page.locator("img").count() == 0


async def test_it_says_when_snugfit_is_not_ready(serve, visit):
    page = await visit(await serve(ready=False))
    await expect(page.get_by_role("alert")).to_contain_text("have not been listed yet")
