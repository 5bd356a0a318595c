"""Holds tok:render and tok:chat to Transformers, on the published templates in llama.cpp's source.

TEMPLATES may name another folder of .jinja files.
"""

import json
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from support import llama
from support.lua import SMOLLM2, TEXT, luajit
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, logging

SPECIAL = r"<[|｜][^\s<>'\"{}]+>|<[\w:]+\|>|<\w+_of_turn>|<seed:[be]os>|\[/?[A-Z_]{4,}\]|\[e~\["

# For each job: the text, the ids, and the mask of the replies, or for each the error.
RUN = """
local neap, json = require "neap", require "neap.io.json"
local tok, results = neap.tokenizer.load(arg[1]), {}
local function attempt(fn)
  local ok, result = pcall(fn)
  return ok and result or { error = result }
end
for i, job in ipairs(json.read("load", arg[2])) do
  local messages, options = job.messages, job.options
  results[i] = {
    attempt(function() return tok:render(messages, options) end),
    attempt(function() return json.list((tok:chat(messages, options) - 1):totable()) end),
    attempt(function()
      options.replies = true
      return json.list(select(2, tok:chat(messages, options)):totable())
    end),
  }
end
print(json.encode(results))
"""

SAVE = """
local neap = require "neap"
local tok, chat = neap.tokenizer.load(arg[1]), { { role = "user" } }
print(tok:render(chat), tok:render(chat, { tools = {} }), tok:render(chat, { chat_template = "rag" }))
neap.models.save(arg[1], neap.models.Llama { vocab = tok.size, layers = 1, width = 8, heads = 2 }, { tokenizer = tok })
"""

Message = dict[str, Any]
ODD = " Ünï 東京 🙂 ΟΔΟΣ e\u0301 \"q\" 'a' <b> & \\ \t\u00a0\n\nnext\u2003 "


def say(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def call(name: str, arguments: Any, number: int) -> Message:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str, description: str, **properties: Any) -> Message:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool(
        "weather",
        "The weather, in °C or °F. It's <live>.",
        place={"type": "string", "description": "A town, such as Zürich"},
        unit={"type": "string", "enum": ["c", "f"], "description": "Of heat", "default": "c"},
        days={"type": "array", "items": {"type": "integer"}, "description": "From today"},
        near={"type": "object", "properties": {"km": {"type": "number", "minimum": 1.0}}, "description": "Range",
              "additionalProperties": {"type": "number", "const": None}},
    ),
    tool("clock", "The time."),
]
OPTIONS = [
    {"add_generation_prompt": False},
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "variables": {"enable_thinking": False}},
    {"add_generation_prompt": True, "variables": {"enable_thinking": True, "functions": "[]", "datetime": "noon"}},
]
ARGUMENTS = {"place": "Zürich \"old\"", "days": [1, 2], "near": {"km": 2.0, "e": 1e-7}, "all": True, "unit": None}


def conversations() -> list[tuple[list[Message], list[Message] | None]]:
    """Each with its tools. Every reply has `Reply` in it, and nothing else does."""
    system, ask, reply = say("system", "Be brief."), say("user", "Ask one?"), say("assistant", "Reply one.")
    more = [say("user", "Ask two?"), say("assistant", "Reply two.")]
    result = say("tool", '{"heat": 21.5}', name="weather", tool_call_id="call00001")
    second = say("tool", "Ask 12:00", name="clock", tool_call_id="call00002")
    calls = [call("weather", ARGUMENTS, 1), call("clock", {}, 2)]
    plain = [
        [ask],
        [system, ask],
        [ask, reply],
        [system, ask, reply, *more],
        [ask, reply, more[0]],
        [say("system", ODD), say("user", "Ask" + ODD), say("assistant", "\nReply" + ODD), say("user", ODD)],
        [say("user", ""), say("assistant", ""), *more],
        [ask, say("assistant", "Reply one.", reasoning_content="Reply, thought."), *more],
        [ask, reply, more[0], say("assistant", "Reply two.", thinking="Reply, thought.")],
        [ask, say("assistant", "<think>\nReply, thought.\n</think>\n\nReply one."), *more],
        [say(m["role"], [{"type": "text", "text": m["content"]}] * 2) for m in (system, ask, reply, more[0])],
        [say("user", [{"type": "image"}, {"type": "text", "text": "Ask this."}])],
        [say("user", [{"type": "text", "text": "Ask", "source_lang_code": "en", "target_lang_code": "de"}])],
    ]
    with_tools = [
        [ask],
        [system, ask, reply],
        [ask, say("assistant", "", tool_calls=calls[:1])],
        [system, ask, say("assistant", None, tool_calls=calls[:1]), result, reply, *more],
        [ask, say("assistant", "Reply soon.", tool_calls=calls, reasoning="Reply, thought."), result, second],
        [ask, say("assistant", "", tool_calls=[call("weather", json.dumps(ARGUMENTS), 1)]), result, reply],
    ]
    return [(messages, None) for messages in plain] + [(messages, TOOLS) for messages in with_tools]


