"""Holds neap's Jinja to the one that Transformers configures, on random expressions and statements.

neap may refuse by name what Jinja renders, but may never give another text.
"""

import copy
import json
import os
import random
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from support.lua import luajit
from transformers.utils.chat_template_utils import _compile_jinja_template

# Renders each template twice: as text, and with the marks that tok:chat follows.
RUN = """
local neap, json = require "neap", require "neap.io.json"
local tok, job, results = neap.tokenizer.train("a", 256), json.read("load", arg[1]), {}
for i, template in ipairs(job.templates) do
  local options = { chat_template = template, variables = job.variables }
  local ok, text = pcall(tok.render, tok, { { role = "user" } }, options)
  if ok then assert(tok:decode(tok:chat({ { role = "user" } }, options)) == text, template) end
  results[i] = { ok, text }
end
print(json.encode(results))
"""

VARIABLES = {
    "s": " Éa b,ß\n東 ΟΣ 'x' <&>\u00a0",
    "t": 'a,b "c"\r\n\\ 🙂\x01',
    "w": "ab",
    "n": 7,
    "f": 2.0,
    "nothing": None,
    "xs": [3, 1.5, "b!", None, True, [1.0, "é"]],
    "ns": [3, -1, 2, 3],
    "ws": ["b.", "A.", "a.", "É"],
    "d": {"z": 1, "items": "i.", "a": {"b": [], "c": {}}, "É": False},
    "ds": [{"k": "b.", "v": 2}, {"k": "A.", "v": 1}, {"v": 2}],
}
ATOMS = [*VARIABLES, *VARIABLES, "missing", "none", "true", "False", "0", "1", "2", "-1", "-3", "0.1", "1e16", "1e-5"]
ATOMS += ["''", "'a'", "','", "' '", "'k'", "'v'", "'1_0'", "' 2.5 '", "'\\u00e9\\n\\q'", "'%s-%d'", "'{}{{'"]
ATOMS += ["[]", "{}", "()"]
OPERATORS = "+ + - * / // % ** ~ ~ == != < <= > >= in and or".split() + ["not in"]
FILTERS = """
string safe e trim trim(@) upper lower capitalize title replace(@,@) replace('a',@,1) indent indent(@,@,@)
format(@,@) tojson tojson(indent=n) tojson(indent=0) tojson(indent=w) tojson(ensure_ascii=true,sort_keys=true)
tojson(separators=(',',':')) float int int(@) abs length default(@) default(@,true) list items|list first last
reverse reverse|list join join(@) join(',','k') sort sort(reverse=true) sort(attribute=@) dictsort dictsort(true)
dictsort(by='value') unique|list min max max(attribute='v') sum sum(attribute=@) map('upper')|list
map(attribute=@)|list map(attribute='k',default=@)|join select|list select reject('in',@)|list selectattr('k')|list
selectattr(@,'==',@)|list rejectattr('k','defined')|first
""".split()
TESTS = """
defined undefined none boolean integer float number string mapping sequence iterable callable true false even odd
divisibleby(@) sameas(@) eq(@) lt(@) in(@)
""".split()
SUFFIXES = """
[@] [@] [@:] [:@] [@:@] [::-1] [@:@:@] .a .z .k .items() .keys() .values() .get(@) .get(@,@) .strip() .lstrip(@)
.rstrip(@) .split() .split(@) .split(@,1) .split(none,@) .rsplit(@,1) .rsplit(none,1) .partition(@) .splitlines()
.splitlines(true) .replace(@,@) .join(@) .startswith(@) .endswith((@,@)) .removeprefix(@) .removesuffix(@) .find(@)
.find(@,@) .rfind(@) .index(@) .count(@) .upper() .lower() .title() .capitalize() .isalpha() .isdigit() .isspace()
.isalnum() .format(@) .append(@) .pop .copy() .0 ['items']
""".split()
FORMS = ["(@)", "[@, @]", "(@,)", "{n and (@): @}", "not @", "-@", "(@ if @)", "@ if @ else @"]
FORMS += ["range(@)|list", "dict(@, k=@)"]
STATEMENTS = [
    "{{ @ }}",
    "{{ a }}{{ n }}",
    "{% set a = @ %}",
    "{% set n = a %}",
    "{% set a, n = w %}",
    "{% set space.a = @ %}{{ space.a }}",
    "{% set a | upper %}$${% endset %}",
    "{% if @ %}$${% elif @ %}${% else %}${% endif %}",
    "{% for a in ns %}$$${% endfor %}",
    "{% for a in ns if a != space.a %}${% set space.a = 2 %}{{ loop.index }}${% else %}${% endfor %}",
    "{% for n in ws %}{{ loop.last, loop.revindex, loop.previtem, loop.cycle(1, 2) }}${% endfor %}",
    "{% for a, b in d | items %}${% if @ %}{% break %}{% elif @ %}{% continue %}{% endif %}${% else %}!{% endfor %}",
    "{% macro m(a, b=n) %}$${{ b }}{% endmacro %}${{ m(@) }}{{ m(b=1) }}",
    "{% with a = @ %}$${% endwith %}",
    "{% filter trim %}$${% endfilter %}",
    "{% generation %}${% endgeneration %}",
    "{# a #}",
    "{% raw %} {{ a }}\n {% endraw %}",
]
SPACES = ["", "", "", " ", "\n", "\n  ", " \t", "x", "x\n", "\r\n", "\n\n", "\u00a0"]


