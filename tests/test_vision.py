"""Compares Qwen2.5-VL with transformers, and tests how requests' images are read."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO

import numpy as np
import openai
import pytest
import torch
import transformers
from helpers import PADDED, held_calls, wait_until
from PIL import Image, ImageOps
from serving import launch, serve
from test_scheduler import drain
from tiny_models import TINY, randomise_weights, save_tokenizer

from treadle import LLM, SamplingParams
from treadle.engine import image_encoder
from treadle.media import fetch
from treadle.server import workers

VISION_START, IMAGE_PAD, VISION_END = 258, 259, 260
BAN_SPECIAL_TOKENS = dict.fromkeys(range(256, 261), -100)
TEMPLATE = """{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}
{%- else %}{% for part in m.content %}{{ part.text or "<v><pad></v>" }}{% endfor %}{% endif %}
{%- endfor %}[assistant]"""
PROCESSOR = {"min_pixels": 4 * 28 * 28, "max_pixels": 90 * 28 * 28}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Save a small random Qwen2.5-VL with its image processor, and return its folder."""
    folder = tmp_path_factory.mktemp("vision")
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 3, 2]}
    tower = {"depth": 3, "hidden_size": 40, "num_heads": 2, "intermediate_size": 57}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TINY | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": 84, "fullatt_block_indexes": [1]},
        vision_start_token_id=VISION_START,
        image_token_id=IMAGE_PAD,
        vision_end_token_id=VISION_END,
    )
    model = randomise_weights(transformers.Qwen2_5_VLForConditionalGeneration(config))
    model.to(torch.bfloat16).save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(**PROCESSOR).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return save_tokenizer(folder, "<v>", "<pad>", "</v>")


@pytest.fixture(scope="module")
def server(folder):
    """Serve the model on the CPU kernels, in chunks so small that they split images."""
    with serve(folder, allowed_media_domains=["127.0.0.1"], max_num_batched_tokens=37) as running:
        yield running


def picture(width, height, seed=0):
    """Return a smooth, random RGBA image."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 7, 4), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    """Return the bytes of an image as a file in this format."""
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    """Return a base64 data URL for a file. It says PNG whatever the file is."""
    return "data:image/png;base64," + base64.b64encode(data).decode()


def ask(*urls):
    """Return the messages of a chat that asks about these images, with text after the first."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    text = {"type": "text", "text": "What is it?"}
    return [{"role": "user", "content": [*parts[:1], text, *parts[1:]]}]


