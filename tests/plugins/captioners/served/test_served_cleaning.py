"""The caption in a chat model's reply."""

import pytest

from clefkit_plugins.captioners.served.cleaning import clean
from clefkit_plugins.captioners.served.replies import Reply

CAPTION = "Axial CT showing a mass (arrow)."


def cleaned(text, **marks):
    return clean(Reply(image="a", text=text, **marks))


@pytest.mark.parametrize(
    "wrapper",
    [
        'Sure! Here\u2019s a short figure caption for this medical image:\n\n"{}"',
        "Here is the caption. {}",
        "Based on the similar images, a suitable caption would be: {}",
        "**Figure 1.** {}",
        " **Image Description:**\n\n{}",
        "Description: A scan.\nCaption: {}",
        "Fig. 2: *{}*",
        '**Caption:** "Figure X: {}"\n\nLet me know if you need a longer one!',
        "### Figure Caption\n{}\n\n### Explanation\nThe mass is round.",
        "# Medical Image Description\r\n\r\n{}",
        "The image is a CT scan.\n\nSuggested caption: {}\n\n*Note: I am not a doctor.*",
        "Okay, here are a few caption options:\n\n**Option 1 (Short):**\n> {}\n\n**Option 2:** CT.",
        "I can't give a diagnosis, but here is a caption: {}",
        "```text\n{}\n```",
        "{}<end_of_utterance><|im_end|></s>",
        "{} I hope this helps.",
        "{}\n\n---\n\n**Disclaimer:** For research only.",
        "Here is a caption:\n\n---\n\n{}\n\n---\n\n**To refine it, could you tell me:** the age?",
        "{}\n\nAlternative caption: Chest film.",
        "Here are three possible captions:\n\n1. {}\n2. CT.\n3. A scan.",
        "Here are a few options:\n\n- {}\n- CT.",
        '"{}"\n\nI\'ve kept it concise.',
        "<think>Caption: a liver?\nI cannot tell.</think>\n\n{}",
        "The template opened this block.</think><answer>{}</answer>",
    ],
)
def test_a_wrapper_is_removed(wrapper):
    assert cleaned(wrapper.format(CAPTION)) == (CAPTION, None)


@pytest.mark.parametrize(
    "caption",
    [
        "Axial T2*-weighted and T2* images: a lesion (*) and a cyst (**) of 2*3 cm.",
        "Chest X-ray: no effusion. Note: the tube is in place. Please note the clip.",
        '"Bird\'s beak" sign, also called "rat tail"',
        "Figure-of-eight sign. There is a cyst, and here is the needle: it is bent.",
        "I-131 scan; the nodule cannot be seen.",
        "Figure 3 sign in coarctation of the aorta.",
    ],
)
def test_a_plain_caption_is_left_alone(caption):
    assert cleaned(caption) == (caption, None)


@pytest.mark.parametrize(
    ("text", "marks", "expected"),
    [
        ("I\u2019m sorry, but I can\u2019t help with that.", {}, ("", "refused")),
        ("I am unable to interpret medical images.", {}, ("", "refused")),
        ("Axial", {"refused": True}, ("", "refused")),
        (' \n"..."', {}, ("", "empty")),
        ("<think>Hm.</think>", {}, ("", "empty")),
        ("<think>It may be a", {"cut_off": True}, ("", "cut_off")),
        (f"{CAPTION} It is 2.5 cm, e.g. In the", {"cut_off": True}, (CAPTION, "cut_off")),
        ('"Axial CT showing a', {"cut_off": True}, ("Axial CT showing a", "cut_off")),
    ],
)
def test_a_fault_is_named(text, marks, expected):
    assert cleaned(text, **marks) == expected
