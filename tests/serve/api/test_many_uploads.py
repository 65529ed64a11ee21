import asyncio
import json

import httpx
import pytest

from tests.serve.servers import CHAT, HELLO, serving
from vl_serve.api.service import Service


@pytest.mark.parametrize(("values", "at_once"), [(0, 4), (5000, 2)])
def test_uploads_past_the_budget_for_parsing_wait_for_their_turn(demo_engine, monkeypatch, values, at_once):
    size, preparing, prepare = 2**17, [0], Service.prepare
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "unread": [0] * values}).encode().ljust(size)

    async def slow_prepare(*arguments, **options):
        preparing.append(preparing[-1] + 1)
        await asyncio.sleep(0.05)
        preparing.append(preparing[-1] - 1)
        return await prepare(*arguments, **options)

    async def send_all(url):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as client:
            return await asyncio.gather(*(client.post(CHAT, content=body) for _ in range(32)))

    monkeypatch.setattr(Service, "prepare", slow_prepare)
    with serving(demo_engine, max_body_bytes=size) as api:
        assert {answer.status_code for answer in asyncio.run(send_all(api.url))} == {200}
    assert max(preparing) <= at_once
