local expect = require "spec.support.expect"
local neap = require "neap"

local tok = neap.tokenizer.train("", 256)

local function render(template, variables)
  return tok:render({ { role = "user" } }, { chat_template = template, variables = variables })
end

local function gives(cases)
  for template, text in pairs(cases) do
    assert.equal(text, render(template), template)
  end
end

local function refuses(cases)
  for template, message in pairs(cases) do
    expect.error(function() render(template) end, message)
  end
end

describe("Jinja", function()
  it(
    "trims white space round tags as Transformers has it",
    function()
      gives {
        ["  {% if true %}\n  a\n  {% endif %}\nb\n"] = "  a\nb",
        ["a \n{{- 1 -}}\u{a0}\n b {#- c #}\nd"] = "a1bd",
        ["  {%+ if true +%}\na{% endif %}  {{ 1 }}\r\n\r\n"] = "  \na  1\n",
        ["{% raw %}{{ a }}{% endraw %}{{ '}}' }}{{ {'a': {}} }}"] = "{{ a }}}}{'a': {}}",
      }
    end
  )

  it(
    "prints and computes as Python does",
    function()
      gives {
        ["{{ [1, 2.0, none, true, 'it\\'s', ('\\n',), {'a': x}] }}"] = [=[[1, 2.0, None, True, "it's", ('\n',), {'a': Undefined}]]=],
        ["{{ 1 / 3, 1e16, 1e15, 0.00001, 4 / 2 }}"] = "(0.3333333333333333, 1e+16, 1000000000000000.0, 1e-05, 2.0)",
        ["{{ -7 // 2, -7 % 3, 2 ** 10, true + 1, 1 == 1.0 }}"] = "(-4, 2, 1024, 2, True)",
        ["{{ 1 < 2 < 2, 0 or 'a', '' and 1, 'b' not in 'abc', 1 ~ 2 * 3 }}"] = "(False, 'a', '', False, '16')",
        ["{{ '%s: %03d' % ('a', 7) }} {{ '{1}{0}{{'.format(1, 2) }}"] = "a: 007 21{",
        ["{{ 'a'|safe + '<' }} {{ 'a'|safe ~ '<' }}"] = "a&lt; a<",
      }
    end
  )

  it(
    "counts, cuts and changes the case of characters, not bytes",
    function()
      gives {
        ["{{ 'é東🙂'|length }}{{ 'é東🙂'[1] }}{{ 'é東🙂'[::-1] }}{{ 'é東🙂'.find('🙂') }}"] = "3東🙂東é2",
        ["{{ '\u{3000} a\u{a0}'|trim }}{{ 'éaè'.strip('é') }}"] = "aaè",
        ["{{ 'straße'|upper }} {{ 'ΟΣ Σ'|lower }} {{ 'élan vital'|title }}"] = "STRASSE ος σ Élan Vital",
        ["{{ ' a  b '.split(), 'a,b,c'.rsplit(',', 1), ['\u{a0}é'] }}"] = [=[(['a', 'b'], ['a,b', 'c'], ['\xa0é'])]=],
      }
    end
  )

  it(
    "writes JSON with Transformers' tojson",
    function()
      gives {
        ["{{ {'b': [1.0, none], 'a': '<é\"'}|tojson }}"] = [[{"b": [1.0, null], "a": "<é\""}]],
        ["{{ {'b': [], 'a': [1]}|tojson(indent=1, sort_keys=true) }}"] = '{\n "a": [\n  1\n ],\n "b": []\n}',
        ["{{ ['🙂', 1]|tojson(ensure_ascii=true, separators=(',', ':')) }}"] = [=[["\ud83d\ude42",1]]=],
      }
    end
  )

  it("filters collections", function()
    local rows = "{% set r = [{'k': 'b', 'v': 2}, {'k': 'A', 'v': 1}, {'v': 2}] %}"
    gives {
      [rows .. "{{ r|selectattr('k')|sort(attribute='k')|join('-', 'k') }}"] = "A-b",
      [rows .. "{{ r|map(attribute='v')|unique|list, r|sum('v') }}"] = "([2, 1], 5)",
      [rows .. "{{ r|rejectattr('v', 'eq', 2)|first|dictsort }}"] = "[('k', 'A'), ('v', 1)]",
      ["{{ {'items': {'type': 1}}.items.type is defined }}"] = "False",
      ["{{ 'full' if []|select }} {{ x|default(3) }} {{ ''|default(4, true) }}"] = "full 3 4",
      ["{{ {'items': 1}['items'] }} {{ {'items': 1}.items()|list }}"] = "1 [('items', 1)]",
    }
  end)

  it("scopes variables as Jinja does", function()
    gives {
      ["{% set a = 1 %}{% for i in 'xy' %}{{ a }}{% set a = 2 %}{% endfor %}{{ a }}"] = "111",
      ["{% set n = namespace(a=0) %}{% for i in range(9) if n.a < 2 %}{% set n.a = n.a + 1 %}{{ i }}{% endfor %}"] = "01",
      ["{% for i in 'abcd' %}{% if loop.first %}{% continue %}{% endif %}{{ loop.previtem }}{% if i == 'c' %}{% break %}{% endif %}{% endfor %}"] = "ab",
      ["{% for a, b in [] %}{% else %}none{% endfor %}"] = "none",
      ["{% macro f(n, s='!') %}{{ n }}{{ f(n - 1) if n else s }}{% endmacro %}{{ f(2) }}"] = "210!",
      ["{% set a | upper %}b{% endset %}{% with a = a * 2 %}{{ a }}{% endwith %}{{ a }}"] = "BBB",
    }
    local late = "{% for i in 'x' %}{{ a }}{% endfor %}"
    assert.same(
      { "1", "" },
      { render(late, { a = 1 }), render(late .. "{% set a = 2 %}", { a = 1 }) }
    )
  end)

  it("gives the date", function()
    local before, year = os.date "%Y", render "{{ strftime_now('%Y') }}"
    assert.is_true(year == before or year == os.date "%Y")
  end)

  it(
    "names the line of a mistake",
    function()
      refuses {
        ["a\n{{ x.y }}"] = "line 2: 'x' is undefined",
        ["\n\n{{ raise_exception('100% wrong') }}"] = "line 3: 100% wrong",
        ["{% if x %}\n"] = "expected endif, not the end",
        ["{{ 'a' + 1 }}"] = "type str cannot take + with one of type int",
        ["{{ 'a }}"] = "a string has no end",
        ["{{ 1 }}\255"] = "it is not UTF-8",
      }
    end
  )

  it("refuses by name what it does not have", function()
    refuses {
      ["{% include 'a' %}"] = "the tag 'include' is not supported",
      ["{% for a in [] %}{{ a|wordwrap }}{% endfor %}"] = "the filter 'wordwrap' is not supported",
      ["{{ 'a'.zfill(3) }}"] = "the method 'zfill' is not supported",
      ["{{ '{:>3}'.format(1) }}"] = "the format '{:>3}' is not supported",
      ["{% macro f() %}{{ varargs }}{% endmacro %}"] = "the variable 'varargs' is not supported",
      ["{{ 2 ** 64 }}"] = "an integer of 2^53 or more is not supported",
      ["{{ {}.items }}"] = "printing a function is not supported",
    }
    assert.equal("", render "{% if false %}{{ 1|wordwrap }}{% endif %}")
  end)

  it("shows a template nothing of Lua, and lets it change nothing", function()
    gives {
      ["{{ os }}{{ _G }}{{ 'a'.rep }}{{ 'a'.bytes }}{{ 'a'.__class__ }}{{ {}.at }}{{ (1.5).number }}"] = "",
      ["{% for a in 'a' %}{{ loop.reach }}{{ loop.items }}{{ loop[1] }}{% endfor %}"] = "",
    }
    refuses {
      ["{{ messages.append(1) }}"] = "no method 'append' that a template may call",
      ["{{ messages[0].update(a=1) }}"] = "no method 'update' that a template may call",
      ["{% set m = messages[0] %}{% set m.role = 1 %}"] = "is not a namespace",
      ["{{ range.call }}"] = "the attribute 'call' of a value of type function is not supported",
    }
    expect.error(function() render("{{ f }}", { f = print }) end, "f holds a function")
  end)

  it("stops at its limits, and then works again", function()
    local doubling =
      "{%% set n = namespace(a='a') %%}{%% for i in range(99) %%}{%% set n.a = %s %%}{%% endfor %%}"
    refuses {
      ["{% for i in range(99999) %}{% set r = range(99999) %}{% endfor %}"] = "limit of 2^25 steps",
      ["{{ [1] * 10 ** 12 }}"] = "limit of 2^25 steps",
      [doubling:format "[n.a, n.a]" .. "{{ n.a }}"] = "over the limit",
      [doubling:format "n.a ~ n.a"] = "limit of 16 MiB",
      ["{% set a = 'a' * 999999 %}{% for i in range(99) %}{{ a }}{% endfor %}"] = "limit of 16 MiB",
      ["{{ range(100001) }}"] = "limit of 100000 items",
      ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"] = "limit of 100 calls",
      ["{{ " .. ("("):rep(101) .. "1" .. (")"):rep(101) .. " }}"] = "limit of 100 levels",
      ["{{ f(" .. ("1,"):rep(256) .. ") }}"] = "limit of 255 arguments",
      ["{{ 1 }}" .. (" "):rep(2 ^ 20)] = "limit of 1 MiB",
    }
    assert.equal("1", render "{{ 1 }}")
  end)
end)
