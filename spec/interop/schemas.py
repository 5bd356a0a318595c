"""Holds generate's `schema` to Python's jsonschema, on Pydantic's schemas and on random ones.

What random models and SmolLM2 write must be valid, and no token of a valid document may be masked.
"""

import datetime
import enum
import json
import random
import tempfile
import uuid
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, FormatChecker
from pydantic import BaseModel, ConfigDict, Field
from support.lua import GPT2, SMOLLM2, luajit

# For each job: the replies of a model, and whether each of its documents gets through the masks.
RUN = """
local neap, json = require "neap", require "neap.io.json"
local Guide, compile = require "neap.models.schema.guide", require "neap.models.schema"
local tok, is_random = neap.tokenizer.load(arg[1]), arg[3] == "random"
local model = is_random and neap.models.Llama { vocab = tok.size + 5, layers = 1, width = 16, heads = 2 }
  or neap.models.load(arg[1])
local options = { tokenizer = tok, details = true, max_tokens = 150, temperature = is_random and 1 or 0.7 }
if is_random then -- a push towards closing, and towards escapes and parts of characters
  options.logit_bias = {}
  for id = 1, tok.size do
    local bytes = tok:bytes(id) or ""
    options.logit_bias[id] = bytes:find '^[%]}"]' and 5 or bytes:find "^[\\\\\\128-\\255]$" and 3 or nil
  end
end
local function takes(parser, text)
  local guide = Guide.new(parser, tok, {})
  for _, id in ipairs(tok:encode(text):totable()) do
    if guide:banned(tok.size + 5):item(id) or not guide:advance(id) then return false end
  end
  return guide.is_complete
end
local results = {}
for i, job in ipairs(json.read("load", arg[2])) do
  local ok, parser = pcall(compile, "test", job.schema)
  results[i] = ok and { taken = json.list {} } or { error = parser }
  if ok then
    for j, text in ipairs(job.documents) do
      results[i].taken[j] = takes(parser, text)
    end
    local ask = { { role = "user", content = "Give an example, as JSON, of: " .. job.schema } }
    options.schema = job.schema
    local prompts = is_random and { { 1 }, { 2 }, { 3 } } or { tok:chat(ask, { add_generation_prompt = true }) }
    results[i].replies = select(2, model:generate(prompts, options))
  end
end
print(json.encode(results))
"""


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=99.5, description="In kilograms")


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=12)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour | None = None


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field(max_length=2)


class Event(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    code: str = Field(pattern=r"^[A-Z]{2}-\d+$", max_length=6)
    place: tuple[float, float]
    counts: dict[str, int]


NOON = datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.timezone.utc)
EXAMPLES = [
    Owner(name='Zoë "😀"\n', pet=Dog(kind="dog", weight=0.25), colour=Colour.GREEN),
    Owner(name="東京", pet=Cat(lives=9)),
    Tree(value=-1, children=[Tree(value=10**15, children=[])]),
    Event(id=uuid.UUID(int=2**100), at=NOON, code="AB-12", place=(1e-7, -2.5), counts={"é": 1, "": 0}),
]

NAMES = ["a", "ab", "é", 'q"']
PLAIN = [None, True, False, 0, 1, -3, 7, 12, 100, 0.5, -2.25, "", "a", "ab", "b7", "é😀", "a\\b", "abcab"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(depth: int) -> Any:
    kind = random.randrange(4) if depth else 2
    if kind == 0:
        return [random_value(depth - 1) for _ in range(random.randrange(4))]
    if kind == 1:
        return {name: random_value(depth - 1) for name in sorted(random.sample(NAMES, random.randrange(3)))}
    return random.choice(PLAIN)


def random_schema(depth: int) -> dict[str, Any]:
    def inner() -> Any:
        return random.choice([True, False, {"$ref": "#"}]) if random.random() < 0.2 else random_schema(depth - 1)

    makers = {
        "enum": lambda: [random_value(1) for _ in range(6)],
        "pattern": lambda: random.choice(["^a", "b$", "^[a-c]*$", r"\d|é", "^(ab|c)+$", "^[^a]{1,2}$"]),
    }
    for name in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        makers[name] = lambda: random.choice([-3, -2.25, 0, 0.5, 7, 99.99, 100])
    for name in "minLength", "maxLength", "minItems", "maxItems":
        makers[name] = lambda: random.randrange(4)
    if depth:
        makers["items"] = makers["additionalProperties"] = inner
        makers["prefixItems"] = lambda: [inner() for _ in range(random.randint(1, 2))]
        makers["properties"] = lambda: {name: inner() for name in random.sample(NAMES, 2)}
        makers["required"] = lambda: NAMES[: random.randrange(2)]  # so that it comes first in a document
        makers["anyOf"] = makers["allOf"] = lambda: [random_schema(depth - 1) for _ in range(2)]
    schema = {name: makers[name]() for name in random.sample(list(makers), random.randint(1, 5))}
    return schema | ({"type": random.sample(TYPES, 3)} if random.random() < 0.6 else {})


def spell(value: Any) -> str:
    style = random.choice([{}, {"indent": 2}, {"indent": 4}, {"separators": (",", ":")}])
    return json.dumps(value, ensure_ascii=random.random() < 0.5, **style)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def compare(name: str, kind: str, cases: list[tuple[dict[str, Any], list[Any]]]) -> None:
    jobs = [{"schema": json.dumps(schema), "documents": list(map(spell, values))} for schema, values in cases]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(jobs, file)
        file.flush()
        results = json.loads(luajit(name, file.name, kind, source=RUN))
    finished = cut = valid = invalid = 0
    for (schema, values), job, result in zip(cases, jobs, results, strict=True):
        validator = Draft202012Validator(schema, format_checker=FormatChecker())
        assert "no document" in result.get("error", "no document"), (schema, result)
        for value, text, is_taken in zip(values, job["documents"], result.get("taken", [False] * len(values))):
            assert is_taken == validator.is_valid(value), (schema, text, is_taken)
            valid, invalid = valid + is_taken, invalid + (not is_taken)
        for reply in result.get("replies", []):
            if reply["finish_reason"] == "stop":
                assert "\ufffd" not in reply["text"] or kind == "random", reply
                validator.validate(json.loads(reply["text"], object_pairs_hook=without_repeats))
            finished, cut = finished + (reply["finish_reason"] == "stop"), cut + (reply["finish_reason"] != "stop")
    print(f"{name}, {kind}: {finished} valid replies, {cut} cut short; took {valid} documents, refused {invalid}")
    assert finished > cut


random.seed(1)
PYDANTIC = [(example.model_json_schema(), [example.model_dump(mode="json")] * 4) for example in EXAMPLES]
RANDOM = [(random_schema(2), [random_value(2) for _ in range(30)]) for _ in range(200)]
compare(GPT2, "random", PYDANTIC * 3 + RANDOM)
compare(SMOLLM2, "published", [*PYDANTIC, ({"type": "object"}, [{"a": [1]}])])
