"""A regex is judged by Python's `re`, and a grammar by the texts that come of writing its rules out."""

import ast
import itertools
import json
import random
import re

import pytest
from replies import run_cases

ATOMS = r"a é 1 \n . \w \W \d \D \s \S [^a] []a] [^]1] [a-é] [^\d] [^\W\d] \x61 \U000000e9 \]"


def texts_over(letters, longest):
    return ["".join(text) for length in range(longest + 1) for text in itertools.product(letters, repeat=length)]


def allowed_of(result, texts):
    assert "allowed" in result, result
    return {text for text, allowed in zip(texts, result["allowed"], strict=True) if allowed}


def random_regex(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS.split()) + rng.choice(["", "", "*", "+", "?", "{2}", "{,2}", "{,}", "+?"])
    a, b = random_regex(rng, depth - 1), random_regex(rng, depth - 1)
    forms = [
        "A B",
        "A B",
        "(?:A|B)",
        "(A)*",
        "(?:A|)B",
        "(?:A){1,2}",
        "(?=A)B",
        "(?!A)B",
        "^A$",
        "A$B",
        r"A\bB",
        r"A\Z",
    ]
    return re.sub("[AB ]", lambda found: {"A": a, "B": b, " ": ""}[found[0]], rng.choice(forms))


def test_a_regex_allows_just_what_python_matches(build_dir):
    rng = random.Random(1)
    texts = texts_over("aé1\n]\r", 3)
    patterns = [rng.choice(["", "", "(?s)", "(?i)"]) + random_regex(rng) for _ in range(150)]
    results = run_cases(build_dir, [{"regex": pattern, "texts": texts, "count": 1} for pattern in patterns])
    for pattern, result in zip(patterns, results, strict=True):
        matching = {text for text in texts if re.fullmatch(pattern, text)}
        if "refused" in result:
            assert ("matches no text" in result["refused"], matching) == (True, set()), pattern
            continue
        assert allowed_of(result, texts) == matching, pattern
        assert all(re.fullmatch(pattern, reply) for reply in result["replies"]), (pattern, result["replies"])
    assert sum(len(result.get("replies", [])) for result in results) > 80


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w{1,8}@\w{1,8}\.com\n",
        r"((25[0-5]|2[0-4]\d|[01]?\d\d?)\.){3}(25[0-5]|2[0-4]\d|[01]?\d\d?)",
        r"(?i)(yes|no), \"[一-鿿]{2}\" [😀-🙏]",
        r"\n\n<think>(?P<word>[a-z]{1,3})</think> ",
    ],
)
def test_random_replies_match_their_regex(build_dir, pattern):
    (result,) = run_cases(build_dir, [{"regex": pattern, "count": 8}])
    assert len(result["replies"]) == 8
    assert all(re.fullmatch(pattern, reply) for reply in result["replies"]), result


def test_digits_are_written_in_ascii_and_forbidden_in_every_script(build_dir):
    patterns = [r"\d", r"[^\D]", r"\D", r"[^\d]", r"(?!\d)."]
    results = run_cases(build_dir, [{"regex": pattern, "texts": ["1", "٣", "a"]} for pattern in patterns])
    assert [allowed_of(result, ["1", "٣", "a"]) for result in results] == [{"1"}] * 2 + [{"a"}] * 3


def test_choices(build_dir):
    choices = ["", "yes", "yes, but", "a|b", ".*", '"', " 是\n", "yes"]
    texts = [*choices, "y", "yes,", "a", "是"]
    few, many = run_cases(
        build_dir,
        [{"choices": choices, "texts": texts, "count": 20}, {"choices": [f"c{i}" for i in range(20_000)], "count": 1}],
    )
    assert allowed_of(few, texts) == set(choices) >= set(few["replies"]) != set()
    assert int(many["replies"][0][1:]) < 20_000


