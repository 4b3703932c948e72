"""The report and the playground in Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
import pytest_asyncio
import torch
from playwright.async_api import async_playwright, expect

from tests.support import read_rows, save_model, serving, tiny_module, tiny_tokenizer, unavailable
from tokenwire.report import write_report
from tokenwire.services import embedded, render

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=60_000)

SCRIPT = "<script>ran=1</script>"
MARKUP = f'"></div>{SCRIPT}<img src=x>\x1b\u202eé'
SHOWN = {
    "report": MARKUP.replace("\x1b\u202e", r"\x1b\u202e"),
    "playground": MARKUP.replace("\x1b\u202e", r"\u001b\u202e"),
}
INSERT_A_SCRIPT = "document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'})); window.ran"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    path = shutil.which("chromium") or unavailable("chromium is not on PATH")
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """`requests` has each URL that it has asked for, and `complaints` what has broken its policy or its script."""
    async with await browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = await context.new_page()
        page.set_default_timeout(60_000)
        page.requests, page.complaints = [], []
        page.on("request", lambda request: page.requests.append(request.url))
        page.on("pageerror", lambda error: page.complaints.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and page.complaints.append(said.text))
        yield page


def taught_to_say(text, question):
    module, chat = tiny_module(), [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
    ids = tiny_tokenizer().apply_chat_template([chat], return_tensors="pt")["input_ids"]
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-3)
    for _ in range(60):
        module(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return module


async def test_report_of_a_model_that_writes_a_script_shows_it_as_text_and_loads_nothing(run, page, tmp_path):
    model = save_model(taught_to_say(MARKUP, "<b>Hi</b>"), tmp_path / "model")
    for name, prompt in (("rows", "<b>Hi</b>"), ("held-out", "<b>Ho</b>")):
        (tmp_path / f"{name}.json").write_text(json.dumps([{"prompt": prompt, "answer": MARKUP}]))
    files = f"path='{tmp_path}/rows.json', eval_path='{tmp_path}/held-out.json'"
    small = ["steps=2", "batch={prompts=1, group_size=2}", "sampling={temperature=0.4, max_tokens=80}"]
    with serving(embedded.create_app(str(model))) as url:
        env = f"env.0={{type='dataset', {files}, reward='exact'}}"
        out = await run(model, env, "algo={type='debug'}", *small, urls=[url], out="<i>run")
    assert {row["completion"]["content"] for row in read_rows(out / "samples.jsonl")} == {MARKUP}
    await page.goto(address := write_report([out]).as_uri())

    await expect(page.locator("h1")).to_have_text("<i>run finished, 2 steps")
    await expect(page.locator(".reply .said:visible")).to_have_text([SHOWN["report"]] * 4)
    await expect(page.locator(".rollout [data-role=user] .said:visible")).to_have_text(
        [re.compile("^<b>H[io]</b>$")] * 4
    )
    trained = page.locator(".sheet:visible").first.locator(".trained")
    assert "".join(await trained.all_text_contents()) == f"{SHOWN['report']}<|im_end|>"
    for title in ("Held-out score", "Training reward", "Loss", "Mismatch", "Staleness", "Seconds a step"):
        await expect(page.locator(f"figure:has(b:text-is('{title}')) svg")).to_be_visible()

    shaded = await trained.first.evaluate("token => getComputedStyle(token).background")
    await page.get_by_label("sampler's surprise").check()
    await expect(trained.first).not_to_have_css("background", shaded)
    await page.locator("#tokens").get_by_text("step 2").click()
    await expect(page.locator("#tokens .panel").first).to_be_hidden()
    await expect(page.locator("#tokens .panel").last).to_be_visible()

    assert await page.locator("script, img, .said b").count() == 0
    assert (page.requests, page.complaints) == ([address], [])
    assert await page.evaluate(INSERT_A_SCRIPT) is None


@pytest.fixture(scope="module")
def playground(qwen3):
    with serving(render.create_app(str(qwen3), "qwen3", api_key="sesame")) as url:
        yield url


async def settled(page):
    await page.wait_for_selector("body[aria-busy=false]")


async def ids_shown(page):
    await settled(page)
    return await page.locator("#tokens .token").evaluate_all("tokens => tokens.map(token => +token.dataset.id)")


async def test_playground_renders_what_is_typed_and_its_curl_gives_the_same(playground, page):
    await page.goto(playground)
    await expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    await page.get_by_label("API key").fill("sesame")
    await expect(page.locator("#tokens .loss")).to_have_text(["Paris", ".", "<|im_end|>"])

    await page.get_by_label("content").last.fill(f"It's $HOME {MARKUP} 🦩")
    await page.get_by_label("tools").fill('[{"name": "f", "parameters": {"b": 1.0, "2": 0}}]')
    await page.get_by_label("enable_thinking").select_option("false")
    ids = await ids_shown(page)
    said = "".join(await page.locator("#tokens [data-role=user]").last.locator(".content").all_text_contents())
    assert said.replace("⋯", "") == f"It's $HOME {SHOWN['playground']} 🦩"
    await page.locator("#render").get_by_role("button", name="Copy").click()
    await expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = await page.evaluate("navigator.clipboard.readText()")
    environment = {"PATH": os.environ["PATH"], "TOKENWIRE_API_KEY": "sesame"}
    reply = json.loads(subprocess.check_output(command, shell=True, env=environment))
    assert "sesame" not in command
    assert reply["token_ids"] == ids
    assert '{"b": 1.0, "2": 0}' in reply["text"]
    assert reply["text"].endswith("<think>\n\n</think>\n\n")

    for editor in ("Edit as JSON", "Edit as a form"):
        await page.get_by_role("button", name=editor).click()
        assert await ids_shown(page) == ids

    calls = '<tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call>{"name": </tool_call>'
    await page.get_by_label("completion").fill(f"{MARKUP}{calls}<|im_end|>")
    await expect(page.locator("#parsed pre")).to_have_text([SHOWN["playground"], "f({})", '{"name":'])
    await expect(page.locator("#parsed .badge")).to_have_text(["ok", "invalid_json"])

    assert await page.locator("main script, img").count() == 0
    assert all(url.startswith(playground) for url in page.requests)
    assert page.complaints == []
    assert await page.evaluate(INSERT_A_SCRIPT) is None


async def test_playground_shows_an_error_in_place_of_a_result_and_recovers(render_url, page):
    await page.goto(render_url)
    ids, error = await ids_shown(page), page.locator("#render .error")
    for tools, message in (("[{", "tools is not valid JSON"), ('[{"name": "f"}]', "chatml")):
        await page.get_by_label("tools").fill(tools)
        await expect(error).to_contain_text(message)
        await expect(page.locator("#tokens")).to_be_hidden()
    await page.get_by_label("tools").fill("")
    await page.get_by_label("completion").fill("[5, 99999]")
    await expect(page.locator("#parse .error")).to_contain_text("token_ids.1 is past the vocabulary")
    assert await ids_shown(page) == ids
    await expect(error).to_be_hidden()
