"""Checks that an image gives the same prompt in every dialect, in a tool's result too."""

from dialects import CHAT, MESSAGES, RESPONSES, post
from test_vision import data_url, folder, picture, saved, server  # noqa: F401


def test_images_reach_the_model_alike(server):  # noqa: F811
    urls = [data_url(saved(picture(60, 60, seed))) for seed in range(2)]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [
        {"role": "user", "content": parts[:1]},
        {"role": "tool", "tool_call_id": "a", "content": parts[1:]},
    ]
    parts = [{"type": "input_image", "image_url": url} for url in urls]
    items = [
        {"role": "user", "content": parts[:1]},
        {"type": "function_call_output", "call_id": "a", "output": parts[1:]},
    ]
    in_base64 = {"type": "base64", "media_type": "image/png", "data": urls[1].partition(",")[2]}
    blocks = [
        {"type": "image", "source": {"type": "url", "url": urls[0]}},
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "image", "source": in_base64}],
        },
    ]
    with server.recorded_choices() as choices:
        post(server, CHAT, {"messages": messages})
        post(server, MESSAGES, {"messages": [{"role": "user", "content": blocks}]})
        id = post(server, RESPONSES, {"input": items})[1]["id"]
        post(server, RESPONSES, {"previous_response_id": id})
    prompts = [choice.request.prompt for choice in choices]
    assert prompts[0] == prompts[1] == prompts[2]
    digests = [[image.digest for image in choice.request.images] for choice in choices]
    assert digests == [digests[0]] * 4
    assert len(set(digests[0])) == 2
