"""Checks the chat page at / in headless Chromium."""

import shutil

import pytest
from helpers import wait_until
from playwright.sync_api import expect, sync_playwright
from serving import StepGate, serve

from treadle.server.options import ServerOptions
from treadle.text.tokenizer import Tokenizer

HTML_TEXT = '<img src=x onerror="document.title=1"><b>bold</b> 雪'
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
HANG_MS = 300_000  # timeouts only end a hang


@pytest.fixture
def page():
    """Open an empty page in Chromium, or skip the test without that browser."""
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    expect.set_options(timeout=HANG_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=OFFLINE_FLAGS, timeout=HANG_MS
        )
        page = browser.new_page()
        page.set_default_timeout(HANG_MS)
        yield page


def ask(page, text):
    """Type a message into the page, and send it."""
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_the_page_chats_stops_and_shows_errors_without_rendering_html(tiny, page):
    page_errors, fetched_urls = [], []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("request", lambda request: fetched_urls.append(request.url))
    with serve(tiny, ServerOptions(api_keys=["key"]), reasoning_parser="qwen3") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("key")
        page.get_by_label("API key").blur()
        expect(page.locator("#model")).to_have_text("test")

        script = Tokenizer.load(tiny).encode(
            f"<think>{HTML_TEXT}?</think>{HTML_TEXT}", add_special_tokens=False
        )
        with server.scripted_output(script):
            ask(page, HTML_TEXT)
            expect(page.locator(".note")).to_contain_text(f"{len(script) + 1} tokens")
        expect(page.locator(".answer")).to_have_text(HTML_TEXT)
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text(f"{HTML_TEXT}?")).to_be_visible()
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
        assert len(gate.prompts[0]) > 2 * len(HTML_TEXT)  # the earlier turn went along

        ask(page, "x" * 3000)
        expect(page.locator(".note").last).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("x" * 3000)
    assert not page_errors
    assert all(url.startswith(server.url) for url in fetched_urls)
