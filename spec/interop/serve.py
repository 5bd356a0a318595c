"""The official openai client, and 64 clients at once, against `neap serve` on loopback."""

import http.client
import json
import os
import random
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import openai
from pydantic import BaseModel
from support.lua import ROOT, SMOLLM2, TEXT, luajit

KEY, CLIENTS = "open-sesame", 64
os.environ["no_proxy"] = "127.0.0.1"

TINY = """
local neap = require "neap"
local file = assert(io.open(arg[1]))
local text = file:read(50000):gsub("[\\128-\\255]", "")
local tok = neap.tokenizer.train(text, 512, { special_tokens = { "<|im_start|>", "<|im_end|>" } })
neap.seed(1)
local model = require "spec.support.small_model"("Llama", { vocab = tok.size, context = 2048 })
model.config.stop = tok:id "<|im_end|>"
neap.models.save(arg[2], model, { tokenizer = tok })
neap.models.save(arg[2] .. ".gguf", model, { tokenizer = tok })
"""

ALONE = """
local neap, json = require "neap", require "neap.io.json"
local tok, model = neap.tokenizer.load(arg[1]), neap.models.load(arg[1], { dtype = "float32" })
assert(require("neap.tokenizer.turns").chats(model, tok))
for _, job in ipairs(json.decode(arg[2])) do
  local ids = tok:chat({ { role = "user", content = job[1] } }, { add_generation_prompt = true })
  local reply = model:generate(ids, { max_tokens = job[2], temperature = 0 })
  print(json.encode(tok:decode(reply, { skip_special_tokens = true })))
end
"""