def published() -> Path:
    llama.fetch()
    return llama.SOURCE / "models/templates"


def tokenizer_for(template: str, base: str) -> PreTrainedTokenizerFast:
    """A small tokenizer, whose special tokens are what looks like one in the template."""
    spelt = re.findall(SPECIAL, template)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(base),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=sorted(set(spelt)),
        chat_template=template,
    )


def train() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT.read_text()[:100_000], "Reply Ask\n\n" * 500], trainer)
    return tokenizer.to_str()


def check_mask(tokenizer: Any, job: dict[str, Any], settings: dict[str, Any], ids: list[int], mask: list[bool]) -> None:
    """Generation tags give Transformers' mask. Otherwise it has each reply, and none of the prompt before."""
    messages = job["messages"]
    if re.search(r"{%-?\s*generation", tokenizer.chat_template):
        theirs = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **settings)
        assert mask == [bool(bit) for bit in theirs["assistant_masks"]]
        return
    inside, outside = ([id for id, bit in zip(ids, mask, strict=True) if bit == side] for side in (True, False))
    assert "Reply" not in tokenizer.decode(outside) and not re.search("Ask|brief", tokenizer.decode(inside))
    starts = [i for i, bit in enumerate(mask) if bit and not mask[i - 1]]
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for start, place in zip(starts, places, strict=True):
        opening = [ids[i] for i in range(start, min(start + 6, len(ids))) if mask[i]]
        assert "assistant" not in tokenizer.decode(opening), "the mask takes in the header"
        prompt = tokenizer.apply_chat_template(messages[:place], **{**settings, "add_generation_prompt": True})
        prompt = prompt["input_ids"]
        assert ids[: len(prompt)] != prompt or start >= len(prompt), "the mask takes in the prompt"


def compare(name: str, tokenizer: PreTrainedTokenizerFast, totals: Counter[str]) -> None:
    jobs = [
        {"messages": messages, "options": {**options, **({"tools": tools} if tools else {})}}
        for messages, tools in conversations()
        for options in OPTIONS
    ]
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        results = json.loads(luajit(folder, Path(folder, "jobs.json"), source=RUN))
    counts: Counter[str] = Counter()
    for job, (text, ids, mask) in zip(jobs, results, strict=True):
        settings = dict(job["options"])
        settings.update(settings.pop("variables", {}))
        try:
            expected = tokenizer.apply_chat_template(job["messages"], tokenize=False, **settings)
        except Exception:
            expected = None
        if isinstance(text, dict):
            counts["both fail" if expected is None else "refused"] += 1
            if expected is not None and counts["refused"] == 1:
                print(f"  {name}: {text['error']}")
            continue
        assert text == expected, (name, job, text, expected)
        assert ids == tokenizer.encode(expected, add_special_tokens=False), (name, job)
        counts["same"] += 1
        if any(message["role"] == "assistant" for message in job["messages"]):
            counts["no mask" if isinstance(mask, dict) else "masked"] += 1
            if not isinstance(mask, dict):
                try:
                    check_mask(tokenizer, job, settings, ids, mask)
                except (AssertionError, ValueError) as error:
                    raise AssertionError((name, job, text)) from error
    totals.update(counts)
    totals.update(templates=1, agree=not counts["refused"], unused=not counts["same"])


def check_saving(base: str) -> None:
    """Named templates come back from a folder that neap saves, even over the one that it read."""
    tokenizer = tokenizer_for("", base)
    templates = tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
    for in_files in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder, save_jinja_files=in_files)
            assert luajit(folder, source=SAVE).split() == ["1", "2", "3"]
            assert PreTrainedTokenizerFast.from_pretrained(folder).chat_template == templates


def main() -> None:
    logging.set_verbosity_error()
    base, totals = train(), Counter[str]()
    check_saving(base)
    for path in sorted(Path(os.environ.get("TEMPLATES") or published()).glob("*.jinja")):
        compare(path.stem, tokenizer_for(path.read_text(), base), totals)
    real = Counter[str]()
    compare(SMOLLM2, PreTrainedTokenizerFast.from_pretrained(SMOLLM2), real)
    assert real["agree"] and real["masked"] and not real["no mask"]
    print(
        f"chat templates: {totals['agree']} of {totals['templates']} agree on every chat "
        f"({totals['unused']} by failing on all); {totals['same']} chats have Transformers' text and ids, "
        f"{totals['both fail']} fail in both, {totals['refused']} are refused; "
        f"{totals['masked']} have a sound mask of replies, and {totals['no mask']} are refused one"
    )
    assert totals["agree"] >= 0.9 * totals["templates"] > 0


if __name__ == "__main__":
    main()
