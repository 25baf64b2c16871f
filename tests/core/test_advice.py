"""Advice in a message can be followed: by the command, from Python, and with the plugin at hand."""

import ast
import inspect
import re
from types import SimpleNamespace

import pytest
from typer.main import get_command

import clefkit
from clefkit.api import Reporter, UsageError
from clefkit.cli.app import app
from clefkit.errors import ARGUMENT_OF_FLAG
from clefkit.loader import registry
from clefkit.pipeline.advice import Advice
from support import REPOSITORY, build, rows, write
from support.small_sample import small_sample

BUILDS = ("run build", "run sweep", "run auto")
SCORING = ("score", "compare", "report")
READERS = (*BUILDS, *SCORING, "validate", "data check", "data merge", "data split")
# The commands that can show a module's messages. The longest match wins; the default is all.
SHOWN_BY = {
    "analysis/comparison": ("compare", "report"),
    "analysis/explaining": ("explain",),
    "analysis/paper": ("paper",),
    "analysis/reporting": ("report",),
    "analysis/reporting/next_steps": ("run build",),  # It writes that command.
    "api/remote": (*BUILDS, "doctor"),
    "auto": ("run auto",),
    "curation/fetch": BUILDS,  # Its advice is for the next command.
    "curation/merge": ("data merge",),
    "data/dataset": (*BUILDS, "run predict", "explain", "data split"),
    "data/discovery": (*READERS, "doctor"),
    "data/tables": READERS,
    "distributed": (*BUILDS, "run predict"),
    "doctor": ("doctor",),
    "ensemblers": (*BUILDS, "doctor"),
    "loader/origins": (*BUILDS, "doctor"),
    "metrics/image_text": (*BUILDS, *SCORING),
    "nn/training": BUILDS,
    "pipeline": BUILDS,
    "pipeline/predict": ("run predict",),
    "pipeline/recipe": (*BUILDS, "doctor"),
    "pipeline/trial": ("run build", "run sweep"),
    "pipeline/sweep": ("run sweep",),
    "scaffold": ("plugins new",),
    "scoring/editions": (*BUILDS, *SCORING, "validate", "data split"),
    "scoring/format_check": ("validate",),
    "scoring/gold": SCORING,
    "scoring/prediction_file": (*SCORING, "validate"),
    "scoring/score": SCORING,
    "scoring/validation": ("validate",),
    "sharing": ("run import",),
    "store/files": BUILDS,  # It says that its flag is for runs.
    "store/runs": BUILDS,
    "store/submissions": ("run record",),
}
# These words name the command that a message's flags belong to.
NAMED_BY = {"run build": r"[Bb]uild (it |the run )?(again|with)", "run sweep": "Repeat the sweep"}
# Another program's flags, one that the user has just given, and one named on a condition.
NO_ADVICE = re.compile(r"^--[a-z-]+(=\S*)?$|Docker|tensorboard|given with --|command has --")


def flags_by_command(group, words=()):
    found = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            found |= flags_by_command(command, (name,))
        else:
            spelled = (flag for one in command.params for flag in (*one.opts, *one.secondary_opts))
            found[" ".join([*words, name])] = set(spelled)
    return found


def messages_with_flags():
    """Yield the module, the text and the flags of each string in the library that names a flag."""
    for root in (REPOSITORY / "clefkit", REPOSITORY / "plugins/clefkit_plugins"):
        for path in root.rglob("*.py"):
            module, source = path.relative_to(root).as_posix(), path.read_text()
            if module.startswith(("cli/", "errors")) or not re.search("--[a-z]", source):
                continue
            pending = [ast.parse(source)]
            for node in pending:
                if isinstance(node, ast.Constant | ast.JoinedStr):
                    parts = getattr(node, "values", [node])
                    text = "".join(
                        str(p.value) if isinstance(p, ast.Constant) else "X" for p in parts
                    )
                    flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))
                    if flags and not NO_ADVICE.search(text):
                        yield module, text, flags
                elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                    pending += ast.iter_child_nodes(node)


@pytest.fixture(scope="module")
def messages():
    found = list(messages_with_flags())
    assert len(found) > 40
    return found


@pytest.fixture(scope="module")
def sample(whole_sample, tmp_path_factory):
    folder = small_sample(whole_sample, tmp_path_factory.mktemp("small"))
    for table in folder.glob("*_manual.csv"):
        table.unlink()
    return folder


