"""Checks sound files against soundfile, resampling against soxr, and features against Transformers."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr
from support.lua import luajit
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

WHISPER = "openai/whisper-tiny"
INTEGERS = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32"]
ENCODINGS = {
    "WAV": [*INTEGERS, "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610"],
    "WAVEX": [*INTEGERS, "FLOAT"],
    "RF64": ["PCM_16", "FLOAT"],
    "FLAC": ["PCM_S8", "PCM_16", "PCM_24"],
}
SAVED = {"int16": "PCM_16", "int24": "PCM_24", "int32": "PCM_32", "float32": "FLOAT"}

random = np.random.default_rng(1)


def run(folder: Path, expression: str, *inputs: np.ndarray) -> np.ndarray:
    """The value of a Lua expression, in which `x` lists the inputs."""
    np.savez(folder / "in.npz", *inputs, unused=np.zeros(1))
    source = f"""
        local neap = require "neap"
        local audio, given, x = neap.audio, neap.load(arg[1] .. "/in.npz"), {{}}
        for i = 1, {len(inputs)} do x[i] = given["arr_" .. i - 1] end
        neap.save(arg[1] .. "/out.npy", ({expression}) or neap.zeros(1))"""
    luajit(folder, source=source)
    return np.load(folder / "out.npy")


def voice(samples: int, rate: int = 16000) -> np.ndarray:
    """Gliding harmonics over faint noise, so that bands span Whisper's whole range."""
    times = np.arange(samples) / rate
    phase = 2 * np.pi * (140 * times + 9 * np.sin(3 * times))
    harmonics = sum(np.sin(k * phase) / k**2 for k in range(1, 12))
    return (0.4 * harmonics * np.sin(2 * times) ** 2 + 1e-4 * random.normal(size=samples)).astype("f4")


def distance(got: np.ndarray, wanted: np.ndarray) -> float:
    assert got.shape == wanted.shape, (got.shape, wanted.shape)
    return float(np.abs(got - wanted).max() / np.abs(wanted).max())


def check_files(folder: Path) -> None:
    for kind, encodings in ENCODINGS.items():
        for encoding in encodings:
            for order in ["FILE", "BIG"] if kind == "WAV" and encoding in INTEGERS else ["FILE"]:
                path, channels = folder / "sound", 1 if encoding == "GSM610" else 2
                soundfile.write(path, random.uniform(-1, 1, (150001, channels)), 22050, encoding, order, kind)
                with soundfile.SoundFile(path) as sound:
                    wanted = sound.read(sound.frames, dtype="float32", always_2d=True).T
                assert np.array_equal(run(folder, f"audio.load '{path}'"), wanted), (kind, encoding, order)
    x = random.uniform(-1.2, 1.2, (3, 100000)).astype("f4")
    for ending, encodings in {"wav": SAVED, "flac": ["int16", "int24"]}.items():
        for encoding in encodings:
            ours, theirs = folder / f"ours.{ending}", folder / f"theirs.{ending}"
            run(folder, f"audio.save('{ours}', x[1], 48000, {{ encoding = '{encoding}' }})", x)
            soundfile.write(theirs, x.T, 48000, SAVED[encoding])
            got, rate = soundfile.read(ours)
            assert rate == 48000 and soundfile.info(ours).subtype == SAVED[encoding]
            assert np.array_equal(got, soundfile.read(theirs)[0]), (ending, encoding)
    print("files: the samples are soundfile's, read and written")


def check_resampling(folder: Path) -> None:
    worst = 0.0
    for source, target in [(44100, 16000), (48000, 16000), (8000, 16000), (22050, 48000), (16001, 16000)]:
        x = random.uniform(-1, 1, (2, 300007)).astype("f4")
        got = run(folder, f"audio.resample(x[1], {source}, {target})", x)
        worst = max(worst, distance(got, soxr.resample(x.T, source, target).T))
    assert worst < 1e-5, worst
    print(f"resampling: within {worst:.1e} of soxr")


def check_spectrograms(folder: Path) -> None:
    worst, x = 0.0, voice(50000, 22050)
    for scale, fft, hop, mels in [("slaney", 400, 160, 40), ("htk", 1024, 256, 64), ("slaney", 2048, 512, 128)]:
        filters = mel_filter_bank(fft // 2 + 1, mels, 20, 9000, 22050, scale if scale == "slaney" else None, scale)
        options = f"mels = {mels}, fft = {fft}, low = 20, high = 9000, scale = '{scale}'"
        assert distance(run(folder, f"audio.mel_filters(22050, {{ {options} }})"), filters.T) < 1e-6
        wanted = spectrogram(x, window_function(fft), fft, hop, power=2.0, mel_filters=filters, log_mel="log10")
        got = run(folder, f"audio.log_mel(x[1], 22050, {{ {options}, hop = {hop} }})", x)
        worst = max(worst, distance(got, wanted))
    assert worst < 1e-5, worst
    print(f"log_mel: within {worst:.1e} of Transformers")


def check_whisper(folder: Path) -> None:
    extractors = {WHISPER: WhisperFeatureExtractor.from_pretrained(WHISPER)}
    for name, settings in {
        "large": {"feature_size": 128},
        "odd": {"n_fft": 511, "hop_length": 200, "chunk_length": 31, "sampling_rate": 24000, "padding_value": 0.1},
    }.items():
        extractors[str(folder / name)] = WhisperFeatureExtractor(**settings)
        extractors[str(folder / name)].save_pretrained(folder / name)
    worst = 0.0
    for source, extractor in extractors.items():
        rate, p = extractor.sampling_rate, f"audio.preprocessor('{source}')"
        short, long = [voice(77777), voice(480000) / 50, voice(3)], [voice(1234567), voice(500001)]
        stereo, path = np.stack([voice(200000, 44100), voice(200000, 44100) / 3]), folder / "stereo.flac"
        soundfile.write(path, stereo.T, 44100)
        mono = soxr.resample(soundfile.read(path, dtype="float32")[0].mean(1), 44100, rate)
        for got, sounds, options in [
            (run(folder, f"{p}(x)", *short), short, {}),
            (run(folder, f"{p}(x, {{ whole = true }})", *long), long, {"truncation": False, "padding": "longest"}),
            (run(folder, f"{p}('{path}')"), [mono], {}),
        ]:
            wanted = extractor(sounds, sampling_rate=rate, return_tensors="np", **options).input_features
            worst = max(worst, distance(got, wanted))
    assert worst < 1e-4, worst
    print(f"Whisper's features: within {worst:.1e} of Transformers")


with tempfile.TemporaryDirectory() as scratch:
    for check in check_files, check_resampling, check_spectrograms, check_whisper:
        check(Path(scratch))
