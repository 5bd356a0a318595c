"""Holds T5 and Whisper to Transformers: published weights from raw input to text, and tiny random models.

Arguments name the cases to run; the default is all. The speech comes from espeak-ng.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import torch
from safetensors.torch import load_file, save_file
from scipy.signal import resample_poly
from support.lua import luajit
from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    T5EncoderModel,
    T5ForConditionalGeneration,
    WhisperForConditionalGeneration,
)
from transformers.models.t5.modeling_t5 import T5Attention

HEAD = """
local neap = require "neap"
local json = require "neap.io.json"
local folder, source = arg[1], arg[2] or arg[1]
local model = neap.models.load(source)
local function listed(ids) return json.list((ids - 1):totable()) end
"""

# It saves the model twice: as it is, and with its gradients for weights.
TINY = """
local given = neap.load(folder .. "/given.safetensors")
local input, ids = given.features or given.ids + 1, given.decoder_ids + 1
local masks = { mask = given.mask, decoder_mask = given.decoder_mask }
local greedy = { max_tokens = 20, stop = {}, mask = given.mask, repetition_penalty = 3 }
neap.save(folder .. "/report.safetensors", {
  logits = model(input, ids),
  masked = model(input, ids, masks),
  compiled = neap.compile(function(a, b) return model(a, b, masks) end)(input, ids),
  greedy = neap.stack(model:generate(input, greedy)) - 1,
})
neap.models.save(folder .. "/saved", model)
neap.cross_entropy(model(input, ids, masks), given.labels + 1):backward()
for _, parameter in ipairs(model:parameters()) do
  parameter:detach():copy_(parameter.grad)
end
neap.models.save(folder .. "/gradients", model)
"""

ENCODER = """
local given = neap.load(folder .. "/given.safetensors")
neap.save(folder .. "/report.safetensors", { states = model(given.ids + 1, { mask = given.mask }) })
neap.models.save(folder .. "/saved", model)
"""

CREATE = """
local neap = require "neap"
local given, model = neap.load(arg[1] .. "/given.safetensors"), nil
if given.features then
  model = neap.models.Whisper { vocab = 90, width = 24, mels = 8, source_context = 20, layers = 1, start = 3 }
else
  model = neap.models.T5 { vocab = 90, width = 24, hidden = 40, heads = 2, layers = 2,
    gated = true, activation = "gelu", tied = false }
end
neap.models.save(arg[1], model)
neap.save(arg[1] .. "/report.safetensors", { logits = model(given.features or given.ids + 1, given.decoder_ids + 1) })
"""

BUCKET_TABLES = """
local neap = require "neap"
local tables = {}
for count = 4, 66 do
  for _, farthest in ipairs { 64, 100, 128, 256, 1000, 1024 } do
    local model = neap.models.T5 { vocab = 2, width = 1, hidden = 1, heads = 1, layers = 1,
      buckets = count, max_distance = farthest }
    for _, stack in ipairs { "encoder", "decoder" } do
      model[stack].relative.weight = neap.arange(0, count - 1):unsqueeze(2)
      local row = model[stack].relative(neap.tensor({ 1101 }, { dtype = "int64" }), 2201)
      tables[("%s %d %d"):format(stack, count, farthest)] = row:view(-1)
    end
  end
end
neap.save(arg[1] .. "/report.safetensors", tables)
"""

TEXTS = """
local tok, inputs, report = neap.tokenizer.load(source), {}, { ids = {}, alone = {}, together = {} }
local options = { max_tokens = 60, tokenizer = tok, details = true }
for i, text in ipairs(json.read("test", folder .. "/texts.json")) do
  inputs[i] = tok:encode(text, { add_special_tokens = true })
  report.ids[i], report.alone[i] = listed(inputs[i]), select(2, model:generate(inputs[i], options)).text
end
for i, ids in ipairs(model:generate(inputs, { max_tokens = 60 })) do
  report.together[i] = tok:decode(ids, { skip_special_tokens = true })
