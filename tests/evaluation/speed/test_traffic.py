"""`bench serve`'s traffic and figures, against a server on loopback that runs only a few requests at once."""

import asyncio
import contextlib
import json
import threading

import pytest
from aiohttp import web

from oscar_eval.speed import serve, traffic
from oscar_eval.speed.client import Request
from oscar_kv import OscarError


class Server:
    def __init__(self):
        self.bodies, self.room, self.ended, self.fails = [], asyncio.Semaphore(3), 0, False
        self.lingers, self.was_full = 0, []  # seconds that a cancelled request stays; whether each body had to wait

    async def complete(self, request):
        if (body := await request.json())["prompt"] != [1]:
            self.bodies.append(body)
            self.was_full.append(self.room.locked())
        if self.fails:
            return web.json_response({"message": "too long"}, status=400)
        await (reply := web.StreamResponse()).prepare(request)
        async with self.room:
            try:
                for count in [*range(1, body["max_tokens"], 50), body["max_tokens"]]:
                    usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 10}}
                    await reply.write(f"data: {json.dumps({'usage': usage})}\n\n".encode())
                    await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                await asyncio.sleep(self.lingers)
                raise
            finally:
                self.ended += 1
        await reply.write(b"data: [DONE]\n\n")
        return reply

    async def metrics(self, _):
        series = {"num_requests_running": min(3, len(self.bodies)), "num_preemptions_total": self.ended}
        return web.Response(text="".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in series.items()))

    async def models(self, _):
        return web.json_response({"data": [{"id": "m"}]})


@contextlib.contextmanager
def serving():
    server, app, loop = Server(), web.Application(), asyncio.new_event_loop()
    routes = web.post("/v1/completions", server.complete), web.get("/metrics", server.metrics)
    app.add_routes([*routes, web.get("/v1/models", server.models)])
    loop.run_until_complete((runner := web.AppRunner(app, handler_cancellation=True)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server, f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(traffic, "SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(traffic, "_FULL_AFTER", 1)


def test_every_server_gets_the_same_prompts():
    sent = []
    for kinds in (["chats", "turns"], ["turns", "chats"]):
        with serving() as (server, root):
            rows = {row.traffic: row for row in traffic.run(root, "FP8", traffic.Load(8, 2, 640, 999), kinds)}
        sent.append(sorted(body["prompt"] for body in server.bodies))
        chats = rows["chats"]
        assert chats.tokens_per_second * chats.seconds == pytest.approx(8 * 200)
        assert (chats.requests, chats.most_running, chats.preemptions, rows["turns"].requests) == (8, 3, 8, 12)
    assert sent[0] == sent[1]


def test_reasoning_starts_partway_and_measures_only_fresh_prompts():
    with serving() as (server, root):
        (row,) = traffic.run(root, "FP8", traffic.Load(200, 1, 32000, 999, seconds=2), ["reasoning"])
    partway, fresh = server.bodies[4:204], server.bodies[204:]
    # Half of the mean of 1K to 16K, within three standard errors.
    assert sum(len(body["prompt"]) for body in partway) / 200 - 175 == pytest.approx(4250, abs=750)
    assert fresh and all(len(body["prompt"]) <= 300 and 1000 <= body["max_tokens"] <= 16000 for body in fresh)
    assert row.most_running == 3 and row.waiting > 100


def test_cancelled_requests_are_gone_before_the_next_traffic_and_a_late_sample_hides_none(monkeypatch):
    with serving() as (server, root):
        server.lingers, mine = 1, traffic.Prompts("mine", [([1, 2], 3)])
        monkeypatch.setattr(traffic, "SAMPLE_SECONDS", 60)
        monkeypatch.setattr(traffic.Draw, "tokens", lambda *_: [7])
        agents, _ = traffic.run(root, "FP8", traffic.Load(1, 9, 16, 999, seconds=0.5), ["agents", mine])
    assert agents.most_running == 3 and server.bodies[-1]["prompt"] == [1, 2] and not server.was_full[-1]


def test_agents_go_on_until_the_time_is_up_within_six_turns_of_their_history():
    with serving() as (server, root):
        (row,) = traffic.run(root, "FP8", traffic.Load(1, 2, 640, 999, seconds=2), ["agents"])
    histories, turns = [body["prompt"] for body in server.bodies[4:6]], server.bodies[6:]
    assert row.requests >= 2 and histories[0][:40] == histories[1][:40] and histories[0] != histories[1]
    assert all(body["prompt"][:640] in histories and len(body["prompt"]) <= 640 + 6 * 600 for body in turns)


def test_the_figures_count_only_what_came_in_the_measured_time():
    requests = [
        Request(0, 100, [(1, 1), (9, 1), (11, 2), (12, 2), (21, 5)]),
        Request(10, 100, [(14, 1), (17, 1)], cached_tokens=25),
        Request(12, 100),
    ]
    row = traffic._row("agents", "FP8", requests, 10, 20, 2, 0)
    assert (row.requests, row.tokens_per_second, row.waiting, row.cached_share) == (2, 0.6, 1, 0.25)
    assert (row.first_token_seconds, row.inter_token_seconds) == (6, 2)  # of 4 and 8, and of 1 and 3
    alone = traffic._row("answer", "drafts", [Request(0, 9, [(4, 1), (5, 3), (6, 5)])], 0, 6, 1, 0)
    assert (alone.tokens_per_second, alone.tokens_per_step) == (4, 4)


def test_a_short_batch_is_counted_from_its_replies():
    spans = [(0, 5), (1, 3), (2, 8), (4, 6), (7, 7)]
    requests = [Request(0, 9, [(first, 1), (last, 1)]) for first, last in spans]
    assert (traffic._most_streaming(requests), traffic._most_streaming(requests[-1:])) == (3, 1)


def test_a_users_prompts_end_as_the_model_chooses(model_folder, tmp_path):
    (file := tmp_path / "mine.jsonl").write_text('{"prompt": "Hello"}\n{"prompt": "Why is the sky blue?"}\n')
    prompts = serve._prompts(str(model_folder), str(file))
    prompts = traffic.Prompts(prompts.name, [(ids, min(count, 9)) for ids, count in prompts.requests])
    with serving() as (server, root):
        (row,) = traffic.run(root, "FP8", traffic.Load(1, 1, 1, 999), [prompts])
    assert (row.traffic, row.requests) == ("mine.jsonl", 2) and "ignore_eos" not in server.bodies[-1]
    with pytest.raises(OscarError, match="no traffic or file 'chat'"):
        serve._prompts(str(model_folder), "chat")


def test_a_refused_request_ends_the_run():
    with serving() as (server, root), pytest.raises(OscarError, match=r"did not finish a request.*too long"):
        server.fails = True
        traffic.run(root, "FP8", traffic.Load(1, 1, 1, 999), ["chats"])
