"""The caption in a chat model's reply."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

import clefkit
from clefkit.api import Reading, read_reply
from clefkit.api.replies import leftover
from support import TESTS

CAPTION = "Axial CT showing a mass (arrow)."
BOXES = '[\n  {"box_2d": [10, 20, 300, 400], "label": "cyst"}\n]'

PLAIN = [
    "> 50% stenosis.",
    "Axial CT. Here is the tumour; surgical options: resection.",
    "I do not see a fracture. AP radiograph.",
    "I cannot rule out pneumonia.",
    "Axial T2*-weighted and T2* images: a lesion (*) and a cyst (**) of 2*3 cm.",
    "Uptake by group; *p<0.05, **p<0.01, ***p<0.001.",
    "Chest X-ray: no effusion. Note: the tube is in place. Please note the clip.",
    '"Bird\'s beak" sign, also called "rat tail"',
    "\u2018Railway track\u2019 and \u2018bull\u2019s eye\u2019 signs of Crohn\u2019s disease.",
    "Figure-of-eight sign. There is a cyst, and here is the needle: it is bent.",
    "I-131 scan; the nodule cannot be seen.",
    "Chiari I malformation. I: ileum; I indicates it. Type I can be subtle.",
    "Figure 3 sign in coarctation of the aorta.",
    "Figure 1: Free air under the diaphragm.",
    "Fig. 2. Colours are as in the caption of Figure 1: red is the artery.",
    "- Panoramic radiograph at 11 years.",
    "1. Liver 2. Spleen 3. Kidney",
    "# 35 has a periapical lesion.",
    "[18F]FDG PET of the carotid [CCA], from [12, 13] [Video 7].",
    "Wall <3 mm and lumen >5\u2009mm, with LV<RV>LA and a clot <arrow> in it.",
    "Thought to be a cyst. If you look closely, you can see its wall.",
    "Texture analysis: a region of interest. Treatment response: partial.",
    "Peritoneal reflection: the mass lies below it.",
    "Thought to be benign: a cyst.",
    "Option 1: a short stem.",
    "Final: the prompt diagnosis was made on CT. If you want to see it, use contrast.",
    "Fig. A. Doppler [FINAL] image of the <LV> and <RV>.",
    "Radiographie du thorax:déminéralisation des côtes «en verre».",
]
THINKING = [
    "<think>{}</think>",
    "{}</think>\n\n",
    "<unused94>thought\n{}<unused95>",
    "thought\n{}<unused95>",
    "<|channel>thought\n{}<channel|>",
    "{}<channel|>",
    "<思考>{}</思考>",
    "<my notes>{}</my notes>",
    "◁think▷{}◁/think▷",
    "[THINK]{}[/THINK]",
    "<seed:think>{}</seed:think>",
    "<|begin_of_thought|>{}<|end_of_thought|>\n",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    "```thinking\n{}\n```\n",
    "Reasoning: {}\n\nFinal answer:\n",
]
WRAPPERS = [
    "{}",
    '"{}"',
    "**{}**",
    "Caption: {}",
    "**Caption:** {}",
    'Sure! Here\u2019s a short figure caption for this medical image:\n\n"{}"',
    "Sure! Here's a caption:\n\n**{}**\n\nLet me know if you need more.",
    "Here you go:\n\n{}",
    "Here is the caption. {}",
    "Based on the similar images, a suitable caption would be: {}",
    " **Image Description:**\n\n{}",
    "Description: A scan.\nCaption: {}",
    "### Figure Caption\n{}\n\n### Explanation\nThe mass is round.",
    "# Medical Image Description\r\n\r\n{}",
    "The image is a CT scan.\n\nSuggested caption: {}\n\n*Note: I am not a doctor.*",
    "I can't give a diagnosis, but here is a caption: {}",
    "Draft caption: A scan.\nToo short.\nFinal caption: {}",
    "{}\n\n(Note: the example captions were only a guide.)",
    "{}\n\n---\n\n**Disclaimer:** For research only.",
    "{}\n\nExplanation of the caption: it names the scan.",
    "Here is a caption:\n\n---\n\n{}\n\n---\n\n**To refine it, could you tell me:** the age?",
    "{}\n\nAlternative caption: Chest film.",
    "Here are three possible captions:\n\n1. {}\n2. CT.\n3. A scan.",
    "Here are a few options:\n\n- **Short:** {}\n- **Shorter:** CT.",
    '"{}"\n\nI\'ve kept it concise.',
    "```text\n{}\n```",
    "{}\n```",
    "{}\n\n```json\n" + BOXES + "\n```",
    BOXES + "\n{}",
    "<answer>{}</answer>",
    "{}<end_of_utterance><|im_end|></s>",
]
THOUGHTS = [
    "Zebra. The scan is axial.",
    "I am asked for a zebra. Let me look.\n\n1.  **Modality:** CT.\n2.  **Finding:** a nodule.",
    'Caption: a zebra?\nIt goes in <answer> tags, or in {"caption": "zebra"}.',
]


def wrapped(wrapper, text):
    return wrapper.replace("{}", text)


def random_caption(rng):
    words = "CT MRI of the left mass T2* (*) (arrow) <5 >2 mm [12] Note: (a) 3.5 I II here caption"
    made_up = f"Axial {' '.join(rng.choices(words.split(), k=rng.randint(1, 12)))} seen."
    return rng.choice([made_up, made_up, rng.choice(PLAIN)])


def random_marks(rng):
    """Return the two marks of a block, as a model that is yet to come may write them."""
    name = "".join(rng.choices("bcdfgklmnpqvwxz", k=rng.randint(4, 9)))
    shapes = "<N> </N>,<|N> <N|>,<|N_start|> <|N_end|>,[N] [/N],◁N▷ ◁/N▷,<N7> <N8>,<|N|> <|/N|>"
    return rng.choice(shapes.split(",")).replace("N", name).split()


@pytest.mark.parametrize("caption", PLAIN)
def test_a_plain_caption_is_unchanged_and_raises_no_doubt(caption):
    assert (read_reply(caption), leftover(caption)) == (Reading(caption), None)


@pytest.mark.parametrize(
    "wrapper",
    [
        *WRAPPERS,
        "**Figure 1.** {}",
        "Fig. 2: *{}*",
        '**Caption:** "Figure X: {}"\n\nLet me know if you need a longer one!',
        "Okay, here are a few caption options:\n\n**Option 1 (Short):**\n> {}\n\n**Option 2:** CT.",
        "Caption - {}",
        "Okay, here is a description of the image:\n\n{}",
        "## Thinking\n\nIt is round.\n\n## Final Response\n\n{}",
        "Reasoning: It is round.\nAnswer: {}",
        'The caption is "{}"',
        "{}\n\nNote: This is not a diagnosis.",
        "Caption: {} Reasoning: it is round.",
        "Here is my caption:\n\nIt is round.\n\nCaption: {}",
        "# Chest CT\n\n{}",
        "{} I hope this helps.",
        "<pad> {}</s>",
        "<|im_start|>assistant\n{}<|im_end|>",
        "<answer>{}</answer><reasoning>It is round.</reasoning>",
        "The steps.\n[BEGIN FINAL RESPONSE]\n{}\n[END FINAL RESPONSE]",
        "<|begin_of_box|>{}<|end_of_box|>",
        'It is round.\n```json\n{"reasoning": "Round.", "caption": "{}"}\n```',
        '[{"caption": "{}"}]',
        '{}\n[{"box_2d": [1, 2, 3, 4], "caption": "mass"}]',
    ],
)
def test_a_wrapper_is_removed(wrapper):
    assert read_reply(wrapped(wrapper, CAPTION)) == Reading(CAPTION, thinks="<reas" in wrapper)


@pytest.mark.parametrize("block", THINKING)
def test_thinking_is_removed(block):
    assert read_reply(wrapped(block, THOUGHTS[1]) + CAPTION).caption == CAPTION


def test_a_caption_on_several_lines_keeps_them_all():
    lines = [CAPTION, "Longer arrows, the wall; short arrows, a cyst."]
    assert read_reply("\n".join(lines)) == Reading(" ".join(lines))


def test_a_captions_own_headings_are_kept():
    assert read_reply("Findings: a mass.\nImpression: a cyst.") == Reading(
        "Findings: a mass. Impression: a cyst."
    )


def test_a_random_plain_caption_is_unchanged():
    rng = random.Random(0)
    for caption in (random_caption(rng) for _ in range(2000)):
        assert read_reply(caption) == Reading(caption)


def test_a_wrapped_caption_comes_back_whole_or_is_a_failure():
    rng, failures = random.Random(0), 0
    for _ in range(3000):
        caption = random_caption(rng)
        block = rng.choice(["", rng.choice(THINKING), "{}".join(random_marks(rng))])
        answer = rng.choice([wrapped(one, caption) for one in rng.sample(WRAPPERS, 9)] + [None])
        reply = wrapped(block, rng.choice(THOUGHTS)) + (answer or json.dumps({"caption": caption}))
        reading = read_reply(reply)
        assert (reading.caption, bool(reading.fault)) in [(caption, False), ("", True)], reply
        failures += bool(reading.fault)
    assert failures < 150


def test_thinking_that_is_cut_off_anywhere_gives_no_caption():
    rng = random.Random(0)
    opened = [block for block in THINKING if not block.startswith(("{}", "Reasoning", "<my "))]
    for _ in range(1000):
        block = rng.choice([rng.choice(opened), "{}".join(random_marks(rng))])
        thought = rng.choice(THOUGHTS)
        reply = block.partition("{}")[0] + thought[: rng.randint(3, len(thought))]
        assert read_reply(reply, cut_off=True).caption == "", reply


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("I\u2019m sorry, but I can\u2019t help with that.", "refused"),
        ("I am unable to interpret medical images.\n\nAsk a radiologist.", "refused"),
        ("I don't see an image.", "refused"),
        ("As an AI, I have no eyes.", "refused"),
        (' \n"..."', "empty"),
        ("<think>Hm.</think>", "empty"),
        (f"```json\n{BOXES}\n```", "empty"),
        ("The user wants a caption: something short. It is a CT.", "unclear"),
        ("Okay, so this is a CT. It has a mass.", "unclear"),
        ("It is a CT. I should name the mass.", "unclear"),
        ("Thinking Process:\nIt is a CT.", "unclear"),
        ("First, I need to identify the modality. It is a CT.", "unclear"),
        ("The task is to write a short caption. It is a CT.", "unclear"),
        ("Here are my reasoning steps:\nIt is a CT.", "unclear"),
        ("Thinking Process:\n1. It is a CT.\n2. Draft caption: A scan. Too short.", "unclear"),
        ("Reasoning: It is a CT. Draft caption: A scan. Too short.", "unclear"),
        (f"analysisIt is round.assistantfinal{CAPTION}", "unclear"),
        (f"Caption: {CAPTION}\nRationale: it is round.", "unclear"),
        ('"Bird beak sign"\nThe oesophagus tapers.', "unclear"),
        (f"It looks round.\n\n{CAPTION}", "unclear"),
        (f"It looks round.\n\n---\n\n{CAPTION}", "unclear"),
        (f"Caption: {CAPTION}\n\nIt measures 2 cm.", "unclear"),
        ("Axial CT of a quiz case. Answer: a cyst.", "unclear"),
        ("1. **Modality:** CT.\n2. **Finding:** a nodule.", "unclear"),
        (f"{CAPTION}<|novel|>It looks round.", "unclear"),
        (f"{CAPTION}</s>It looks round.", "unclear"),
        (f"%%think%%It looks round.%%end%%{CAPTION}", "unclear"),
        ("<novel>It looks round.</novel>", "unclear"),
        ("<organ>Liver</organ> with a mass.", "unclear"),
        ('{"caption": "Axial CT', "unclear"),
    ],
)
def test_a_reply_without_a_clear_caption_gives_its_fault(text, fault):
    reading = read_reply(text)
    assert (reading.caption, reading.fault) == ("", fault)


@pytest.mark.parametrize(
    "piece",
    [
        "\n",
        "[",
        " ",
        "<",
        "<a>",
        "</think>",
        "**a ",
        "*a ",
        "```",
        '{"a":',
        "Caption: ",
        "I ",
        ". ",
    ],
)
def test_a_huge_reply_is_read_in_one_pass(piece):
    """At this length, work that grows with its square would not end."""
    assert read_reply(piece * (200_000 // len(piece))).fault in ("empty", "unclear")


def test_a_caption_is_found_after_any_amount_of_thinking_or_blank_lines():
    assert read_reply("Hm. " * 100_000 + "</think>" + "\n" * 16_000 + CAPTION).caption == CAPTION
    assert read_reply("Caption:" + "\n" * 16_000 + CAPTION).caption == CAPTION


def test_validate_names_the_rows_with_a_raw_reply_and_a_repair_guesses_at_none():
    file = TESTS / "faults" / "leftover_thinking.csv"
    for result in (clefkit.validate(file), clefkit.validate(file, fix="fixed.csv")):
        [finding] = [finding for finding in result.findings if "thinking" in str(finding)]
        assert [place.detail for place in finding.places] == [
            "img_0 has <unused95>",
            "img_1 has ```",
            "img_2 has ```",
            "img_3 has (Note: the example captions were only a guide.)",
        ]
    before, after = (csv.reader(io.StringIO(Path(one).read_text())) for one in (file, "fixed.csv"))
    assert [row[1].split() for row in after] == [row[1].split() for row in before]


@pytest.mark.parametrize("wrapper", [*(block + "CT." for block in THINKING), *WRAPPERS[3:10]])
def test_a_raw_reply_is_known_when_it_is_on_one_line(wrapper):
    assert leftover(" ".join(wrapped(wrapper, CAPTION).split()))
