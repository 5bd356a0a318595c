"""Models of one ONNX node, with random attributes and inputs."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, helper

# An operator, its opset, its inputs (None for one left out), how many outputs, and its attributes.
Node = tuple[str, int, list[np.ndarray | None], int, dict[str, object]]


class Maker:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random

    def pick(self, *choices: object):
        return choices[self.random.integers(len(choices))]

    def ints(self, low: int, high: int, count: int) -> list[int]:
        return self.random.integers(low, high + 1, count).tolist()

    def values(self, *shape: int) -> np.ndarray:
        """Eighths, whose sums and products are exact in any order."""
        return (self.random.integers(-16, 17, shape) / 8).astype(np.float32)

    def window(self, size: list[int]) -> dict[str, object]:
        sides = len(size)
        found = {"kernel_shape": size, "strides": self.ints(1, 3, sides)}
        if self.pick(True, False, False):
            found["strides"] = np.minimum(found["strides"], size).tolist()
            return {**found, "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        pads = [self.ints(0, side - 1, 1)[0] for side in size * 2]
        return {**found, "pads": pads, "dilations": self.ints(1, self.pick(1, 2), sides)}

    def convolution(self) -> Node:
        sides, group, name = self.pick(1, 2, 3), self.pick(1, 2), self.pick("Conv", "ConvTranspose")
        size = self.ints(1, 4, sides)
        found = {**self.window(size), "group": group}
        if name == "ConvTranspose" and "pads" in found:
            found["output_padding"] = [self.ints(0, stride - 1, 1)[0] for stride in found["strides"]]
        weight = self.values(2 * group, 2, *size)
        return name, 13, [self.values(2, 2 * group, *self.ints(7, 9, sides)), weight, self.values(2 * group)], 1, found

    def pool(self) -> Node:
        sides, name = self.pick(1, 2, 3), self.pick("MaxPool", "AveragePool", "LpPool")
        found = self.window(self.ints(1, 4, sides))
        if "pads" in found:
            found["ceil_mode"] = self.pick(0, 1)
        if name != "LpPool":
            found["storage_order" if name == "MaxPool" else "count_include_pad"] = self.pick(0, 1)
        return name, 22, [self.values(2, 2, *self.ints(7, 10, sides))], 1 + (name == "MaxPool"), found

    def resize(self) -> Node:
        places = self.pick("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
        found = {"mode": self.pick("nearest", "linear", "cubic"), "coordinate_transformation_mode": places}
        found["nearest_mode"] = self.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        if found["mode"] == "nearest" and places == "half_pixel_symmetric":
            found["mode"] = "linear"  # the middle sample lies on a boundary, where float32's rounding decides
        if found["mode"] == "cubic":
            found["exclude_outside"] = self.pick(0, 1)
        x = self.values(1, 2, *self.ints(4, 12, 2)) + 8
        if self.pick(True, False):
            return "Resize", 19, [x, None, None, np.array([1, 2, *self.ints(1, 20, 2)])], 1, found
        scales = np.array([1, 1, self.pick(0.5, 1.5, 2, 0.7), self.pick(1, 3, 0.75, 1.7)], np.float32)
        return "Resize", 19, [x, None, scales], 1, found

    def slice(self) -> Node:
        ends = [self.pick(-(2**63) + 1, 2**62, *self.ints(-8, 8, 4)) for _ in range(2)]
        steps = [self.pick(-3, -2, -1, 1, 2, 3) for _ in range(2)]
        lists = (self.ints(-8, 8, 2), ends, [self.pick(0, -3), -1], steps)
        return "Slice", 13, [self.values(5, 2, 6), *map(np.array, lists)], 1, {}

    def pad(self) -> Node:
        mode = self.pick("constant", "reflect", "edge", "wrap")
        inputs = [self.values(6, 7), np.array(self.ints(-1 if mode != "wrap" else 0, 3, 4)), self.values()]
        return "Pad", 19, [np.asarray(x) for x in inputs], 1, {"mode": mode}

    def recurrent(self) -> Node:
        name, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        found = {"hidden_size": 3, "direction": self.pick("forward", "reverse", "bidirectional")}
        sides = 1 + (found["direction"] == "bidirectional")
        if self.pick(True, False):
            found["clip"] = 0.5
        if name == "GRU":
            found["linear_before_reset"] = self.pick(0, 1)
        inputs = [self.values(4, 2, 5), *(self.values(sides, gates * 3, n) / 4 for n in (5, 3))]
        lengths = np.array(self.ints(0, 4, 2), np.int32)
        optional = [self.values(sides, gates * 6), lengths, self.values(sides, 2, 3)]
        optional += [self.values(sides, 2, 3), self.values(sides, 9) / 4] * (name == "LSTM")
        return name, 14, inputs + [self.pick(x, None) for x in optional], 2 + (name == "LSTM"), found

    def grid_sample(self) -> Node:
        found = {"mode": self.pick("linear", "nearest", "cubic"), "align_corners": self.pick(0, 1)}
        found["padding_mode"] = self.pick("zeros", "border", "reflection")
        return "GridSample", 20, [self.values(2, 2, 4, 5) + 8, self.values(2, 3, 4, 2) + 1 / 32], 1, found

    def integers(self) -> Node:
        name, found = self.pick(("Div", {}), ("Mod", {"fmod": 0}), ("Mod", {"fmod": 1}), ("Pow", {}))
        b = np.array(self.pick(2, 3) if name == "Pow" else self.pick(-3, 2, [4, -2, 7]), self.pick(np.int32, np.int64))
        return name, 15, [np.array(self.ints(-20, 20, 3), b.dtype), b], 1, found


def random_nodes(random: np.random.Generator, rounds: int) -> Iterator[tuple[ModelProto, dict[str, np.ndarray]]]:
    m = Maker(random)
    for make in [m.convolution, m.pool, m.resize, m.slice, m.pad, m.recurrent, m.grid_sample, m.integers] * rounds:
        name, opset, inputs, count, attributes = make()
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        feed = {key: x for key, x in zip(names, inputs) if key}
        code = helper.np_dtype_to_tensor_dtype
        declared = [helper.make_tensor_value_info(key, code(x.dtype), x.shape) for key, x in feed.items()]
        node = helper.make_node(name, names, [f"y{i}" for i in range(count)], **attributes)
        graph = helper.make_graph([node], name, declared, list(map(helper.make_empty_tensor_value_info, node.output)))
        yield helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed
