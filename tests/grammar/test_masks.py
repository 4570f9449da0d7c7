import json
import re

import jsonschema
import pytest

from rayllm.errors import RequestError
from rayllm.grammar.compiler import GrammarCompiler
from rayllm.protocol.request import Grammar

OBJECT = Grammar("json_schema", '{"type": "object"}')
DIGITS = Grammar("regex", r"\d{2,3}")
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        "age": {"type": "integer", "minimum": -3, "maximum": 130},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
        "home": {"type": "string", "format": "path"},
        "mood": {"enum": ["très bien", "😀", None, 1.5]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name", "age", "mood"],
    "additionalProperties": False,
}
TREE = {"$ref": "#/$defs/tree", "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
PETS = {
    "oneOf": [
        {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in ("cat", "dog")
    ]
}


@pytest.mark.parametrize("schema", [{"type": "object"}, PERSON, TREE, PETS, True])
def test_random_walks_give_json_that_fits_the_schema(model, schema):
    for seed in range(6):
        text = model.decode(model.walk(Grammar("json_schema", json.dumps(schema)), seed))
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "grammar", [Grammar("json_schema", json.dumps(PERSON, ensure_ascii=False)), DIGITS], ids=["schema", "regex"]
)
def test_masks_after_drafts_are_those_of_the_same_tokens_and_leave_the_matcher_where_it_was(model, grammar):
    for seed in range(3):
        tokens, plain, drafting = model.walk(grammar, seed), model.start(grammar), model.start(grammar)
        masks, forbidden = [plain.mask()], []
        for token in tokens:
            forbidden.append(min(set(range(3, model.vocab_size)) - set(model.allowed(plain).tolist())))
            plain.advance(token)
            masks.append(plain.mask())
        for start, token in enumerate(tokens):
            assert drafting.mask() == masks[start]
            drafts = [*tokens, model.end, token][start : start + 4]
            assert drafting.masks_after(drafts, masks[start]) == masks[start + 1 : start + 5]
            assert drafting.masks_after([forbidden[start], token], masks[start]) == []
            drafting.advance(token)


@pytest.mark.parametrize(
    ("kind", "text", "language"),
    [
        ("regex", "^\\w{1,9}\n\\d{1,3}/(é|😀)$", r"\w{1,9}\n\d{1,3}/(é|😀)"),
        ("regex", "", ""),
        ("grammar", 'start: "yes" | "yes, \\"sir\\"" | "ñ" | ""', 'yes|yes, "sir"|ñ|'),
        ("grammar", '?start: sum\n?sum: INT ("+" INT)?  // %json\n%import common.INT', r"\d+(\+\d+)?"),
        ("grammar", 'start: "%json" /%json/ %json {"type": "boolean"}', "%json%json(true|false)"),
        ("grammar", '# a list\nroot ::= an-item ("," an-item){0,2}\nan-item ::= [a-c] | "x"', "[a-cx](,[a-cx]){0,2}"),
        ("grammar", '\n    root ::= "SELECT " column\n\n    column ::= "a" | "b"\n    ', "SELECT [ab]"),
        ("grammar", 'root ::= word "b" "start"?\nword ::= [ab]+', "[ab]+b(start)?"),
        ("grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
    ],
)
def test_random_walks_stay_in_the_language(model, kind, text, language):
    for seed in range(4):
        assert re.fullmatch(language, model.decode(model.walk(Grammar(kind, text), seed)), re.ASCII)


def test_stop_tokens_are_allowed_exactly_where_the_text_may_end(model):
    stops = (1, model.vocab_size - 2, model.tokenizer.encode("7").ids[0])
    assert not {*stops, model.end} & set(model.allowed(model.after(DIGITS, "1", stops)))
    may_end = set(model.allowed(model.after(DIGITS, "12", stops)))
    assert may_end > set(stops)
    assert model.end not in may_end
    assert set(model.allowed(model.after(DIGITS, "123", stops))) == set(stops)


@pytest.mark.parametrize("text", ["12", "123"])
def test_without_stop_tokens_the_end_token_repeats_after_the_text(model, text):
    matcher = model.after(DIGITS, text, stops=())
    assert model.end in model.allowed(matcher)
    for _ in range(3):
        matcher.advance(model.end)
        assert list(model.allowed(matcher)) == [model.end]


def test_a_stop_token_that_the_grammar_needs_is_an_error_and_not_an_empty_mask(smollm):
    with pytest.raises(RequestError, match="stop_token_ids"):
        smollm.start(Grammar("regex", "7"), stops=(smollm.tokenizer.token_to_id("7"),)).mask()


@pytest.mark.parametrize("token", [2, 260, 332, 10**9])
def test_a_token_outside_the_mask_is_an_error(tiny, token):
    with pytest.raises(RequestError):
        tiny.start(DIGITS).advance(token)


def test_free_text_allows_no_padding_and_no_special_token(tiny):
    assert set(tiny.allowed(tiny.start(Grammar("regex", "(?s).+")))) <= set(range(3, 264))


def test_tokens_past_the_models_vocabulary_are_left_out(tiny):
    mask = GrammarCompiler(tiny.folder, 261).compile(Grammar("regex", ".+"), (2,)).start().mask()
    assert (len(mask), int.from_bytes(mask, "little").bit_length()) == (36, 261)


def test_a_resumed_sequence_gets_the_same_masks(model):
    grammar = Grammar("json_schema", json.dumps(PERSON))
    tokens = model.walk(grammar, 1)
    original = model.start(grammar)
    for count, token in enumerate([*tokens, model.end]):
        resumed = model.start(grammar)
        for earlier in tokens[:count]:
            resumed.advance(earlier)
        assert resumed.mask() == original.mask()
        original.advance(token)


@pytest.mark.parametrize(
    "grammar",
    [
        OBJECT,
        Grammar("json_schema", '{"type": "object", "x-guidance": {"whitespace_pattern": "\\\\s+"}}'),
        Grammar("grammar", 'start: %json {"type": "object"}'),
    ],
)
@pytest.mark.parametrize("text", ["", "{", '{"a"', '{"a": [1,', "{}"])
def test_a_model_cannot_loop_in_whitespace(tiny, grammar, text):
    matcher, count = tiny.after(grammar, text), 0
    while blanks := [token for token in tiny.allowed(matcher) if tiny.decode([token]).isspace()]:
        matcher.advance(int(blanks[0]))
        count += 1
        assert count <= 33


@pytest.mark.parametrize("indent", [None, 2, 4, "\t"])
def test_usual_json_layouts_are_allowed(smollm, indent):
    text = json.dumps({"a": [1, {"b": "é\n"}], "c": {}}, indent=indent, ensure_ascii=False)
    assert list(smollm.allowed(smollm.after(OBJECT, text))) == [smollm.end]


def test_a_grammar_that_may_be_ambiguous_computes_no_mask_for_a_draft(model):
    grammar = Grammar("grammar", "start: /[0-9]{30}/")
    matcher = model.start(grammar)
    assert matcher.masks_after(model.walk(grammar, 0), matcher.mask()) == []