def test_a_message_names_only_flags_of_the_commands_that_show_it(messages):
    flags_of, wrong = flags_by_command(get_command(app)), []
    for module, text, flags in messages:
        for command, own in flags_of.items():
            if re.search(f"(^|clefkit ){command}\\b|{NAMED_BY.get(command, '$^')}", text):
                flags = flags - own
        place = max(filter(module.startswith, SHOWN_BY), key=len, default=None)
        if lacking := [c for c in SHOWN_BY.get(place, flags_of) if flags - flags_of[c]]:
            wrong.append(f"{lacking[0]} lacks a flag of {module}: {text}")
    assert not wrong, "\n".join(wrong)


def test_each_flag_of_a_message_has_its_python_argument(messages):
    calls = filter(inspect.isfunction, (getattr(clefkit, name) for name in clefkit.__all__))
    known = {name for call in calls for name in inspect.signature(call).parameters}
    arguments = {argument.partition("=")[0] for argument in ARGUMENT_OF_FLAG.values()}
    assert arguments - known - clefkit.Recipe.model_fields.keys() == set()
    named = {flag for _, _, flags in messages for flag in flags}
    assert named - ARGUMENT_OF_FLAG.keys() == {"--scores"}  # That is `predict_scores`.


def test_python_is_told_the_argument_and_the_command_line_is_not(cli, sample, caplog):
    with pytest.raises(UsageError, match="--ensemble is `ensemble=`"):
        build(sample, "frequent", "frequent")
    result = cli("run", "build", "--data", sample, *["--tagger", "frequent"] * 2)
    assert ("--ensemble" in result.err, "Python" in result.err) == (True, False)
    Reporter().warn("Pass --skip-bad-images.")
    assert "--skip-bad-images is `skip_bad_images=`" in caplog.text


def test_the_advice_on_manual_concepts_can_be_followed(cli, data, whole_sample):
    built = cli("run", "build", "--data", data, "--tagger", "frequent", "--name", "a")
    assert "give it to `clefkit score` as --manual-gold FILE" in built.out
    table = whole_sample / "valid_concepts_manual.csv"
    assert "f1_manual" in cli("score", "a", "--manual-gold", table, "--json").json["scores"]
    (data / table.name).write_bytes(table.read_bytes())
    assert "f1_manual" in build(data, "frequent").scores.scores


def test_retrieval_gets_no_advice_on_training(data):
    for split, step in (("train", 3), ("valid", 1)):
        ids = enumerate(rows(table := data / f"{split}_captions.csv"))
        lines = [f"{key},{'z' * at if at % step else 'Chest X-ray.'}\n" for at, key in ids]
        write(table, "".join(["ID,Caption\n", *lines]))
    spec = "retrieval:backbone=test_resnet,weights=none,image_size=32,neighbours=1"
    build(data, captioners=[spec], name="a")
    for run in (clefkit.open_run("a"), build(data, captioners=["@a"])):
        warnings = " ".join(run.manifest.warnings)
        assert "under the baseline" in warnings
        assert not re.search("learning rate|KL|reward", warnings)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("retrieval", []),
        ("vlm:finetune=none", ["max_tokens", "no_repeat_ngram"]),
        ("cnn-rnn", ["learning rate", "max_tokens", "no_repeat_ngram"]),
        (
            "cnn-rnn:loss=scst,sft_epochs=1",
            ["learning rate", "max_tokens", "no_repeat_ngram", "cross_entropy_share"],
        ),
        (
            "cnn-rnn:loss=grpo,sft_epochs=1",
            ["learning rate", "max_tokens", "no_repeat_ngram", "kl_weight", "cross_entropy_share"],
        ),
    ],
)
def test_advice_names_only_options_that_take_effect(spec, named):
    advice = Advice.of([SimpleNamespace(plugin=registry.create("captioner", spec))])
    text = advice.options + advice.on_length + advice.on_repetition + advice.on_rewards
    options = "learning rate|max_tokens|no_repeat_ngram|kl_weight|cross_entropy_share"
    assert re.findall(options, text) == named


def test_no_text_model_is_said_to_be_random_where_none_is_used(cli, sample):
    entry = "contrastive:text_weights=none"
    tiny = {"backbone": "test_resnet", "weights": "none", "image_size": 32, "epochs": 1}
    recipe = clefkit.Recipe(data=sample, taggers=[entry], settings={"freeze": True})
    clefkit.build_run(recipe, name="a", overrides=tiny)
    assert "random weights, not pretrained ones: test_resnet.\n" in cli("run", "show", "a").out