class Server:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        url, self.port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", process.stdout.readline()).groups()
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
        self.name = self.client.models.list().data[0].id

    def send(self, method: str, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", int(self.port))
        connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        return connection

    def health(self) -> dict:
        return json.load(self.send("GET", "/health").getresponse())

    def chat(self, text: str, **fields: object):
        return self.client.chat.completions.create(model=self.name, messages=user(text), **fields)

    def at_rest(self) -> tuple[int, int]:
        """The bytes of its tensors and its resident MiB, once it uses no CPU."""
        time.sleep(3)
        before = self.cpu_seconds()
        time.sleep(2)
        assert self.cpu_seconds() - before < 0.05
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return self.health()["tensor_bytes"], int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serving(model: object, *flags: str) -> Iterator[Server]:
    command = ["bin/neap", "serve", "--model", model, "--port", "0", "--device", "cpu", "--dtype", "float32", "--quiet"]
    environment = {**os.environ, "NEAP_API_KEY": KEY}
    with subprocess.Popen([*command, *flags], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def refusal(kind: type[openai.APIStatusError], call: Callable[[], object]) -> openai.APIStatusError:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


class Place(BaseModel):
    size: Literal["small", "large"]
    coastal: bool


class Visit(BaseModel):
    place: Place
    season: Literal["summer", "winter"] | None


def check_client(server: Server) -> None:
    client, name = server.client, server.name
    assert client.models.retrieve(name).id == name
    fields = {"seed": 3, "n": 2, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    whole = server.chat("Name a café.", **fields)
    type(whole).model_validate(whole.to_dict())  # the client itself does not validate
    chunks = list(server.chat("Name a café.", stream=True, stream_options={"include_usage": True}, **fields))
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    with client.chat.completions.stream(model=name, messages=user("Name a café."), **fields) as stream:
        gathered = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(whole.choices, gathered.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert [entry.bytes for entry in ours.logprobs.content] == [entry.bytes for entry in theirs.logprobs.content]

    fields = {"model": name, "prompt": "Once upon a", "temperature": 0, "logprobs": 2}
    text = client.completions.create(**fields)
    type(text).model_validate(text.to_dict())
    pieces = [chunk.choices[0] for chunk in client.completions.create(stream=True, **fields)]
    assert "".join(piece.text for piece in pieces) == text.choices[0].text
    assert [at for piece in pieces for at in piece.logprobs.text_offset] == text.choices[0].logprobs.text_offset

    parsed = client.chat.completions.parse(model=name, messages=user("Describe Nice."), response_format=Visit, seed=1)
    reply = parsed.choices[0].message
    assert isinstance(reply.parsed, Visit)
    messages = [*user("Describe Nice."), reply, *user("Why?")]
    later = client.chat.completions.create(model=name, messages=messages, max_tokens=2)
    assert later.usage.prompt_tokens_details.cached_tokens >= parsed.usage.prompt_tokens // 32 * 32

    refusal(openai.AuthenticationError, lambda: client.with_options(api_key="wrong").models.list())
    assert refusal(openai.NotFoundError, lambda: client.models.retrieve("other")).code == "model_not_found"
    assert refusal(openai.BadRequestError, lambda: server.chat("a", temperature=3, stream=True)).param == "temperature"
    assert refusal(openai.BadRequestError, lambda: server.chat("a b " * 9000)).code == "context_length_exceeded"
    assert refusal(openai.APIStatusError, lambda: server.chat("a" * 2**23)).status_code == 413


def crowd(server: Server, jobs: list[tuple[str, int]], wanted: list[str]) -> None:
    """Of each four clients, two stay, one leaves a stream and one leaves before its answer."""
    gate = threading.Barrier(len(jobs))

    def visit(index: int) -> None:
        text, count = jobs[index]
        endless = {"max_tokens": 1500, "temperature": 0, "ignore_eos": True}
        gate.wait()
        if index % 4 == 0:
            assert server.chat(text, max_tokens=count, temperature=0).choices[0].message.content == wanted[index]
        elif index % 4 == 1:
            chunks = server.chat(text, max_tokens=count, temperature=0, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted[index]
        elif index % 4 == 2:
            with server.chat(text, stream=True, extra_body=endless) as chunks:
                start = [next(chunks).choices[0].delta.content for _ in range(2)][1]
            assert start.startswith(wanted[index]) or wanted[index].startswith(start)
        else:
            connection = server.send("POST", "/v1/chat/completions", {"messages": user(text), **endless})
            time.sleep(index / 200)
            connection.close()

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(visit, range(len(jobs))))
    health = server.health()
    assert health["running"] == health["waiting"] == 0, health
    assert health["free_cache_tokens"] == health["cache_tokens"], health


def check_crowds(server: Server, source: object, tokens: int, rounds: int) -> None:
    chance, words = random.Random(1), TEXT.read_text()[:50000].split()
    starts = [chance.randrange(len(words) - 30) for _ in range(CLIENTS)]
    jobs = [(" ".join(words[at : at + chance.randint(2, 20)]), chance.randint(tokens // 2, tokens)) for at in starts]
    wanted = [json.loads(line) for line in luajit(source, json.dumps(jobs), source=ALONE).split("\n")[:-1]]
    states = [server.at_rest()]
    for _ in range(2):
        for turn in range(rounds):
            crowd(server, jobs[turn:] + jobs[:turn], wanted[turn:] + wanted[:turn])
        states.append(server.at_rest())
    tensors, resident = zip(*states)
    print(f"{server.name}, at first and after each half: {tensors} bytes of tensors, {resident} MiB resident")
    assert max(tensors) < tensors[0] + 2**20
    assert resident[1] < resident[0] * 1.05 + 7 and resident[2] < resident[1] + 4


def check_queue_and_drain(server: Server) -> None:
    fields = {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True}}
    streams = [server.chat("a", **fields), server.chat("b", **fields)]
    refusal(openai.RateLimitError, lambda: server.chat("c"))
    server.process.send_signal(signal.SIGTERM)
    assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
    assert server.process.wait(30) == 0


with tempfile.TemporaryDirectory() as top:
    tiny = Path(top) / "tiny"
    luajit(TEXT, tiny, source=TINY)
    with serving(tiny, "--cache-tokens", "2048") as server:
        check_client(server)
        check_crowds(server, tiny, 60, 10)
    with serving(f"{tiny}.gguf", "--batch", "1", "--queue", "1") as server:
        check_queue_and_drain(server)
with serving(SMOLLM2, "--cache-tokens", "2048") as server:
    answer = server.chat("What is the capital of France?", temperature=0, max_tokens=16)
    assert "Paris" in answer.choices[0].message.content
    check_client(server)
    check_crowds(server, SMOLLM2, 8, 1)
print("the openai client works, and crowds get the answers of clients alone")
