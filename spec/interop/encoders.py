"""Holds BERT and its kin, ViT, ResNet and pooling to Transformers and sentence-transformers.

Arguments name the parts to run. The default is all but `large`, which downloads 2.8 GB more.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.datasets import images
from support.lua import ROOT, TEXT, luajit
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, pipeline

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PHOTOS = [str(Path(images.__file__).parent / name) for name in ("china.jpg", "flower.jpg")]
SENTENCES = ["Wolfgang Müller of Siemens loves New York.", "A dull, overlong film", "東京 ÉCOLE 🙂", " Hi ", ""]

PRELUDE = """
local neap = require "neap"
local folder, task = arg[1], arg[2]
local given = neap.load(folder .. "/given.safetensors")
local function call(model)
  if given.pixels then return model(given.pixels) end
  return model(given.ids + 1, { mask = given.mask, types = given.types and given.types + 1 })
end
local function load(options)
  options = options or {}
  options.task = task
  return neap.models.load(folder, options)
end
"""

# It saves the model with its gradients for weights, too.
RUN = """
local model = load()
local report = {
  eager = call(model),
  compiled = neap.compile(function() return call(model) end)(),
  half = call(load { dtype = "bfloat16" }):to "float32",
}
neap.models.save(folder .. "/saved", model)
if model.tokens or model.patches then
  neap.quantize(model, "q8_0")
  report.quantized = call(model)
  neap.models.save(folder .. "/rounded", model)
end
for _, way in ipairs { "eager", "recompute", "compiled" } do
  model = load { recompute = way == "recompute" }
  model:train()
  local function step() (call(model) * given.upstream):sum():backward() end
  (way == "compiled" and neap.compile(step) or step)()
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():copy_(parameter.grad or parameter * 0)
  end
  neap.models.save(folder .. "/" .. way, model)
end
neap.save(folder .. "/report.safetensors", report)
"""

ADAPT = """
local model = neap.lora.attach(load())
for _, parameter in ipairs(model:parameters()) do
  if parameter.requires_grad then parameter:detach():copy_(neap.randn(parameter.shape) / 10) end
end
neap.lora.save(folder .. "/ours", model)
neap.save(folder .. "/report.safetensors", {
  ours = call(model),
  attached = call(neap.lora.load(folder .. "/theirs", load())),
  merged = call(neap.models.load(folder .. "/theirs", { task = task })),
})
"""

# A new head learns, and the model is saved without one of its blocks and with more tokens.
TUNE = """
local model = load { labels = { "x", "y", "z", "w" } }
local blocks = model.blocks or model.stages[2]
table.remove(blocks)
if model.tokens then model.tokens.weight = neap.nn.parameter(model.tokens.weight:detach():pad(1, 0, 3)) end
model:train()
local opt, first, last = neap.optim.AdamW(model:parameters(), { lr = 3e-3 }), nil, nil
local step = neap.compile(function()
  local loss = neap.cross_entropy(call(model), neap.arange(1, 3))
  opt:zero_grad()
  loss:backward()
  opt:step()
  return loss
end)
for _ = 1, 40 do
  last = step():item()
  first = first or last
