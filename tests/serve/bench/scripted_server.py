"""An OpenAI-compatible server whose tokens are pairs of letters. A prompt that names a fault gets that fault."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


class ScriptedServer:
    def __init__(self, key=None):
        self.key, self.bodies, self.running, self.most_running = key, [], 0, 0
        self.app = web.Application(client_max_size=2**26)
        self.app.add_routes([web.get("/v1/models", self.models)])
        self.app.add_routes([web.post("/v1/chat/completions", self.chat)])

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        return web.json_response({"data": [{"id": "scripted"}]})

    async def chat(self, request):
        self.bodies.append(body := await request.json())
        text = text_of(body)
        if text == "refuse":
            return web.json_response({"error": {"message": "Too long.\x1b[2J"}}, status=400)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(**chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        try:
            await response.write(b": keep-alive\n\n")
            await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
            await asyncio.sleep(30 if text == "hang" else 0.02)
            tokens = body["max_completion_tokens"]
            for _ in range(0, tokens, 2):  # two tokens a chunk
                await send(choices=[{"delta": {"content": "abcd"}}])
            if text == "break":
                await send(error={"message": "The engine died."})
            elif text != "cut":
                await send(choices=[{"delta": {}, "finish_reason": "length"}], timings={"queue": 0.25})
                if text != "no usage":
                    await send(
                        choices=[], usage={"prompt_tokens": 7 + 2 * len(text.split()), "completion_tokens": tokens}
                    )
                await response.write(b"data: [DONE]\n\n")
        finally:
            self.running -= 1
        return response

    @contextmanager
    def running_in_a_thread(self):
        loop, runner = asyncio.new_event_loop(), web.AppRunner(self.app, handler_cancellation=True)
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(runner.cleanup())
            loop.close()


def text_of(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]