def rotated_jpeg():
    """Return a JPEG file whose EXIF says that it must be turned a quarter of the way round."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(picture(210, 120).convert("RGB"), "JPEG", exif=exif)


FILES = {
    "text alone": [],
    "alpha": [saved(picture(200, 150))],
    "grey, enlarged": [saved(picture(30, 17).convert("L"), "JPEG")],
    "palette": [saved(picture(99, 160).convert("RGB").quantize(16), transparency=3)],
    "CMYK, shrunk": [saved(picture(900, 500).convert("RGB").convert("CMYK"), "JPEG")],
    "EXIF and WebP": [rotated_jpeg(), saved(picture(140, 170, 1), "WEBP")],
}


@pytest.fixture(scope="module")
def torch_server(folder):
    """Serve the model on the PyTorch backend, with padded batches."""
    with serve(folder, **PADDED, max_num_batched_tokens=37) as running:
        yield running


@pytest.mark.parametrize("backend", ["server", "torch_server"])
@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_logprobs_match_transformers(folder, request, backend, files):
    server = request.getfixturevalue(backend)
    if backend == "torch_server":
        request.getfixturevalue("nan_padding")
    messages = ask(*map(data_url, files))
    reply = server.chat(
        messages, max_tokens=12, logprobs=True, top_logprobs=5, logit_bias=BAN_SPECIAL_TOKENS
    )
    params = SamplingParams(temperature=0, max_tokens=12, logit_bias=BAN_SPECIAL_TOKENS)
    [completion] = LLM(folder).chat(messages, params)[0].outputs
    assert reply.choices[0].message.content == completion.text
    generated = completion.token_ids

    inputs, image_lengths = {}, []
    if files:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        images = [ImageOps.exif_transpose(Image.open(BytesIO(data))) for data in files]
        inputs = processor(images, return_tensors="pt")
        image_lengths = (inputs["image_grid_thw"].prod(-1) // 4).tolist()
    placeholders = [f"<v>{'<pad>' * length}</v>" for length in image_lengths]
    text = "".join(["[user]", *placeholders[:1], "What is it?", *placeholders[1:], "[assistant]"])
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    assert reply.usage.prompt_tokens == len(prompt)

    tokens = torch.tensor([prompt + generated])
    is_image = (tokens == IMAGE_PAD) & (torch.arange(tokens.shape[1]) < len(prompt))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(tokens, mm_token_type_ids=is_image.int(), **inputs).logits
    logprobs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = logprobs.topk(5).values.numpy()
    actual = [
        [top.logprob for top in entry.top_logprobs] for entry in reply.choices[0].logprobs.content
    ]
    gaps = abs(actual - expected)
    allowed = logprobs[:, : min(BAN_SPECIAL_TOKENS)].numpy()
    greedy_margin = max(
        row.max() - row[token] for row, token in zip(allowed, generated, strict=True)
    )
    print(f"gaps: mean {gaps.mean():.5f}, max {gaps.max():.5f}, greedy margin {greedy_margin:.5f}")
    assert gaps.mean() < 0.002
    assert gaps.max() < 0.008
    assert greedy_margin < 0.004


@pytest.mark.parametrize("orientation", range(10))
def test_every_exif_orientation_is_applied(server, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(picture(84, 56), exif=exif)
    upright = saved(ImageOps.exif_transpose(Image.open(BytesIO(file))))
    first, second = (server.chat(ask(data_url(data)), logprobs=True) for data in (file, upright))
    assert first.choices == second.choices


def test_an_image_reaches_an_engine_in_another_process(folder, server):
    chat = ask(data_url(saved(picture(84, 56))))
    line = ["serve", folder, "--port", 0, "--served-model-name", "test", "--engine-process"]
    with launch(*line) as (_, other, _):
        assert other.chat(chat, logprobs=True).choices == server.chat(chat, logprobs=True).choices


def test_16_bit_grey_is_not_clipped(server):
    grey = picture(60, 60).convert("L")
    grey_16_bit = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    first, second = (
        server.chat(ask(data_url(saved(image))), logprobs=True) for image in (grey, grey_16_bit)
    )
    assert first.choices == second.choices


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_cache_tells_images_apart_and_answers_do_not_depend_on_load(folder, quantization):
    chats = [
        ask(*(data_url(saved(picture(170, 140, seed))) for seed in pair))
        for pair in ((0, 1), (0, 2), (3, 1))
    ]
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=1, ignore_eos=True)
    uncached = LLM(folder, quantization=quantization, enable_prefix_caching=False)
    alone = [uncached.chat(chat, params)[0].outputs for chat in chats]
    assert alone[0] != alone[1] != alone[2]

    llm = LLM(folder, quantization=quantization, max_num_batched_tokens=7)
    outputs = llm.chat([*chats, chats[0]], params)
    assert [output.num_cached_tokens for output in outputs] == [0, 48, 0, 80]
    assert [output.outputs for output in outputs] == [*alone, alone[0]]

    small_cache = LLM(folder, quantization=quantization, num_gpu_blocks_override=13)
    assert [output.outputs for output in small_cache.chat(chats, params)] == alone
    assert small_cache._engine.stats().num_preemptions > 0


def add_chat(llm, messages, max_tokens):
    """Add a chat to the LLM's engine, for the test to step, and return its request."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    [choice] = llm._frontend.create_choices([llm._frontend.chat_prompt(messages)], params)
    llm._engine.add_request(choice.request)
    return choice.request


