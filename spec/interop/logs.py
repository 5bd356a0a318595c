"""Checks that TensorBoard's own reader opens a log that neap wrote."""

import tempfile

from support.lua import luajit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

WRITE = """
local log = require("neap").tensorboard(arg[1])
for step = 1, 300 do log:write(step, { loss = step / 4, ["température/max"] = -step }) end
"""

with tempfile.TemporaryDirectory() as folder:
    luajit(folder, source=WRITE)
    events = EventAccumulator(folder).Reload()
    for name, factor in {"loss": 0.25, "température/max": -1}.items():
        found = [(event.step, event.value) for event in events.Scalars(name)]
        assert found == [(step, step * factor) for step in range(1, 301)], name
print("TensorBoard reads neap's log")