end
json.write("test", folder .. "/report.json", report)
local ids = neap.load(folder .. "/given.safetensors").decoder_ids + 1
neap.save(folder .. "/report.safetensors", { logits = model(inputs[#inputs]:unsqueeze(1), ids) })
neap.models.save(folder .. "/saved", model, { tokenizer = tok })
"""

SOUNDS = """
local report, prepare = {}, neap.audio.preprocessor(source)
for i, job in ipairs(json.read("test", folder .. "/jobs.json")) do
  local options = { language = job.language, task = job.task, timestamps = job.return_timestamps }
  local text, details = model:transcribe(job.path, options)
  report[i] = { text = text, segments = details.segments }
end
json.write("test", folder .. "/report.json", report)
local features = prepare { folder .. "/short.wav", folder .. "/german.wav" }
local ids, replies = neap.load(folder .. "/given.safetensors").decoder_ids + 1, model:generate(features)
neap.save(folder .. "/report.safetensors", { logits = model(features, ids),
  first = replies[1] - 1, second = replies[2] - 1 })
neap.models.save(folder .. "/saved", model, { tokenizer = neap.tokenizer.load(source), preprocessor = prepare })
"""

STORY = (
    "The river rose in the night, and by morning the lower field was under water. "
    "We moved the sheep to the hill behind the church. Nobody had seen such a flood for thirty years. "
    "The bridge was closed, so the children stayed at home and helped to carry the furniture upstairs. "
    "On the third day the rain stopped. The farmers walked along the bank and counted what they had lost. "
    "A week later the road was open again, and a lorry brought bread, milk and the newspapers. "
    "In the spring the council built a new wall, which is two metres high and made of stone. "
    "People still talk about that winter when they meet at the market on Saturday. "
    "Some of them say that it will happen again, and others say that the wall will hold. "
    "My grandmother keeps her boots beside the door, and she listens to the weather every evening. "
    "Last year she bought a small boat, and she has painted it red so that we can find her."
)
PROMPTS = [
    "translate English to German: The house is wonderful, and it costs 250 000 euros.",
    "translate English to French: Where is the café?",
    "Answer the question: what is the capital of Italy?",
    "summarize: " + STORY,
]
SPEECH = {
    "short": ("en-us", "The weather is fine today, so we will walk to the station. Please bring the tickets."),
    "german": ("de", "Guten Morgen, meine Damen und Herren. Heute ist das Wetter sehr schön."),
    "long": ("en-us", STORY),
}

SMALL_T5: dict[str, Any] = dict(
    vocab_size=90, d_model=24, d_kv=10, d_ff=40, num_layers=2, num_heads=3, decoder_start_token_id=0
)
SMALL_WHISPER: dict[str, Any] = dict(
    vocab_size=90, d_model=24, num_mel_bins=8, max_source_positions=20, max_target_positions=160, encoder_layers=2,
    decoder_layers=3, encoder_attention_heads=2, decoder_attention_heads=3, encoder_ffn_dim=40, decoder_ffn_dim=32,
    pad_token_id=89, bos_token_id=89, eos_token_id=89, decoder_start_token_id=2, init_std=0.2,
    begin_suppress_tokens=list(range(30, 80)), suppress_tokens=list(range(3, 20)),
)  # fmt: skip


def assert_near(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> float:
    assert ours.shape == theirs.shape, (name, ours.shape, theirs.shape)
    error = ((ours - theirs).abs().max() / theirs.abs().max()).item()
    assert error < 1e-4, (name, error)
    return error


def reload(kind: type[PreTrainedModel], folder: Path) -> Any:
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


def write_inputs(folder: Path, is_sound: bool) -> dict[str, torch.Tensor]:
    """The rows are longer than the farthest bucket, and padded at either end."""
    places = torch.arange(150)
    given = dict(decoder_ids=torch.randint(0, 89, (2, 150)), labels=torch.randint(0, 89, (2, 150)))
    given["decoder_mask"] = torch.stack([places < 140, (places < 4) | (places > 8)])
    if is_sound:
        given["features"] = torch.randn(2, 8, 40)
    else:
        given |= dict(ids=torch.randint(0, 89, (2, 150)), mask=torch.stack([places < 9, places > 5]))
    save_file(given, folder / "given.safetensors")
    return given


def tiny(model_type: str, settings: dict[str, Any], folder: Path) -> float:
    is_sound = model_type == "whisper"
    kind = WhisperForConditionalGeneration if is_sound else T5ForConditionalGeneration
    model: Any = kind(AutoConfig.for_model(model_type, **(SMALL_WHISPER if is_sound else SMALL_T5) | settings)).eval()
    if settings.get("tie_word_embeddings") is False and not is_sound:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(90, 24))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    given = write_inputs(folder, is_sound)
    luajit(folder, source=HEAD + TINY)
    ours, source = load_file(folder / "report.safetensors"), given["features" if is_sound else "ids"]
    ids, mask = given["decoder_ids"], {} if is_sound else dict(attention_mask=given["mask"].long())
    logits = model(source, decoder_input_ids=ids).logits
    masked = model(source, decoder_input_ids=ids, decoder_attention_mask=given["decoder_mask"].long(), **mask).logits
    errors = [assert_near(key, ours[key], x) for key, x in dict(logits=logits, masked=masked, compiled=masked).items()]
    saved = reload(kind, folder / "saved")
    assert_near("saved", saved(source, decoder_input_ids=ids).logits, logits)
    for each in (model, saved):
        greedy = each.generate(source, max_new_tokens=20, eos_token_id=1000, repetition_penalty=3.0, **mask)
        assert torch.equal(ours["greedy"], greedy[:, -20:]), (ours["greedy"], greedy)
    torch.nn.functional.cross_entropy(masked.flatten(0, 1), given["labels"].flatten()).backward()
    gradients = load_file(folder / "gradients" / "model.safetensors")
    for name, parameter in model.named_parameters():
        if "encoder.embed_positions" not in name:
            errors.append(assert_near(name, gradients[name], parameter.grad))
    return max(errors)


def encoder(folder: Path) -> float:
    model = T5EncoderModel(AutoConfig.for_model("t5", **SMALL_T5)).eval()
    model.save_pretrained(folder)
    given = write_inputs(folder, False)
    luajit(folder, source=HEAD + ENCODER)
    ours = load_file(folder / "report.safetensors")["states"]
    both = (model, reload(T5EncoderModel, folder / "saved"))
    return max(assert_near("states", ours, each(given["ids"], given["mask"].long())[0]) for each in both)


def buckets(folder: Path) -> float:
    luajit(folder, source=BUCKET_TABLES)
    for key, ours in load_file(folder / "report.safetensors").items():
        stack, count, farthest = key.split()
        offsets = torch.arange(-1100, 1101)
        theirs = T5Attention._relative_position_bucket(offsets, stack == "encoder", int(count), int(farthest))
        assert torch.equal(ours, theirs), key
    return 0


def created(kind: type[PreTrainedModel], folder: Path) -> float:
    given = write_inputs(folder, kind is WhisperForConditionalGeneration)
    luajit(folder, source=CREATE)
    theirs = reload(kind, folder)(given.get("features", given.get("ids")), decoder_input_ids=given["decoder_ids"])
    return assert_near("logits", load_file(folder / "report.safetensors")["logits"], theirs.logits)


@torch.no_grad()
def texts(name: str, folder: Path) -> float:
    model, tokenizer = T5ForConditionalGeneration.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    replies = [model.generate(ids, max_new_tokens=60) for ids in inputs]
    (folder / "texts.json").write_text(json.dumps(PROMPTS))
    save_file(dict(decoder_ids=replies[-1]), folder / "given.safetensors")
    luajit(folder, name, source=HEAD + TEXTS)
    ours = json.loads((folder / "report.json").read_text())
    assert ours["ids"] == [ids[0].tolist() for ids in inputs]
    theirs = [tokenizer.decode(reply[0], skip_special_tokens=True) for reply in replies]
    assert ours["alone"] == ours["together"] == theirs, (ours, theirs)
    logits = model(inputs[-1], decoder_input_ids=replies[-1]).logits
    saved = reload(T5ForConditionalGeneration, folder / "saved")
    assert torch.equal(saved.generate(inputs[0], max_new_tokens=60), replies[0])
    return assert_near("logits", load_file(folder / "report.safetensors")["logits"], logits)


def speak(folder: Path, name: str) -> Any:
    path, (voice, text) = folder / f"{name}.wav", SPEECH[name]
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, text], check=True)
    samples, rate = soundfile.read(path)
    soundfile.write(path, resample_poly(samples, 16000, rate) * 0.8, 16000)
    return soundfile.read(path, dtype="float32")[0]


@torch.no_grad()
def sounds(name: str, folder: Path) -> float:
    model, processor = WhisperForConditionalGeneration.from_pretrained(name), AutoProcessor.from_pretrained(name)
    samples, timed = {key: speak(folder, key) for key in SPEECH}, dict(return_timestamps=True)
    jobs: list[tuple[str, dict[str, Any]]] = [("short", {}), ("short", timed), ("long", timed)]
    if model.generation_config.is_multilingual:
        jobs += [("german", {}), ("german", dict(language="german", task="translate"))]
        jobs += [("german", dict(language="de") | timed)]
    (folder / "jobs.json").write_text(json.dumps([dict(path=f"{folder}/{key}.wav") | options for key, options in jobs]))
    prepare = partial(processor, sampling_rate=16000, return_tensors="pt")
    pair = prepare([samples["short"], samples["german"]]).input_features
    ids = model.generate(pair, return_dict_in_generate=True).sequences
    save_file(dict(decoder_ids=ids), folder / "given.safetensors")
    luajit(folder, name, source=HEAD + SOUNDS)
    for (key, options), ours in zip(jobs, json.loads((folder / "report.json").read_text()), strict=True):
        whole = dict(truncation=False, padding="longest") if key == "long" else {}
        theirs = model.generate(prepare(samples[key], **whole).input_features, return_segments=True, **options)
        text = processor.decode(theirs["sequences"][0], skip_special_tokens=True)
        assert ours["text"] == text, (key, options, ours["text"], text)
        if "return_timestamps" in options:
            times = [(round(each["start"].item(), 2), round(each["end"].item(), 2)) for each in theirs["segments"][0]]
            assert [(each["start"], each["finish"]) for each in ours["segments"]] == times, (ours, times)
    report, saved = load_file(folder / "report.safetensors"), reload(WhisperForConditionalGeneration, folder / "saved")
    for key, row in zip(("first", "second"), saved.generate(pair), strict=True):
        assert torch.equal(report[key], row[row != model.config.eos_token_id]), (report[key], row)
    return assert_near("logits", report["logits"], model(pair, decoder_input_ids=ids).logits)


GATED: dict[str, Any] = dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=1)
BUCKETS: dict[str, Any] = dict(
    feed_forward_proj="gated-silu", relative_attention_num_buckets=18, relative_attention_max_distance=81
)
CASES: dict[str, Callable[[Path], float]] = {
    "t5": partial(tiny, "t5", {}),
    "t5_gated": partial(tiny, "t5", GATED),
    "t5_buckets": partial(tiny, "t5", BUCKETS),
    "t5_bucket_edges": buckets,
    "t5_encoder": encoder,
    "t5_created": partial(created, T5ForConditionalGeneration),
    "whisper": partial(tiny, "whisper", {}),
    "whisper_untied": partial(tiny, "whisper", dict(tie_word_embeddings=False, activation_function="relu")),
    "whisper_created": partial(created, WhisperForConditionalGeneration),
    "t5-small": partial(texts, "google-t5/t5-small"),
    "flan-t5-small": partial(texts, "google/flan-t5-small"),
    "whisper-tiny": partial(sounds, "openai/whisper-tiny"),
    "whisper-tiny.en": partial(sounds, "openai/whisper-tiny.en"),
}

for case in sys.argv[1:] or CASES:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as place:
        print(f"{case}: within {CASES[case](Path(place)):.1e} of the largest value", flush=True)