@pytest.mark.parametrize("full_attention", [[], [1], [0, 2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_image_in_pieces_has_the_bits_of_the_whole(folder, isa, full_attention, quantization):
    vision_config = json.loads((folder / "config.json").read_text())["vision_config"]
    overrides = {"vision_config": vision_config | {"fullatt_block_indexes": full_attention}}
    llm = LLM(folder, hf_overrides=overrides, quantization=quantization, max_num_batched_tokens=9)
    runner = llm._engine.runner
    tower = runner._model.vision
    assert len(tower.stages) == len(full_attention) + 1
    [image] = add_chat(llm, ask(data_url(saved(picture(250, 280)))), 1).images
    drain(llm._engine)
    patches, token_order = tower.patchify(image.normalised())
    assert len(patches.pixels) > image_encoder.PIECE_PATCHES
    whole = runner.backend.compile_encoder(tower, tower.patch_embed.in_features)(patches)
    [encoding] = runner.image_encoder._recent.values()
    assert encoding.embeddings.tobytes() == whole[token_order].tobytes()


@pytest.mark.parametrize(("num_images", "side"), [(1, 260), (64, 56)])
def test_encoding_is_charged_to_the_budget_and_others_go_on(folder, monkeypatch, num_images, side):
    monkeypatch.setattr(image_encoder, "PIECE_PATCHES", 1)
    llm = LLM(folder, max_num_batched_tokens=16, speculation=False, prefill_chunk_ms=2**30)
    engine, encoder = llm._engine, llm._engine.runner.image_encoder
    advance, costs = encoder._advance, []

    def advance_and_record(*arguments):
        costs[-1].append(advance(*arguments))
        return costs[-1][-1]

    encoder._advance = advance_and_record
    stream = add_chat(llm, ask(), 1000)
    while not engine.step():
        pass
    urls = (data_url(saved(picture(side, side, seed))) for seed in range(num_images))
    add_chat(llm, ask(*urls), 1)
    while len(engine.scheduler.running) + len(engine.scheduler.waiting) == 2:
        costs.append([])
        before = engine.stats().num_computed_tokens
        assert engine.step()[0].request_id == stream.id
        num_tokens = engine.stats().num_computed_tokens - before
        assert num_tokens + sum(costs[-1][:-1]) / encoder._token_cost <= 16
    assert sum(map(any, costs)) > 6
    assert sum(step.count(0) for step in costs) == num_images  # each is finished once


def test_an_image_that_fails_to_encode_fails_only_its_request(folder):
    llm, messages = LLM(folder), ask(data_url(FILES["alpha"][0]))
    encoder = llm._engine.runner.image_encoder
    attend = encoder._attend

    def fail_once(patches):
        encoder._attend = attend
        raise MemoryError

    encoder._attend = fail_once
    ids = [add_chat(llm, chat, 1).id for chat in (messages, ask(), messages)]
    errors = {output.request_id: bool(output.error) for output in drain(llm._engine)}
    assert [errors[id] for id in ids] == [True, False, False]


@pytest.fixture(scope="module")
def site():
    """Serve one image and some redirects on loopback, and yield the host and port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            redirects = {"/moved": "/image", "/loop": "/loop", "/file": "file:///image.png"}
            redirects["/away"] = f"http://localhost:{site.server_port}/image"
            status = 302 if self.path in redirects else 200 if self.path == "/image" else 404
            self.send_response(status)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(FILES["alpha"][0])

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as site, pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetch, "TIMEOUT_SECONDS", 300)  # so that a slow machine does not reach it
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{site.server_port}"
        site.shutdown()


def test_an_allowed_host_is_fetched_from(folder, server, site):
    expected = server.chat(ask(data_url(FILES["alpha"][0])), logprobs=True).choices
    assert server.chat(ask(f"http://{site}/moved"), logprobs=True).choices == expected
    with pytest.raises(ValueError, match=r"does not name '127\.0\.0\.1'"):
        LLM(folder).chat(ask(f"http://{site}/image"))


def test_stalled_fetches_hold_up_no_text_and_no_inline_image(server, site, monkeypatch):
    num_threads, inline = workers.NUM_THREADS["fetch"], data_url(FILES["alpha"][0])
    with ThreadPoolExecutor(40) as clients:
        with held_calls(monkeypatch, fetch.MediaFetcher, "fetch", lambda url: site in url) as calls:
            replies = [clients.submit(server.chat, ask(f"http://{site}/image")) for _ in range(40)]
            wait_until(lambda: len(calls) == num_threads)
            assert server.chat(ask()).choices
            assert server.chat(ask(inline)).choices
            assert not any(reply.done() for reply in replies)
        assert all(reply.result().choices for reply in replies)


# Maps a pattern of the error to a URL, in which SITE and PORT stand for those of `site`.
BAD_URLS = {
    "does not name 'localhost'": "http://SITE/away",
    "name 'localhost'": "http://127.0.0.1@localhost:PORT/image",
    "redirects too often": "http://SITE/loop",
    "answered 404": "http://SITE/absent",
    "data, http or https": "http://SITE/file",
    "or https": "image.png",
    "base64 is not valid": "data:image/png;base64,@@@@",
    "not a PNG, JPEG or WebP": data_url(saved(picture(40, 40), "BMP")),
    "damaged": data_url(FILES["alpha"][0][:-900]),
    "more than 64,000,000 pixels": data_url(saved(Image.new("1", (9000, 8000)))),
    "200 times": data_url(saved(picture(900, 4))),
}


@pytest.mark.parametrize("message", BAD_URLS)
def test_a_bad_image_is_a_400(server, site, message):
    url = BAD_URLS[message]
    if not url.startswith("data:"):
        url = url.replace("SITE", site).replace("PORT", site.split(":")[1])
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        server.chat(ask(url))
    assert caught.value.param == "messages[0].content[0]"


def test_images_must_fit_the_prompt(folder):
    llm, messages = LLM(folder, max_model_len=60), ask(data_url(FILES["CMYK, shrunk"][0]))
    with pytest.raises(ValueError, match="takes 84 tokens"):
        llm.chat(messages)
    assert LLM(folder, max_model_len=70, max_image_tokens=20).chat(messages)
    with pytest.raises(ValueError, match="1 images, but the prompt has 2"):
        llm.chat([*messages, {"role": "user", "content": "<pad>"}])


def test_a_text_model_refuses_images(tiny):
    with pytest.raises(ValueError, match="reads only text"):
        LLM(tiny).chat(ask("data:,"))


def test_language_model_only_refuses_images_and_answers_text(folder):
    llm = LLM(folder, language_model_only=True)
    assert llm.chat(ask())
    with pytest.raises(ValueError, match="reads only text"):
        llm.chat(ask(data_url(saved(picture(56, 56)))))
