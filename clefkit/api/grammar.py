"""Finds ill-formed captions, such as `image of the showing a mass in the`, with no model.

Each word gets a letter for its class, and most rules are patterns of those letters. English only.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

_WORDS_BY_CLASS = {
    "D": "a an the its their",
    "C": "and or but",
    "O": "of",
    "T": "to",
    "P": "in on at from with without by for into onto within between during through",
    "B": "is are was were has have had be been",
    "W": "as than that which no not",
    # The verbs that join the halves of a caption. Those of E also end a passive sentence.
    "V": "show shows showed showing demonstrate demonstrates demonstrating reveal reveals "
    "revealing depicts depicting indicates indicating involving",
    "E": "demonstrated revealed",
    "X": "this these there it after also both",
    "L": "measuring containing causing suggesting representing consistent compatible suggestive "
    "due such approximately",
    # Modifiers, and then nouns, that their endings do not give away.
    "J": "left right upper lower mid large small huge big giant long short thick thin high low "
    "deep soft mild moderate severe acute multiple single diffuse solid round plain transverse "
    "same main common free dense cardiac iliac ascending descending",
    "N": "canal signal interval material removal reversal withdrawal retrieval arrival hospital "
    "animal individual metal crystal clinic molar premolar collar ovary capillary boundary "
    "thyroid sigmoid mastoid scaphoid glenoid coracoid hyoid fibroid profile year need seed bleed",
}
_CLASSES = {word: tag for tag, text in _WORDS_BY_CLASS.items() for word in text.split()}
FUNCTION_WORDS = frozenset(word for word, tag in _CLASSES.items() if tag not in "LJN")
_MODIFIER = re.compile(r"..(?:al|ic|.ar|ous|ary|ive|ior|ed|oid|ile|dense|intense|lucent|opaque)$")
_SIZE = re.compile(r"(?:[\d.x\u00d7-]*\d-?)?[cm]m")
_SIDES = frozenset(["left", "right", "bilateral"])
# A hyphen or a slash joins words, so `T2-in-phase` and `and/or` hold no function word.
_TOKEN = re.compile(r"\w+(?:(?:[-/'\u2010\u2011\u2019]|(?<=\d)\.(?=\d))\w+)*|[^\w\s]")
_LOST_HYPHEN = re.compile(r" (?=weighted\b)|(?<=contrast) (?=enhanced\b)|(?<=\bwell) (?=\w+ed\b)")
_IN_BRACKETS = re.compile(r"\([^()]*\)")
# What only looks like a fault: labels (`panel A`, `severe AS`), and a side that needs no noun.
# Each becomes the noun `_`.
_NOUN = re.compile(
    r"(?<=[\w,] )A\b|\bA(?= (?:and|or|is|shows) )|\b(?:AS|OR|AT|IS|IT|AN|ON|TO|NO)\b(?! [A-Z]{2})"
    r"|(?i:\b(on|to|towards?|from|than) (?:the )?(?:left|right)"
    rf"(?= ?(?:[^\w\s-]|$)| (?:{'|'.join(FUNCTION_WORDS - {'and', 'or'})})\b))"
)
_NUMBER = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|teen|ty|half"
_TEXT_RULES = {
    "'{}' has the wrong article": re.compile(
        r"(?:\ba|^A) (?!eu|on[ce])[aeio][a-z]{3,}|\b[Aa]n [b-df-gj-np-tv-wyz][a-z]{3,}"
    ),
    "'{}' lacks a number": re.compile(
        rf"(?i)\b(?![a-z]*(?:{_NUMBER})-)[a-z]+-(?:year|month|week|day)-old"
    ),
}
# Nouns that say nothing until `of` follows.
_NEEDS_OF = re.compile(
    r"\b(?:the (?:presence|absence|level|site|area|region|aspect|part|portion|position|end)"
    r"|(?:no|show\w*|reveal\w*|with) (?:evidence|presence|absence|signs?)) \.(?: \.)?$"
)
_LOOP = re.compile(r"(?<!\S)([a-z]\S+(?: \S+){0,11}) \1(?!\S)")

# Besides the classes above, S is a unit of length and # a number. Every text ends in a full stop.
_RULES = {
    "it ends in '{}'": re.compile(r"[DCOTPBWVL](?=[.,-]*$)"),
    "'{}' cannot be said": re.compile(r"D[DCOTPBVE]|[OP][OBVE]|O[TPC]|TO|CC|V[OVB]|^[OC]"),
    "'{}' lacks a noun": re.compile(
        r"[DOV](?:[J#S]|J[,C]){0,9}J(?=[OPEBD.]|,?V|T[^J])"  # a well-defined in
        r"|[TP]J{1,9}J(?=[OPV.])"  # in left lower.
        r"|DJ{0,9}#{0,9}SJ{0,9}(?=[OTPVE.])"  # a 4 cm in
        r"|(?<![^.])J{1,9}(?=[OV.])"  # Axial contrast-enhanced.
    ),
}
_PHRASE = re.compile(r"[NJS#]+")
_OBJECT = re.compile(r"(?<=[VOP])DJ+N{1,2}(?=[OP.])")
_PLURAL = re.compile(r"(?<![aiosu'\u2019])(?<!rie|len|cep)s$")
_JOINT = re.compile(r"[OPC]D?")
# A word is a modifier if the training captions have it this often, and it seldom ends a phrase.
_COMMON, _SELDOM = 30, 0.03


class Grammar:
    """Judges captions by fixed rules. The training captions only add to the known modifiers.

    A modifier is a word that they have 30 times, and that almost never ends a phrase. The metric
    `well_formed` lists the faults that are found.
    """

    def __init__(self, training: Iterable[str]) -> None:
        seen: Counter[str] = Counter()
        last: Counter[str] = Counter()
        for words in map(_tokens, training):
            for phrase in _PHRASE.finditer("".join(map(_tag, words))):
                seen.update(words[phrase.start() : phrase.end()])
                last[words[phrase.end() - 1]] += 1
        common = (word for word, count in seen.items() if count >= _COMMON and _tag(word) == "N")
        self._modifiers = {word for word in common if last[word] < _SELDOM * seen[word]}

    def fault(self, caption: str) -> str | None:
        """Say what makes a caption ill-formed, or return None."""
        if caption.rfind("(") > caption.rfind(")"):
            return "it leaves a bracket open"
        # Lists are numbered `a)` or `1)`.
        if caption.count(")") > caption.count("(") and not re.search(r"(?<![\w(])\w\)", caption):
            return "it closes a bracket that is not open"
        words = _tokens(caption)
        tags = "".join("J" if word in self._modifiers else _tag(word) for word in words)
        for message, rule in _RULES.items():
            if found := rule.search(tags):
                return message.format(" ".join(words[found.start() : found.end()]))
        for message, rule in _TEXT_RULES.items():
            if found := rule.search(caption):
                return message.format(found[0])
        if found := _NEEDS_OF.search(text := " ".join(words)):
            return f"it ends in '{found[0].rstrip('. ')}'"
        if found := _LOOP.search(text):
            return f"'{found[0]}' repeats itself"
        for found in _OBJECT.finditer(tags):
            said = words[found.start() : found.end()]
            if said[0] in ("a", "an") and _PLURAL.search(said[-1]):
                return f"'{' '.join(said)}' has the wrong article"
        return next(_faults_of_phrases(words, tags), None)


def _tokens(caption: str) -> list[str]:
    text = " ".join(_IN_BRACKETS.sub(" ", caption).split())
    return [*_TOKEN.findall(_LOST_HYPHEN.sub("-", _NOUN.sub(r"\1 _", text).lower())), "."]


@lru_cache(maxsize=65_536)
def _tag(word: str) -> str:
    if word in _CLASSES:
        return _CLASSES[word]
    if _SIZE.fullmatch(word):
        return "S"
    if word in ("x", "\u00d7") or word.replace(".", "").isdigit():
        return "#"
    if not (head := re.split(r"\W", word)[-1]):
        return "." if word in ".!?" else "," if word == "," else "-"
    is_modifier = _CLASSES[head] == "J" if head in _CLASSES else _MODIFIER.search(head)
    return "J" if is_modifier else "N"


def _faults_of_phrases(words: list[str], tags: str) -> Iterator[str]:
    """Yield what is wrong with each two noun phrases that a word such as `of` or `and` joins."""
    for one, two in pairwise(_PHRASE.finditer(tags)):
        if not _JOINT.fullmatch(tags, one.end(), two.start()):
            continue
        first, second = words[one.start() : one.end()], words[two.start() : two.end()]
        joint, said = words[one.end()], " ".join(words[one.start() : two.end()])
        # Initials too, for `CT scan of the computed tomography`.
        initials = "".join(word[0] for word in second) if second[1:] else None
        # `the left atrium and left and right ventricles` says no noun twice.
        is_named = tags[two.end() - 1] == "N" and "_" not in second
        if is_named and ({*second} <= {*first} or initials in first):
            yield f"'{said}' repeats itself"
        own, other = _SIDES.intersection(first), {"left", "right"}.intersection(second)
        # After `in the right`, `and` may bring the left.
        if joint in ("of", "in") and own and other - own and tags[two.end()] != "C":
            yield f"'{said}' contradicts itself"
