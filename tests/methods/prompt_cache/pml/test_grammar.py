import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UserError
from methods.prompt_cache import escape
from methods.prompt_cache.pml.markup import MAX_CHARACTERS, MAX_DEPTH, MAX_ELEMENTS
from tests.methods.prompt_cache.support import TOKENIZER, WORKED, lay_out, texts

XML_TEXT = st.lists(
    st.sampled_from(["<", "&", "]]>", "<user>", '<module name="x"/>', "&amp;", "<!--", "\r\n", '"', "\t", " "])
    | st.characters(exclude_categories=["Cs", "Cc", "Cn"]),
    max_size=12,
).map("".join)


def schema(inside):
    return f'<schema name="s">\n{inside}</schema>'


@pytest.mark.parametrize(
    ("inside", "column", "cause"),
    [
        ("<module/>", 1, "needs a name"),
        ('é <module name="1a"/>', 3, "does not match"),
        ('<module name="user"/>', 1, "role tag"),
        ('<module name="a" cached="false"/>', 1, "did you mean 'cache'"),
        ('<module name="a" cache="no"/>', 1, "true or false"),
        ('<Module name="a"/>', 1, "lower case"),
        ("<USER>", 1, "lower case"),
        ('<user><module name="a"/><union><module name="a"/></union>', 32, "also used at schema:2:7"),
        ('<parameter name="p" length="1"/>', 1, "cannot stand directly inside a <schema>"),
        ('<schema name="t"/>', 1, "cannot stand directly inside"),
        ('<module name="a"><parameter name="p"/></module>', 18, "needs a length"),
        ('<module name="a"><parameter name="p" length="0"/></module>', 18, "needs a length"),
        ('<module name="a"><parameter name="p" length="9999999"/></module>', 18, "limit of 1,000,000"),
        ('<module name="a"><parameter name="p" length="1">x</parameter></module>', 18, "no content"),
        ('<module name="a"><parameter name="p" length="1" scaffold="ab"/></module>', 18, "has 2 tokens"),
        ('<module name="a">' + '<parameter name="p" length="1"/>' * 2 + "</module>", 50, "also used"),
        ('<union> text<module name="a"/></union>', 9, "modules only"),
        ("<union><user></union>", 8, "modules only"),
        ("<union/>", 1, "at least one"),
        ('<union scaffold="b"><module name="a"/></union>', 1, "unknown scaffold 'b'"),
        ('<module name="a" src="a.txt"/>', 1, "without a folder"),
        ('<module name="a">', 20, "mismatched tag, inside the <module> opened at schema:2:1"),
        ("1 < 2", 4, "write < as &lt;"),
        ("&nbsp;", 1, "undefined entity"),
    ],
)
def test_a_schema_s_errors_give_line_and_column(inside, column, cause):
    with pytest.raises(UserError, match=f"^schema:2:{column}: .*{re.escape(cause)}"):
        lay_out(schema(inside))


@pytest.mark.parametrize(
    ("inside", "column", "cause"),
    [
        ("<D/>", 1, "unknown module 'D'"),
        ("<A><B/></A>", 4, "unknown module 'B'"),
        ('<A q="1"/>', 1, "unknown parameter 'q'"),
        ('<A p="123456"/>', 1, "has 6 tokens"),
        ("text<A/>", 1, "must follow the last import"),
        ("<A/> lost <B/>", 6, "must follow the last import"),
        ("<user><A/>", 1, "must follow the last import"),
        ("<A>text</A>", 4, "holds no text"),
        ("<A/><A/>", 5, "imported twice"),
        ("<B/><C/>", 5, "members of one union"),
    ],
)
def test_a_prompt_s_errors_give_line_and_column(inside, column, cause):
    with pytest.raises(UserError, match=f"^prompt:2:{column}: .*{cause}"):
        lay_out(WORKED)("\n" + inside)


