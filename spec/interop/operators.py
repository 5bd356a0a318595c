"""Runs the samples of PyTorch's OpInfo database through neap, and compares shapes, dtypes, values and gradients.

Each file in `operators/` is a family. It has ADAPTERS, by an operator's name or by "name/variant", and may have
LEFT_OUT, the names that neap lacks on purpose, by reason. PyTorch always computes on the CPU.
"""

import argparse
import faulthandler
import fnmatch
import inspect
import random
import runpy
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from support import bridge
from support.adapters import Op, Skip
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

# The least tolerance of each dtype that is rougher than float64.
ROUGH = {torch.float32: 2e-4, torch.complex64: 2e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


class Wrong(Exception):
    pass


def read_families() -> tuple[dict[str, Op], dict[str, str], dict[str, str]]:
    """The adapters, the reason for each name that is left out, and the family of each name."""
    adapters, reasons, families = {}, {}, {}
    for path in sorted(Path(__file__).with_suffix("").glob("*.py")):
        family = runpy.run_path(str(path))
        for key, adapter in family.get("ADAPTERS", {}).items():
            assert key not in adapters, f"{path.name} has a second adapter for {key}"
            adapters[key] = adapter if isinstance(adapter, Op) else Op(adapter)
            families[key.partition("/")[0]] = path.stem
        for reason, names in family.get("LEFT_OUT", {}).items():
            reasons.update(dict.fromkeys(names.split(), reason))
    return adapters, reasons, families


def leaves(value: object) -> list:
    return [leaf for leaf in tree_leaves(tuple(value) if isinstance(value, tuple) else value) if leaf is not None]


def brief(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(brief, value)) + "]"
    return repr(value)


def compare(what: str, ours: object, theirs: object, tolerance: float | None) -> None:
    """With no tolerance, only the shapes and dtypes."""
    if not isinstance(theirs, torch.Tensor):
        ours, theirs = (torch.tensor(complex(x), dtype=torch.complex128) for x in (ours, theirs))
    if brief(ours) != brief(theirs):
        raise Wrong(f"{what} is {brief(ours)}, not {brief(theirs)}")
    if tolerance is None or theirs.numel() == 0:
        return
    ours, theirs = ours.detach(), theirs.detach()
    agree = ours == theirs
    if theirs.is_floating_point() or theirs.is_complex():
        size = theirs.abs().double().nan_to_num(0, 0)
        limit = max(tolerance, ROUGH.get(theirs.dtype, 0)) * (size + 1e-3 * size.max().clamp(min=1))
        agree |= ((ours - theirs).abs() <= limit) | (ours.isnan() & theirs.isnan())
    if not agree.all():
        where = ~agree
        raise Wrong(f"{what} has {ours[where][:3].tolist()} for {theirs[where][:3].tolist()}, at {where.sum()} places")


def compare_gradients(ours: list, theirs: list, inputs: list[torch.Tensor], tolerance: float) -> bool:
    """Whether there were any."""
    pairs = [(a, b) for a, b in zip(ours, theirs) if isinstance(b, torch.Tensor) and b.requires_grad]
    if not pairs or not inputs:
        return False
    upstream = [torch.randn_like(b) for _, b in pairs]
    mine, wanted = (
        torch.autograd.grad(side, inputs, upstream, allow_unused=True, materialize_grads=True, retain_graph=True)
        for side in zip(*pairs)
    )
    for place, (a, b) in enumerate(zip(mine, wanted), 1):
        compare(f"gradient {place}", a.to_dense(), b.to_dense(), 10 * tolerance)
    return True


def check_signature(op: Op, arguments: tuple, options: dict) -> None:
    signature = inspect.signature(op.call)
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        unknown = [name for name in options if name not in signature.parameters]
        raise Skip(f"argument {unknown[0]}" if unknown else str(error)) from None


def check_sample(info: object, op: Op, sample: object) -> bool:
    """Whether it had gradients."""
    arguments, options = (sample.input, *sample.args), sample.kwargs
    check_signature(op, arguments, options)
    calls = bridge.Call.count
    ours = op.call(*arguments, **options)
    if bridge.Call.count != calls + 1:
        raise Wrong("an adapter must call neap once")
    theirs = (op.reference or info)(*arguments, **options)
    if op.view:
        ours, theirs = (op.view(side, *arguments, **options) for side in (ours, theirs))
    if len(leaves(ours)) != len(leaves(theirs)):
        raise Wrong(f"there are {len(leaves(ours))} results, not {len(leaves(theirs))}")
    for place, (a, b) in enumerate(zip(leaves(ours), leaves(theirs)), 1):
        compare(f"result {place}", a, b, op.tolerance if op.values else None)
    inputs = [x for x in leaves([arguments, options]) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (op.values and inputs):
        return False
    if not op.view:
        ours, theirs = map(sample.output_process_fn_grad, (ours, theirs))
    return compare_gradients(leaves(ours), leaves(theirs), inputs, op.tolerance)


class Tally:
    def __init__(self, settings: argparse.Namespace) -> None:
        self.settings = settings
        self.ran, self.wrong, self.skipped = Counter(), Counter(), defaultdict(Counter)
        self.with_gradients = 0

    def run_sample(self, info: object, op: Op, sample: object, dtype: str) -> None:
        try:
            if self.settings.compile and not op.compiles:
                raise Skip("reads values on the host, which compile refuses")
            self.with_gradients += check_sample(info, op, sample)
            self.ran[info.name] += 1
        except Skip as reason:
            self.skipped[str(reason)][info.name] += 1
        except Exception as error:
            # An op may refuse a dtype, if it says so.
            word = "complex" if "complex" in dtype else dtype
            if isinstance(error, bridge.LuaError) and "float" not in dtype and word in str(error):
                self.skipped[f"dtype {dtype}"][info.name] += 1
                return
            self.wrong[info.name] += 1
            if self.wrong[info.name] <= self.settings.show:
                named = [f"{key}={brief(value)}" for key, value in sample.kwargs.items()]
                given = ", ".join([*map(brief, (sample.input, *sample.args)), *named])
                print(f"WRONG {info.full_name}({given}): {error}", flush=True)

    def run_operator(self, info: object, op: Op) -> None:
        supported = {str(dtype).removeprefix("torch."): dtype for dtype in info.supported_dtypes("cpu")}
        names = [name for name in self.settings.dtypes.split(",") if name in supported]
        for name in ["float32"] if list(supported) == ["float32"] else names:
            dtype = supported[name]
            if self.settings.verbose:
                print(info.full_name, name, flush=True)
            torch.manual_seed(self.settings.seed)
            gradients = op.gradients and info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(info.sample_inputs_func(info, "cpu", dtype, gradients))
            random.Random(self.settings.seed).shuffle(samples)
            enough = self.ran[info.name] + self.settings.samples
            for sample in samples:
                if self.ran[info.name] < enough:
                    self.run_sample(info, op, sample, name)

    def report(self) -> None:
        for reason, names in sorted(self.skipped.items(), key=lambda entry: -entry[1].total()):
            print(f"skipped {names.total():5}  {reason}: {' '.join(names)}")
        skipped = sum(names.total() for names in self.skipped.values())
        print(f"{self.ran.total()} samples agree, {self.with_gradients} of them with gradients; ", end="")
        print(f"{skipped} skipped; {self.wrong.total()} wrong", *(f"{name} ({n})" for name, n in self.wrong.items()))


def read_settings() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="families, or operators' names, with * for any text")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--dtypes", default="float64,complex128,int64,bool")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most for each operator and dtype")
    parser.add_argument("--part", default="1/1", help="such as 2/4, the second quarter of the operators")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=3, help="how many wrong samples to print for each operator")
    parser.add_argument("--verbose", action="store_true", help="name each operator before it runs")
    return parser.parse_args()


