"""The page at /, in headless Chromium."""

import shutil

import pytest
from helpers import wait_until
from playwright.sync_api import expect, sync_playwright
from serving import StepGate, serve

from treadle.server.options import ServerOptions
from treadle.text.tokenizer import Tokenizer

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> 雪'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_conversation(tiny, page):
    faults, fetched = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    with serve(tiny, ServerOptions(api_keys=["key"]), reasoning_parser="qwen3") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("key")
        page.get_by_label("API key").blur()
        expect(page.locator("#model")).to_have_text("test")

        said = Tokenizer.load(tiny).encode(
            f"<think>{MARKUP}?</think>{MARKUP}", add_special_tokens=False
        )
        with server.scripted_output(said):
            ask(page, MARKUP)
            expect(page.locator(".note")).to_contain_text(f"{len(said) + 1} tokens")
        expect(page.locator(".answer")).to_have_text(MARKUP)
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text(f"{MARKUP}?")).to_be_visible()
        expect(page.locator("#log img, #log b")).to_have_count(0)

        with server.scripted_output([70] * 99), StepGate(server.engine.runner) as gate:
            ask(page, "Go on")
            gate.allow(5)
            expect(page.locator(".answer").last).not_to_be_empty()
            expect(page.locator("#running")).to_have_text("1")
            page.get_by_role("button", name="Stop").click()
            expect(page.locator(".note").last).to_have_text("Stopped")
            wait_until(lambda: server.metrics()["vllm:request_success_total abort"] == 1)
        expect(page.locator("#running")).to_have_text("0")
        assert len(gate.prompts[0]) > 2 * len(MARKUP)  # the earlier turn went along

        ask(page, "x" * 3000)
        expect(page.locator(".note").last).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("x" * 3000)
    assert not faults
    assert all(url.startswith(server.url) for url in fetched)