end
assert(last < first / 3, last)
model:eval()
neap.models.save(folder .. "/tuned", model)
neap.save(folder .. "/report.safetensors", { logits = call(model) })
"""

EMBED = """
local neap, json = require "neap", require "neap.io.json"
local embed = neap.models.embedder(arg[1])
neap.save(arg[2] .. "/report.safetensors", { vectors = embed(json.decode(arg[3]), json.decode(arg[4])) })
neap.models.save(arg[2] .. "/saved", embed.model, { tokenizer = embed.tokenizer })
"""

STATES = """
local neap, json = require "neap", require "neap.io.json"
local model, inputs = neap.models.load(arg[1], { task = arg[4] }), json.decode(arg[3])
local report = model.tokens and neap.tokenizer.load(arg[1]):batch(inputs) or {}
report.output = neap.no_grad(function()
  if not model.tokens then return model(neap.image.preprocessor(arg[1])(inputs)) end
  return model(report.ids, { mask = report.mask, types = report.types })
end)
neap.save(arg[2] .. "/report.safetensors", report)
"""

SMALL: dict[str, Any] = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
WORDS: dict[str, Any] = dict(vocab_size=97, max_position_embeddings=14)
STAGES: dict[str, Any] = dict(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 2])
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("bert", SMALL | WORDS | NO_DROPOUT | dict(type_vocab_size=3, hidden_act="gelu_new", layer_norm_eps=1e-3)),
    "distilbert": ("distilbert", WORDS | dict(dim=32, hidden_dim=64, n_layers=2, n_heads=4, activation="relu")),
    "roberta": ("roberta", SMALL | WORDS | NO_DROPOUT | dict(hidden_act="silu")),
    "xlm-roberta": ("xlm-roberta", SMALL | WORDS | NO_DROPOUT | dict(type_vocab_size=1, pad_token_id=0)),
    "vit": ("vit", SMALL | dict(image_size=24, patch_size=8)),
    "vit_oblong": ("vit", SMALL | dict(image_size=[24, 16], patch_size=[8, 4], qkv_bias=False, num_channels=1)),
    "resnet_basic": ("resnet", STAGES | dict(layer_type="basic", downsample_in_first_stage=True)),
    "resnet_bottleneck": ("resnet", STAGES),
    "resnet_early": ("resnet", STAGES | dict(downsample_in_bottleneck=True)),
}
CLASSES = {
    "feature-extraction": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
    "image-feature-extraction": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
}
HEADS: dict[str, dict[str, Any]] = {
    "text-classification": dict(task_type="SEQ_CLS"),
    "token-classification": dict(task_type="TOKEN_CLS"),
    "question-answering": dict(task_type="QUESTION_ANS"),
    "image-classification": dict(modules_to_save=["classifier"]),
}


def load(source: Path | str, task: str) -> PreTrainedModel:
    model, notes = getattr(transformers, CLASSES[task]).from_pretrained(source, output_loading_info=True)
    assert isinstance(source, str) or not any(notes.values()), notes
    return model.eval()


def expect_near(name: object, ours: Any, theirs: Any, tolerance: float = 1e-4) -> float:
    ours, theirs = torch.as_tensor(ours).detach(), torch.as_tensor(theirs).detach()
    assert ours.shape == theirs.shape, (name, ours.shape, theirs.shape)
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    assert error < tolerance, f"{name} is off by {error}"
    return error


def save_random(folder: Path, case: str, task: str, **more: Any) -> dict[str, torch.Tensor]:
    """Returns its inputs: a whole row, one padded on the right, and one on the left."""
    family, fields = CASES[case]
    config = AutoConfig.for_model(family, **fields | more, num_labels=2 if task == "question-answering" else 3)
    config.dropout = config.attention_dropout = config.qa_dropout = config.seq_classif_dropout = 0.0
    model = getattr(transformers, CLASSES[task]).from_config(config)
    for name, x in model.state_dict().items():
        if x.is_floating_point():
            x += (torch.rand_like(x) if name.endswith("running_var") else torch.randn_like(x)) / 8
    model.save_pretrained(folder)
    if task.startswith("image"):
        given = {"pixels": torch.randn(3, config.num_channels, 24, 16 if case == "vit_oblong" else 24)}
    else:
        mask = torch.tensor([[1] * 12, [1] * 7 + [0] * 5, [0] * 3 + [1] * 9]).bool()
        given = {"ids": torch.randint(2, 97, (3, 12)).where(mask, config.pad_token_id), "mask": mask}
        if family != "distilbert":
            given["types"] = torch.randint(config.type_vocab_size, (3, 12))
    save_file(given, folder / "given.safetensors")
    return given


def call(model: torch.nn.Module, given: dict[str, torch.Tensor]) -> torch.Tensor:
    names = {"pixels": "pixel_values", "ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    if isinstance(model, peft.PeftModel):
        model = model.base_model  # its wrapper for questions drops the token types
    output = model(**{theirs: given[ours] for ours, theirs in names.items() if ours in given})
    return torch.stack(output[:2], -1) if "start_logits" in output else output[0]


def check_gradients(folder: Path, task: str, given: dict[str, torch.Tensor]) -> float:
    model, worst = load(folder, task).train(), 0.0
    for part in model.modules():
        if isinstance(part, torch.nn.Embedding):
            part.padding_idx = None  # neap freezes no row
    (call(model, given) * given["upstream"]).sum().backward()
    largest = max(x.grad.abs().max() for x in model.parameters() if x.grad is not None)
    for way in "eager", "recompute", "compiled":
        ours = load(folder / way, task).state_dict()
        for name, x in model.named_parameters():
            if x.grad is not None and x.grad.abs().max() > largest * 1e-4:  # a key's bias has only rounding
                worst = max(worst, expect_near((way, name), ours[name], x.grad, 1e-3))
        for name, x in model.named_buffers():
            if "normalization" in name:
                expect_near((way, name), ours[name], x)
    return worst


def check_adapters(folder: Path, task: str, given: dict[str, torch.Tensor]) -> None:
    base = load(folder, task)
    names = [name for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)]
    targets = [name for name in names if re.search(r"\.\d+\..*(query|value|q_lin|dense|lin2|[qv]_proj|fc2)$", name)]
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=targets, **HEADS.get(task, {})))
    for x in theirs.parameters():
        if x.requires_grad:
            x.data.normal_(std=0.1)
    theirs.save_pretrained(folder / "theirs")
    luajit(folder, task, source=PRELUDE + ADAPT)
    report = load_file(folder / "report.safetensors")
    for way in "attached", "merged":
        expect_near(way, report[way], call(theirs, given))
    expect_near("ours", report["ours"], call(peft.PeftModel.from_pretrained(load(folder, task), folder / "ours"), given))
    if task in HEADS:  # the same adapter brings its head to a base that has none
        load(folder, task).base_model.save_pretrained(folder / "bare")
        settings = folder / "theirs/adapter_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | dict(base_model_name_or_path=f"{folder}/bare")))
        script = 'neap.save(folder .. "/report.safetensors", { x = call(neap.models.load(folder .. "/theirs")) })'
        luajit(folder, task, source=PRELUDE + script)
        expect_near("brought", load_file(folder / "report.safetensors")["x"], call(theirs, given))


def check_task(folder: Path, case: str, task: str) -> tuple[float, float]:
    given = save_random(folder, case, task)
    output = call(load(folder, task), given)
    given["upstream"] = torch.randn_like(output)
    save_file(given, folder / "given.safetensors")
    luajit(folder, task, source=PRELUDE + RUN)
    report = load_file(folder / "report.safetensors")
    error = max(expect_near(way, report[way], output) for way in ("eager", "compiled"))
    expect_near("bfloat16", report["half"], output, 0.1)
    expect_near("saved", call(load(folder / "saved", task), given), output, 1e-6)
    if "quantized" in report:
        expect_near("q8_0", report["quantized"], output, 0.1)
        expect_near("rounded", report["quantized"], call(load(folder / "rounded", task), given), 0.05)
    slope = check_gradients(folder, task, given)
    if not case.startswith("resnet"):
        check_adapters(folder, task, given)
    return error, slope


def check_case(folder: Path, case: str) -> None:
    sees = "vocab_size" not in CASES[case][1]
    tasks = [task for task in CLASSES if task.startswith("image") == sees]
    errors, slopes = zip(*(check_task(folder / task, case, task) for task in tasks))
    for start in tasks[:2] + tasks[4:]:
        luajit(folder / start, tasks[1], source=PRELUDE + TUNE)
        tuned, given = load(folder / start / "tuned", tasks[1]), load_file(folder / start / "given.safetensors")
        expect_near("tuned", load_file(folder / start / "report.safetensors")["logits"], call(tuned, given))
        assert tuned.config.id2label == dict(enumerate("xyzw"))
    print(f"encoders: {case} is within {max(errors):.1e} in {len(tasks)} tasks, and its gradients {max(slopes):.1e}")


def check_sentences(source: Path | str, folder: Path, texts: list[str], **options: str) -> float:
    luajit(source, folder, json.dumps(texts), json.dumps(options), source=EMBED)
    ours = load_file(folder / "report.safetensors")["vectors"]
    loaded = (SentenceTransformer(str(place), device="cpu") for place in (source, folder / "saved"))
    return max(expect_near((source, options), ours, theirs.encode(texts, **options)) for theirs in loaded)


def pooling(folder: Path) -> None:
    tok = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
    save_random(folder / "base", "bert", "feature-extraction", vocab_size=len(tok), max_position_embeddings=40)
    tok.save_pretrained(folder / "base")
    texts, every = [*SENTENCES, "many words " * 40], modules.Pooling.POOLING_MODES
    for number, modes in enumerate([*every, every, every[::-1]]):
        steps = [modules.Transformer(str(folder / "base"), max_seq_length=20 + number)]
        steps.append(modules.Pooling(32, modes, include_prompt=number % 3 > 0))
        if number == 7:
            steps += [modules.Dense(192, 9), modules.Dense(9, 7, False, None), modules.Normalize()]
        prompts = dict(prompts={"query": "Find this: ", "other": "Or "}, default_prompt_name="other")
        made = SentenceTransformer(modules=steps, device="cpu", truncate_dim=5 if number == 7 else None, **prompts)
        made.save(str(folder / "new"), create_model_card=False)
        check_sentences(folder / "new", folder, texts, **(dict(prompt_name="query") if number % 2 else {}))
    check_sentences(folder / "base", folder, texts, prompt="So ")
    made = SentenceTransformer(modules=steps[:2], device="cpu")
    made.save(str(folder / "old"), create_model_card=False)
    (folder / "old/sentence_bert_config.json").unlink()
    (folder / "old/sentence_roberta_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    (folder / "old/1_Pooling/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode_cls_token": true}')
    check_sentences(folder / "old", folder, texts)
    print("encoders: every pooling, dense steps and prompts are sentence-transformers', in new and old folders")


def command(*words: object, lines: str | None = None, **environment: str) -> list[dict]:
    words, environment = ["bin/neap", *map(str, words), "--device", "cpu"], os.environ | environment
    done = subprocess.run(words, input=lines, cwd=ROOT, env=environment, text=True, check=True, stdout=subprocess.PIPE)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def cache(folder: Path) -> None:
    """Each side fills a cache, and the other uses it offline."""
    script = "from sentence_transformers import *; import sys; print(SentenceTransformer(sys.argv[1]).encode('a').tolist())"
    for first in "neap", "python":
        vectors = []
        for side in first, "python" if first == "neap" else "neap":
            settings = dict(HF_HUB_CACHE=str(folder / first), HF_HUB_OFFLINE="0" if side == first else "1")
            if side == "neap":
                vectors.append(command("embed", "--model", MINILM, "a", **settings)[0]["embedding"])
            else:
                python = [sys.executable, "-c", script, MINILM]
                vectors.append(json.loads(subprocess.check_output(python, env=os.environ | settings)))
        expect_near(first, *vectors)
    print("encoders: neap and sentence-transformers work offline from each other's cache")


def check_outputs(folder: Path, name: str, task: str) -> None:
    inputs = PHOTOS if task.startswith("image") else SENTENCES
    luajit(name, folder, json.dumps(inputs), task, source=STATES)
    report = load_file(folder / "report.safetensors")
    if task.startswith("image"):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        given = processor([Image.open(path) for path in inputs], return_tensors="pt")
    else:
        given = AutoTokenizer.from_pretrained(name)(inputs, padding=True, return_tensors="pt")
        assert torch.equal(report["ids"] - 1, given["input_ids"]), "the ids differ"
    with torch.no_grad():
        error = expect_near(name, report["output"], load(name, task)(**given)[0])
    print(f"encoders: {name} is within {error:.1e} for {task}")


def check_labels(name: str, task: str, inputs: list[str], query: str | None = None) -> None:
    ours = command("classify", "--model", name, *(["--query", query] if query else []), *inputs)
    more: dict[str, Any] = dict(aggregation_strategy="simple") if task.startswith("token") else dict(top_k=5)
    theirs = pipeline(task, name, device="cpu", **more)([dict(text=query, text_pair=x) for x in inputs] if query else inputs)
    for text, line, wanted in zip(inputs, ours, theirs, strict=True):
        for label, other in zip(line["labels"], wanted, strict=True):
            assert label["label"] == other.get("label", other.get("entity_group")), (label, other)
            assert abs(label["score"] - other["score"]) < 1e-4, (label, other)
            assert "start" not in other or label["text"] == text[other["start"] : other["end"]], (label, other)
    print(f"encoders: neap classify gives the pipeline's labels for {name}")


def paragraphs(count: int) -> list[str]:
    texts = [" ".join(text[:2000].split()) for text in TEXT.read_text(errors="replace").split("\n\n")]
    return [text for text in texts if text][:count]


def real(folder: Path) -> None:
    texts = [*SENTENCES, *paragraphs(40), "many words " * 400]
    print(f"encoders: {MINILM} is within {check_sentences(MINILM, folder, texts):.1e}")
    ours = torch.tensor([line["embedding"] for line in command("embed", "--model", MINILM, lines="\n".join(texts))])
    expect_near("neap embed", ours, load_file(folder / "report.safetensors")["vectors"])
    lines = command("embed", "--model", MINILM, "--quantize", "q8_0", lines="\n".join(texts))
    cosine = float((ours * torch.tensor([line["embedding"] for line in lines])).sum(1).min())
    assert cosine > 0.995, cosine
    print(f"encoders: in q8_0, its vectors have a cosine of {cosine:.4f} or more with those")
    for name, task, inputs, query in [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", SENTENCES, None),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification", SENTENCES[:4], "Who likes New York?"),
        ("microsoft/resnet-50", "image-classification", PHOTOS, None),
    ]:
        check_outputs(folder, name, task)
        check_labels(name, task, inputs, query)


def large(folder: Path) -> None:
    for name in "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base":
        for task in "feature-extraction", "fill-mask":
            check_outputs(folder, name, task)
    for name, task, inputs in [
        ("dslim/bert-base-NER", "token-classification", SENTENCES[:4] + paragraphs(20)),
        ("google/vit-base-patch16-224", "image-classification", PHOTOS),
    ]:
        check_outputs(folder, name, task)
        check_labels(name, task, inputs)


@contextmanager
def serving() -> Iterator[tuple[subprocess.Popen, openai.OpenAI]]:
    words = ["bin/neap", "serve", "--model", MINILM, "--port", "0", "--device", "cpu", "--quiet", "--drain-seconds", "300"]
    os.environ["no_proxy"] = "127.0.0.1"
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            yield process, openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        finally:
            process.kill()


def served(_: Path) -> None:
    theirs, texts = SentenceTransformer(MINILM, device="cpu"), SENTENCES[:4]
    ids = [theirs.tokenizer(text)["input_ids"] for text in texts]
    with serving() as (process, client), ThreadPoolExecutor() as pool:

        def embed(given: Any, **fields: Any) -> list[list[float]]:
            return [entry.embedding for entry in client.embeddings.create(model=MINILM, input=given, **fields).data]

        for vectors in embed(texts), embed(ids), embed(texts, encoding_format="float"), embed(texts[0]) + embed(ids[1:]):
            expect_near("served", vectors, theirs.encode(texts))
        expect_near("cut", embed(texts, dimensions=50), theirs.encode(texts, truncate_dim=50, normalize_embeddings=True))
        answer = client.embeddings.create(model=MINILM, input=texts, encoding_format="float")
        assert type(answer).model_validate(answer.to_dict()).usage.total_tokens == sum(map(len, ids))
        for kind, request in [
            (openai.BadRequestError, lambda: embed("word " * 255)),
            (openai.BadRequestError, lambda: embed("a", dimensions=385)),
            (openai.NotFoundError, lambda: client.chat.completions.create(model=MINILM, messages=[])),
        ]:
            assert isinstance(pool.submit(request).exception(), kind)
        many = pool.submit(embed, ["word " * 30] * 500)
        while not client.get(str(client.base_url).replace("v1/", "health"), cast_to=object)["running"]:
            assert not many.done()
        expect_near("meanwhile", embed(texts), theirs.encode(texts))
        assert not many.done(), "a small request waited for a large one"
        process.send_signal(signal.SIGTERM)
        assert len(many.result()) == 500 and process.wait(30) == 0
    print("encoders: the openai client gets sentence-transformers' vectors, also beside a large request")


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for chosen in sys.argv[1:] or [*CASES, "pooling", "real", "cache", "served"]:
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as scratch:
        check_case(Path(scratch), chosen) if chosen in CASES else globals()[chosen](Path(scratch))