class RandomGrammar:
    """Rules as text, and as functions from the rules' sets of short texts to their own."""

    LONGEST = 4

    def __init__(self, rng):
        self.rng = rng
        self.rules = {name: self.options(2) for name in ["root", "x-1", "y_2"]}
        self.text = "\n".join(f"{name} ::= {text}" for name, (text, _) in self.rules.items())

    def joined(self, first, second):
        return {a + b for a in first for b in second if len(a + b) <= self.LONGEST}

    def options(self, depth):
        options = [[self.item(depth) for _ in range(self.rng.randrange(4))] for _ in range(self.rng.randint(1, 3))]

        def texts(known):
            found = set()
            for option in options:
                own = {""}
                for _, part in option:
                    own = self.joined(own, part(known))
                found |= own
            return found

        return " | ".join(" ".join(text for text, _ in option) for option in options), texts

    def atom(self, depth):
        if depth > 0 and self.rng.random() < 0.2:
            text, texts = self.options(depth - 1)
            return f"({text})", texts
        if self.rng.random() < 0.35:
            name = self.rng.choice(["root", "x-1", "y_2"])
            return name, lambda known: known[name]
        atoms = {'"a"': ["a"], '"b"': ["b"], '"aé"': ["aé"], '""': [""], "[ab]": "ab", "[^a]": "bé", r'"\u00e9"': "é"}
        text = self.rng.choice(list(atoms))
        return text, lambda _: set(atoms[text])

    def item(self, depth):
        text, part = self.atom(depth)
        counts = {"*": (0, 6), "+": (1, 6), "?": (0, 1), "{2}": (2, 2), "{2,}": (2, 6), "{0,2}": (0, 2), "": (1, 1)}
        repeat = self.rng.choice([*counts, *[""] * 9])

        def texts(known):
            least, most = counts[repeat]
            rounds = list(itertools.accumulate([part(known)] * most, self.joined, initial={""}))
            return set().union(*rounds[least:])

        return text + repeat, texts

    def short_texts(self):
        known = {name: set() for name in self.rules}
        while (more := {name: texts(known) for name, (_, texts) in self.rules.items()}) != known:
            known = more
        return known["root"]


def test_a_grammar_allows_just_the_texts_of_its_rules(build_dir):
    rng = random.Random(2)
    texts = texts_over("abé", RandomGrammar.LONGEST)
    grammars = [RandomGrammar(rng) for _ in range(400)]
    results = run_cases(build_dir, [{"grammar": grammar.text, "texts": texts} for grammar in grammars])
    for grammar, result in zip(grammars, results, strict=True):
        if "left-recursive" not in result.get("refused", ""):
            assert allowed_of(result, texts) == grammar.short_texts(), grammar.text
    assert sum("allowed" in result for result in results) > 120


JSON = r"""
# Values within values.
root ::= value
value ::= "null" | "-"? ("0" | [1-9] [0-9]{0,3}) | text | list |
    "{" ( text ":" value ( "," text ":" value ){0,2} )? "}"
list ::= "[" (
    value         # the first
    ("," value)?
  )? "]"
text ::= "\"" ( [^"\\\x00-\x1F] | [\\] ["\\nt] ){0, 3} "\""
"""
SUMS = """root ::= sum
    sum ::= sum [-+] term
          | term
    term ::= [1-9] | "(" sum ")"
"""
VERSE = 'root ::= line line\nline ::= [ぁ-ん\\U0001F600-\\U0001F64F]{1,3} . "\\n"'


@pytest.mark.parametrize(
    ("grammar", "judge", "good", "bad"),
    [
        (JSON, lambda text: [json.loads(text)], '{"é":[[-1],{"\\n":null}]}', "[[1]"),
        (SUMS, ast.parse, "1+(2-(3))-4", "1+(2))"),
        (VERSE, re.compile("(?s)([ぁ-ん😀-🙏]{1,3}.\n){2}").fullmatch, "あ😀!\nん\n\n", "ア!\nあ!\n"),
    ],
)
def test_kinds_of_grammar_as_people_save_them(build_dir, grammar, judge, good, bad):
    saved = "\ufeff" + grammar.replace("\n", "\r\n") + "\r\n\r\n# The end"
    plain, other = run_cases(build_dir, [{"grammar": g, "texts": [good, bad], "count": 8} for g in (grammar, saved)])
    assert plain == other
    assert plain["allowed"] == [True, False]
    assert len(plain["replies"]) > 3
    assert all(map(judge, plain["replies"]))


