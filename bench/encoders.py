"""Times MiniLM and ResNet-50 at inference on the CPU: neap, PyTorch and ONNX Runtime.

usage: encoders.py FOLDER [ROUNDS]

FOLDER keeps the exported models. Each engine has a process of its own, which is stopped while the
others take their short turns, so that all meet the same noise. A figure is the median of the turns'
medians. NEAP_THREADS sets the threads of all of them, and ENGINES picks some.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
CASES = [(MINILM, 1, 12), (MINILM, 16, 128), (RESNET, 1, 224), (RESNET, 8, 224)]
ENGINES = os.environ.get("ENGINES", "neap torch compiled onnxruntime neap-q8_0 onnxruntime-int8").split()
THREADS = int(os.environ.get("NEAP_THREADS", len(os.sched_getaffinity(0))))


def inputs_of(name: str, batch: int, length: int) -> dict:
    import numpy

    if name == RESNET:
        return {"pixel_values": numpy.random.randn(batch, 3, length, length).astype("float32")}
    ids = numpy.random.randint(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def torch_model(name: str):
    from transformers import AutoModel, AutoModelForImageClassification

    if name == RESNET:
        return AutoModelForImageClassification.from_pretrained(name).eval()
    return AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def export(folder: Path) -> None:
    """MiniLM gets ONNX Runtime's fusions for BERT, and its int8 form is quantised from that."""
    import torch
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    optimize_model(published, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(folder / "minilm.onnx"))
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(folder / "minilm.onnx", folder / "minilm-int8.onnx", extra_options=options)
    torch.onnx.export(
        torch_model(RESNET), (torch.randn(1, 3, 224, 224),), folder / "resnet.onnx", dynamo=False,
        input_names=["pixel_values"], dynamic_axes={"pixel_values": {0: "batch"}},
    )  # fmt: skip


def runner(engine: str, folder: Path, name: str, given: dict) -> Callable[[], object]:
    if engine.startswith("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        stem = ("resnet" if name == RESNET else "minilm") + engine.removeprefix("onnxruntime")
        session = onnxruntime.InferenceSession(folder / f"{stem}.onnx", options)
        return lambda: session.run(None, given)
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    model, tensors = torch_model(name), {key: torch.from_numpy(x) for key, x in given.items()}
    if name == RESNET:
        model = model.to(memory_format=torch.channels_last)
        tensors = {key: x.contiguous(memory_format=torch.channels_last) for key, x in tensors.items()}
    if engine == "compiled":
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    return lambda: model(**tensors)


def take_turns(run: Callable[[], object]) -> None:
    for _ in sys.stdin:
        run()
        times, end = [], time.perf_counter() + 0.2
        while time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        print(1e3 * statistics.median(times), flush=True)


def start(engine: str, folder: Path, case: tuple) -> subprocess.Popen:
    if engine.startswith("neap"):
        command = ["luajit", "bench/encoders.lua", *case, *engine.split("-")[1:]]
    else:
        command = [sys.executable, __file__, "--one", engine, folder, *case]
    worker = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    turn(worker)
    return worker


def turn(worker: subprocess.Popen) -> float:
    worker.send_signal(signal.SIGCONT)
    print(file=worker.stdin, flush=True)
    milliseconds = float(worker.stdout.readline())
    worker.send_signal(signal.SIGSTOP)
    return milliseconds


def main(folder: Path, rounds: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "resnet.onnx").exists():
        export(folder)
    for case in CASES:
        workers = {}
        try:
            for engine in ENGINES:
                if case[0] == MINILM or "8" not in engine:
                    workers[engine] = start(engine, folder, case)
            times = [[turn(worker) for worker in workers.values()] for _ in range(rounds)]
        finally:
            for worker in workers.values():
                worker.kill()
        figures = (f"{engine} {statistics.median(own):.2f}" for engine, own in zip(workers, zip(*times)))
        print(f"{case[0]} {case[1]} x {case[2]}, ms:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        engine, folder, name, batch, length = sys.argv[2:]
        take_turns(runner(engine, Path(folder), name, inputs_of(name, int(batch), int(length))))
    else:
        main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 21)
