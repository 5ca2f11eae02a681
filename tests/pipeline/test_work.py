"""Work that a request must not do twice."""

from unittest.mock import patch

from rehit.protocols.openai.chat import ChatApi
from tests.support.provider import chat_chunk, chat_ending, streamed


async def test_a_streamed_miss_after_a_hit_is_parsed_once_and_its_reply_read_once(rig):
    assert [(await rig.start().ask())[0] for _ in range(2)] == ["miss", "hit"]
    rig.provider.script.append(streamed([chat_chunk({"content": "x"}), 0.01, *chat_ending()]))
    with (
        patch.object(ChatApi, "parse", autospec=True, side_effect=ChatApi.parse) as parse,
        patch.object(ChatApi, "read", autospec=True, side_effect=ChatApi.read) as read,
    ):
        await rig.ask("B", stream=True)
    assert (parse.call_count, read.call_count) == (1, 1)
    assert (await rig.ask("B", stream=True))[0] == "hit"