def test_an_empty_prompt_is_refused():
    with pytest.raises(UserError, match="prompt:1:1: the prompt is empty"):
        lay_out(WORKED)(" \n ")
    with pytest.raises(UserError, match="prompt:1:1: the prompt has no tokens"):
        lay_out('<schema name="s"><module name="a"/></schema>')("<a/>")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE s [<!ENTITY a "aa">]>' + schema("&a;"), "DOCTYPE"),
        ('<!DOCTYPE s SYSTEM "other.dtd">' + schema(""), "DOCTYPE"),
        ("<user>" + schema(""), "outside the root"),
        (schema("<b>" * MAX_DEPTH), "deeper than the limit"),
        (schema("<b/>" * MAX_ELEMENTS), "limit of 10,000 elements"),
        (schema("x" * MAX_CHARACTERS), "limit of 8,000,000 characters"),
        (schema("<!--" * 50_000), "not well-formed"),
    ],
    ids=lambda value: value[-24:],
)
def test_entities_and_input_past_the_limits_are_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        lay_out(text)


def test_src_stays_within_the_schema_s_folder(tmp_path):
    folder = tmp_path / "schemas"
    folder.mkdir()
    (tmp_path / "outside.txt").write_text("outside")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "loop.txt").symlink_to(folder / "loop.txt")
    (folder / "empty.txt").touch()
    (folder / "latin.txt").write_bytes("café".encode("latin-1"))
    (folder / "large.txt").write_text("x" * (MAX_CHARACTERS // 2 + 1))
    causes = dict.fromkeys(["../outside.txt", "link.txt", tmp_path / "outside.txt"], "outside the schema's folder")
    causes |= {"none.txt": "no such file", ".": "no such file", "latin.txt": "not UTF-8", "loop.txt": "", "x" * 300: ""}
    causes["empty.txt"] = "is empty"
    for src, cause in causes.items():
        with pytest.raises(UserError, match=f"schema:2:1: cannot read src=.*{cause}"):
            lay_out(schema(f'<module name="a" src="{src}"/>'), folder)
    with pytest.raises(UserError, match="src files hold more than the limit"):
        lay_out(schema('<module name="a" src="large.txt"/><module name="b" src="large.txt"/>'), folder)


def test_a_src_document_precedes_the_content_unchanged(tmp_path):
    document = '  if a < b && c:\n\x0c<module name="x"/> &amp; <user>\n\n'
    (tmp_path / "a.txt").write_text(document, encoding="utf-8-sig", newline="\r\n")
    assemble = lay_out('<schema name="s"><module name="a" src="a.txt">own</module></schema>', tmp_path)
    assert texts(assemble("<a/>")) == [(0, document), (len(document), "own")]


def test_whitespace_collapses_at_a_run_s_ends_only():
    assemble = lay_out(schema('  <module name="a">\n one  \n two\t</module>\n  <module name="b">b</module>'))
    assert [text for _, text in texts(assemble("<a/> <b/>\n why  so? \n"))] == [
        " ",
        " one  \n two ",
        " ",
        "b",
        "why  so?",
    ]


def test_other_elements_comments_and_cdata():
    inside = "<p  class='a>b'>x &amp; y<br/></p><!-- <user> -->!<![CDATA[<user> & <union>]]><?r ?>"
    assert texts(lay_out(schema(inside))("?"))[0] == (0, " <p  class='a>b'>x & y<br/></p>!<user> & <union>")


@given(XML_TEXT)
def test_escaped_text_stays_text(text):
    text = f"[{text}]"
    module = f'<module name="a">{escape(text)}<parameter name="p" length="999"/></module>'
    assembly = lay_out(f'<schema name="s">{module}</schema>')(f'<a p="{escape(text)}"/>{escape(text)}')
    assert [TOKENIZER.decode(span.tokens) for span in assembly.spans] == [text] * 3


@settings(max_examples=300)
@given(st.data())
def test_damaged_pml_parses_or_gives_one_line_with_its_place(data):
    start = data.draw(st.integers(0, len(WORKED)))
    noise = data.draw(XML_TEXT | st.sampled_from(["\0", "\ud800", "</user>", "<union>", "<system\n/>", "<b>"]))
    try:
        assembly = lay_out(WORKED[:start] + noise + WORKED[start + data.draw(st.integers(0, 8)) :])("end")
    except UserError as error:
        assert re.fullmatch(r"(schema|prompt):\d+:\d+: [^\n]+", str(error))
    else:
        assert texts(assembly)[-1] == (assembly.layout.length, "end")