def expression(depth: int) -> str:
    if depth == 0 or random.random() < 0.15:
        return random.choice(ATOMS)
    form = random.choice(
        [
            f"@ {random.choice(OPERATORS)} @",
            f"@|{random.choice(FILTERS)}",
            f"{random.choice(list(VARIABLES))}|{random.choice(FILTERS)}",
            f"(@ is {random.choice(['', 'not '])}{random.choice(TESTS)})",
            f"(n and (@)){random.choice(SUFFIXES)}",  # Jinja folds a bad slice of a constant to undefined
            random.choice(["s", "t", "xs", "d"]) + random.choice(SUFFIXES),
            random.choice(FORMS),
        ]
    )
    return re.sub("@", lambda _: expression(depth - 1), form)


def statement(depth: int) -> str:
    form = random.choice(STATEMENTS if depth else STATEMENTS[:6])
    signs = ["", "", "", "-", "+"]
    form = re.sub(r"\{[%#{]", lambda found: random.choice(SPACES) + found[0] + random.choice(signs), form)
    form = re.sub(r"[%#}]\}", lambda found: random.choice(["", "", "-"]) + found[0] + random.choice(SPACES), form)
    return re.sub("[@$]", lambda found: expression(0) if found[0] == "@" else statement(depth - 1), form)


def main() -> None:
    warnings.simplefilter("ignore")
    random.seed(os.environ.get("SEED", "1"))
    templates = [f"{{{{ {expression(random.randint(1, 3))} }}}}" for _ in range(12_000)]
    templates += ["{% set space = namespace(a=0) %}" + statement(2) + statement(1) for _ in range(1_500)]
    with tempfile.NamedTemporaryFile(suffix=".json") as job:
        Path(job.name).write_text(json.dumps({"templates": templates, "variables": VARIABLES}))
        results = json.loads(luajit(job.name, source=RUN))
    counts: Counter[str] = Counter()
    for template, (ok, text) in zip(templates, results, strict=True):
        if not ok and re.search("not supported|over the limit", text):
            counts["refused by name"] += 1
            continue
        try:
            expected = _compile_jinja_template(template).render(**copy.deepcopy(VARIABLES))  # indent may change a list
        except Exception:
            expected = None
        is_right = text == expected if ok else expected is None and ".lua" not in text
        counts["WRONG" if not is_right else "the same" if ok else "errors in both"] += 1
        if not is_right:
            print(f"{template!r}\n  neap:  {text!r}\n  Jinja: {expected!r}")
    print("jinja:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    assert not counts["WRONG"]


main()