def main() -> int:
    settings = read_settings()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    bridge.start(settings.device, settings.compile)
    adapters, reasons, families = read_families()
    names = sorted({info.name for info in op_db})
    part, parts = map(int, settings.part.split("/"))
    chosen = [
        name
        for name in sorted(families.keys() & names)
        if any(word == families[name] or fnmatch.fnmatchcase(name, word) for word in settings.only or ["*"])
    ][part - 1 :: parts]

    tally = Tally(settings)
    for info in op_db:
        op = adapters.get(f"{info.name}/{info.variant_test_name}", adapters.get(info.name))
        if op and info.name in chosen:
            tally.run_operator(info, op)
    tally.report()

    covered = [name for name in chosen if tally.ran[name] and not tally.wrong[name]]
    left_out = [name for name in names if name in reasons and name not in families]
    lists = {
        "no sample ran": [name for name in chosen if not tally.ran[name] and not tally.wrong[name]],
        "not in this version of PyTorch": sorted((families.keys() | reasons.keys()) - set(names)),
    }
    if not settings.only and parts == 1:
        for name in left_out:
            lists.setdefault(f"left out, {reasons[name]}", []).append(name)
        lists["UNLISTED"] = [name for name in names if name not in families and name not in reasons]
    for title, listed in lists.items():
        if listed:
            print(f"{title} ({len(listed)}):", *listed)
    print(f"neap covers {len(covered)} of the {len(names)} in PyTorch {torch.__version__} ({len(chosen)} tried)")
    return 1 if tally.wrong or lists.get("UNLISTED") or not covered else 0


if __name__ == "__main__":
    sys.exit(main())
