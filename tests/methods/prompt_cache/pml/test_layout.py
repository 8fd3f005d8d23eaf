from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UserError
from tests.methods.prompt_cache.support import TOKENIZER, WORKED, lay_out, texts

CHAT = (
    '<schema name="s">\n <system>Be brief.</system>\n <user>Hi</user>\n <assistant>Yes?</assistant>\n <user></schema>'
)
# The system message stands inside the first user turn, and so no opening serves every user turn.
NESTED_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}[Q] (({{ m.content }})) "
    "{% elif m.role == 'user' %}{% if loop.first or loop.previtem.role != 'system' %}[Q] {% endif %}{{ m.content }} [A]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
)
NO_SYSTEM = (
    "<|start|>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def test_the_worked_positions():
    assemble = lay_out(WORKED)
    assembly = assemble('<A p="xy"/><B/>end')
    assert texts(assembly) == [(0, "root"), (4, "aaa"), (7, "xy"), (12, "bb"), (14, "BBBBBB"), (23, "end")]
    assert assembly.layout.spans[2].positions == range(7, 12)
    assert TOKENIZER.decode(assembly.token_ids) == "rootaaaxybbBBBBBBend"
    assert texts(assemble("<C/>end")) == [(0, "root"), (14, "CCCCCCCCC"), (23, "end")]


def test_importing_a_module_leaves_out_its_submodules():
    assemble = lay_out('<schema name="s"><module name="a">1<module name="a">22</module>3</module></schema>')
    assert texts(assemble("<a/>")) == [(0, "1"), (3, "3")]
    assert texts(assemble("<a><a/></a>")) == [(0, "1"), (1, "22"), (3, "3")]


@pytest.mark.parametrize(("limit", "kept"), [(1, "a"), (3, "abf"), (4, "abef"), (6, "abcdef"), (50, "abcdef")])
def test_max_tokens_cuts_the_middle_and_never_repeats(limit, kept):
    assert texts(lay_out('<schema name="s">abcdef</schema>', max_tokens=limit)("closing"))[0] == (0, kept)


@pytest.mark.parametrize(
    ("template", "system"),
    [(None, True), (None, False), (NESTED_SYSTEM, True), (NESTED_SYSTEM, False), (NO_SYSTEM, False)],
)
def test_role_tags_give_the_chat_template_s_own_text(template, system):
    turns = [("system", "Be brief.")] * system + [("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    expected = TOKENIZER.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    schema = CHAT if system else CHAT.replace("<system>Be brief.</system>", "<system />")
    assert TOKENIZER.decode(lay_out(schema, template=template)("\n Why?</user>\n").token_ids) == expected


def test_a_role_that_the_model_lacks_is_refused_where_it_stands():
    with pytest.raises(UserError, match="schema:2:2: this model has no format for <system>: no system role"):
        lay_out(CHAT, template=NO_SYSTEM)


def draw_content(draw, names, depth):
    """(PML, length in tokens, imports, tokens imported) for the inside of a module, worked out independently."""
    pml, length, imports, imported = "", 0, [], 0
    for kind in draw(st.lists(st.sampled_from(["text", "module", "union"][: 3 if depth else 1]), max_size=3)):
        if kind == "text":
            size = draw(st.integers(1, 4))
            pml, length, imported = pml + "t" * size, length + size, imported + size
            continue
        members = [
            draw_module(draw, names, depth - 1) for _ in range(draw(st.integers(1, 3)) if kind == "union" else 1)
        ]
        pml += f"<union>{''.join(member[0] for member in members)}</union>" if kind == "union" else members[0][0]
        length += max(member[1] for member in members)
        if chosen := draw(st.sampled_from([*members, None])):
            imports.append(chosen[2])
            imported += chosen[3]
    return pml, length, imports, imported


def draw_module(draw, names, depth):
    name, slot = f"m{next(names)}", draw(st.integers(1, 3))
    argument = "x" * draw(st.integers(0, slot))
    pml, length, imports, imported = draw_content(draw, names, depth)
    return (
        f'<module name="{name}"><parameter name="p" length="{slot}"/>{pml}</module>',
        slot + length,
        f'<{name} p="{argument}">{"".join(imports)}</{name}>',
        len(argument) + imported,
    )


@settings(max_examples=60)
@given(st.data())
def test_positions_are_distinct_and_never_depend_on_the_prompt(data):
    pml, length, imports, imported = draw_content(data.draw, count(), depth=2)
    assemble = lay_out(f'<schema name="s">{pml}</schema>')
    assembly = assemble("".join(imports) + "!")
    positions = [position for span in assembly.spans for position in span.positions]
    assert positions == sorted(set(positions))
    assert (len(positions), positions[-1]) == (imported + 1, length)
    assert texts(assemble("".join(data.draw(st.permutations(imports))) + "!")) == texts(assembly)
    assert set(texts(assemble("".join(imports[1:]) + "!"))) <= set(texts(assembly))