def test_depth_ambiguity_and_counts_stay_within_the_limits(build_dir):
    cases = [
        ('root ::= "(" root ")" | "x"', "(" * 5000 + "x" + ")" * 5000),
        ('root ::= [a-z] root | ""', "ab" * 5000),
        ("root ::= word+\nword ::= [a-z]+", "ab" * 5000),
        ('root ::= "a" root "b" | "a" root "c" | ""', "a" * 200 + "bc" * 100),
        ('root ::= (("a"{0,1000} "b"){0,1000} "c"){0,1000}', "aabbcc"),
        ("root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} | r{i + 1}\n" for i in range(5000)) + 'r5000 ::= "a"', "a"),
        ("root ::= " + "(" * 64 + '"a"' + ")" * 64, "a"),
        ('root ::= "a"{0,100000}', "aaa"),
    ]
    results = run_cases(build_dir, [{"grammar": grammar, "texts": [text]} for grammar, text in cases])
    assert [result.get("allowed") for result in results] == [[True]] * len(cases)


def test_a_reply_that_is_too_costly_to_follow_fails(build_dir):
    costly = ' ("b"?){0,100000}' * 4
    later, at_once = run_cases(build_dir, [{"grammar": f'root ::= "{a}"' + costly, "texts": ["a"]} for a in ("a", "")])
    assert ("takes too long" in later["failed"], "takes too long" in at_once["refused"]) == (True, True)


REFUSALS = [
    ({"regex": r"(a)\1"}, "backreference"),
    ({"regex": r"(?P<x>a)(?P=x)"}, "backreference"),
    ({"regex": r"(?<=a)b"}, "lookbehind"),
    ({"regex": r"a*+"}, "possessive"),
    ({"regex": r"(?>a)"}, "atomic"),
    ({"regex": r"(?m)a"}, "flags"),
    ({"regex": r"\012"}, "octal"),
    ({"regex": "(a"}, "unclosed"),
    ({"regex": "a^"}, "matches no text"),
    ({"regex": "a" * 16385}, "16384 bytes"),
    ({"regex": "(" * 65 + ")" * 65}, "64 deep"),
    ({"regex": "[ab]*a[ab]{30}"}, "where it"),
    ({"choices": ["a" * 2**20]}, "1 MiB"),
    ({"grammar": 'top ::= "a"'}, "no rule named root"),
    ({"grammar": "root ::= other"}, "no rule named other"),
    ({"grammar": 'start: "a"'}, "Lark"),
    ({"grammar": 'root ::= "a"\n\nx ::= <think>'}, "line 3: a token"),
    ({"grammar": "root ::= !<[5]>*"}, "a token"),
    ({"grammar": 'root ::= a\na ::= "x"? b "y" | "z"\nb ::= a{2}'}, "left-recursive"),
    ({"grammar": 'root ::= root "a"'}, "root is left-recursive"),
    ({"grammar": 'root ::= "a'}, "not closed"),
    ({"grammar": 'root ::= ("a"'}, "not closed"),
    ({"grammar": 'root ::= "a")'}, "closes nothing"),
    ({"grammar": "root ::= 'a'"}, "double quotes"),
    ({"grammar": r"root ::= [\d]"}, r"\d is not supported"),
    ({"grammar": r"root ::= [\uD800]"}, "no character"),
    ({"grammar": r'root ::= "\UFFFFFFFF"'}, "beyond Unicode"),
    ({"grammar": "root ::= [z-a]"}, "backwards"),
    ({"grammar": 'root ::= "a"{3,2}'}, "a repeat must"),
    ({"grammar": 'root ::= "a"{100001}'}, "beyond 100000"),
    ({"grammar": "root ::= " + "(" * 65 + ")" * 65}, "64 deep"),
    ({"grammar": 'root ::= "a"' + "?" * 65}, "64 deep"),
    ({"grammar": "root ::=" + ' "a"{100000}' * 100}, "64 MiB"),
    ({"grammar": "root ::=" + " " * 2**20}, "1 MiB"),
]


def test_what_cannot_be_enforced_is_refused_by_name(build_dir):
    for (_, words), result in zip(REFUSALS, run_cases(build_dir, [case for case, _ in REFUSALS]), strict=True):
        assert words in result.get("refused", ""), (words, result)
