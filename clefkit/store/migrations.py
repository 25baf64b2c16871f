"""Brings what earlier releases stored into today's form. Only this module knows their formats.

A file is migrated in memory as it is read, and stays as it is on disk. To change a format, add a
function to the end of its `Format`, which raises its number, and test it in `test_migrations.py`.
"""

import ast
import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tomllib import TOMLDecodeError
from typing import Any, NamedTuple, TypeAlias

from pydantic import TypeAdapter, ValidationError

from clefkit.api import BackboneOptions, Plugin, TrainingOptions
from clefkit.api.limits import read_json, read_toml_file
from clefkit.api.systems import System, fetched_names, stated_models
from clefkit.errors import ClefkitError, UsageError
from clefkit.loader.importing import CODE_MIGRATIONS
from clefkit.loader.spec import format_value, parse_spec
from clefkit.store.files import check_format
from clefkit.store.keys import digest
from clefkit.store.manifest import Manifest, StageRecord, fingerprint_of

Stored: TypeAlias = dict[str, Any]


class Format:
    """One kind of file, with its migrations in order. The first turns format 1 into format 2."""

    def __init__(self, *migrations: Callable[[Stored, Path], None]) -> None:
        self._migrations = migrations
        self.number = len(migrations) + 1

    def migrated(self, stored: Stored, file: Path) -> Stored:
        """Return the file's content in today's format. Refuse a format that is newer."""
        check_format(file, stored.get("format"), self.number)
        for migrate in self._migrations[max(stored["format"], 1) - 1 :]:
            migrate(stored := copy.deepcopy(stored), file)
        return stored | {"format": self.number}


# Options, wherever they are stored.

_RENAMED_OPTIONS = {
    "vlm": {"concepts": "hints", "guide": "concepts", "guide_weight": "concept_weight"},
    "served": {"concepts": "hints"},
    "synthesizer": {"concepts": "hints"},
}
_GUIDE_WEIGHT = 0.15
_FAMILIES = {
    "vlm": {"tiles", "finetune", "max_side"},
    "served": {"url", "concurrency", "max_side"},
    "synthesizer": {"source_tokens", "neighbours", "concepts"},
}
"""Options that were always stored, by which a user's subclass of these plugins is known."""


def _family(options: Iterable[str], default: str) -> str:
    stored = set(options)
    return next((name for name, own in _FAMILIES.items() if own <= stored), default)


def _renamed(options: Mapping[str, Any], plugin: str) -> Stored:
    names = _RENAMED_OPTIONS.get(plugin, {})
    return {names.get(key, key): value for key, value in options.items()}


def _escaped_specs(options: Stored) -> Stored:
    """Escape `+` and `weight=` in `stop_on` and a self-critical reward, which were never sums."""
    keys = ("stop_on", "reward") if options.get("loss") == "scst" else ("stop_on",)
    specs = {key: options[key] for key in keys if isinstance(options.get(key), str)}
    in_a_sum = re.compile(r"(?=\+\D|(?<=[:,])weight=)")
    return options | {key: in_a_sum.sub(r"\\", spec) for key, spec in specs.items()}


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        inner = value.items() if isinstance(value, dict) else ()
        yield from [(f"{key}.{option}", item) for option, item in inner] or [(key, value)]


def _renamed_setting(key: str) -> str:
    """Rename a setting that is for one plugin, as `guide` and `guide_weight` were."""
    plugin, _, option = key.rpartition(".")
    plugin = plugin or ("vlm" if option in ("guide", "guide_weight") else "")
    names = _RENAMED_OPTIONS.get(plugin, {})
    return f"{plugin}.{names[option]}" if option in names else key


def _renamed_settings(settings: Stored, *, hinted: bool, vlm: bool, guided: bool) -> Stored:
    """Return settings that reach the same plugins as before.

    The flags say whether they may be applied to a plugin that takes hints, to `vlm`, and to a `vlm`
    with a guide. Of these, a plain `concepts` or `concept_weight` guided none.
    """
    # Those for one plugin come last, and so win.
    ordered = sorted(_flat(settings), key=lambda setting: "." in setting[0])
    renamed = {_renamed_setting(key): value for key, value in ordered}
    if "concepts" in renamed and hinted:
        renamed["hints"] = renamed["concepts"]
    if "concepts" in renamed and vlm:
        renamed.setdefault("vlm.concepts", "none")
    if "concept_weight" in renamed and guided:
        renamed.setdefault("vlm.concept_weight", _GUIDE_WEIGHT)
    return _escaped_specs(renamed)


# manifest.json

_OMITTED_BY_GROUP: dict[tuple[str, ...], Stored] = {
    ("min_epochs", "accumulate", "lr_decay", "warmup_steps", "clip_norm"): {
        "precision": "auto",
        "backbone_lr": None,
        "schedule": "linear",
        "plateau_patience": 1,
        "plateau_factor": 0.5,
        "ema": 0.0,
    },
    ("negative_focus", "negative_clip", "tta"): {
        "brightness": 0.0,
        "contrast": 0.0,
        "positive_focus": 0.0,
        "focal_gamma": 2.0,
        "focal_alpha": 0.25,
        "init": None,
    },
    ("backbone", "weights", "image_size", "encoder"): {"precision": "auto", "embeddings": []},
    ("train_tokens", "max_tokens", "min_count"): {"max_vocabulary": None},
    ("train_tokens", "max_tokens", "candidates", "concepts"): {
        "init": None,
        "loss": "cross-entropy",
        "reward": "rouge1",
        "reward_precision": "fp32",
        "sample_tokens": None,
        "group_size": 8,
        "kl_weight": 0.1,
        "cross_entropy_share": 0.0,
        "sft_epochs": 0,
        "sft_lr": "auto",
    },
}
"""The options that were left out at these values. Anyone's plugin may have inherited a group, so
each is known by those of its options that were always stored."""
_OMITTED_BY_PLUGIN: dict[str, Stored] = {
    "vlm": {"quantize": "none", "guide": None, "guide_weight": _GUIDE_WEIGHT, "verbatim": True},
    "served": {"precision": "auto", "max_cut_off": 1.0},
    "file": {"encoding": None},
    "scores": {"encoding": None},
}
_FORMER_METRIC_OPTIONS: dict[str, Stored] = {
    "alignscore": {"informative": False},
    "concept_f1": {"negation": False},
    "well_formed": {"former": True},
}
"""The options under which a metric scores as it did. A stage may score again when it predicts."""
_WITHOUT_CAPTIONS = {"run", "file", "scores", "dedupe", "fuser"}
_WITHOUT_CAPTIONS |= {"denoiser", "bart", "clinical-bart", "t5", "clinical-t5"}
_FALLBACK_WARNING = re.compile(r"'([^']+)' could not be fetched.* As \w*weights=optional, ")


def read_manifest(stored: Stored, file: Path) -> Manifest:
    """Return the manifest with this content. Its `format` stays the one that it was stored in."""
    today = RUN_FORMAT.migrated(stored, file)
    for stage in today["stages"]:
        if stage.get("models") is None:
            record = StageRecord.model_validate(stage | {"models": {}})
            stage |= _with_models(record, _fallbacks_in(today["warnings"])).model_dump()
    # Other runs hold the fingerprint, so it is of the options as they were stored.
    fingerprint = fingerprint_of(stored["stages"])
    return Manifest.model_validate(today | {"format": stored["format"], "fingerprint": fingerprint})


def _mark_as_unchecked_for_leaks(manifest: Stored, _: Path) -> None:
    manifest |= {"checked_for_leaks": False, "final_fit_reaches_runs": False}


def _complete_stages(manifest: Stored, _: Path) -> None:
    """Give each stage all its options, by today's names, and say whether it stores captions."""
    stages = [*manifest["stages"], *manifest.get("first_fit", ()), manifest["baseline"]]
    for stage in filter(None, stages):
        _complete_stage(stage, manifest["task"])


def _complete_stage(stage: Stored, task: str) -> None:
    bundled = stage["plugin"] if stage["package"] == "clefkit" else ""
    options, idle = stage["options"], stage.get("idle_options", [])
    family = _family([*options, *idle], default=bundled)
    omitted = dict(_OMITTED_BY_PLUGIN.get(family, {}))
    for always_stored, group in _OMITTED_BY_GROUP.items():
        omitted |= group if {*options, *idle}.issuperset(always_stored) else {}
    if family == "synthesizer":  # It had backbone options of its own, and not the group.
        omitted.pop("embeddings", None)
    options |= {key: value for key, value in omitted.items() if key not in (*options, *idle)}

    stage["options"] = _escaped_specs(options)
    _pin_metrics(stage)
    for field in ("options", "upstream", "models", "other_fits"):
        if stage.get(field):
            stage[field] = _renamed(stage[field], family)
    stage["idle_options"] = list(_renamed(dict.fromkeys(idle), family))

    if task == "concepts" or bundled in _WITHOUT_CAPTIONS:
        stage["stores_captions"] = False
    elif bundled:  # Most kept all captions, for guidance.
        needs_neighbours = bundled in ("served", "synthesizer")
        stage["stores_captions"] = not needs_neighbours or bool(options.get("neighbours"))
    for option, stages in stage.get("other_fits", {}).items():
        for other in stages:
            _complete_stage(other, "concepts" if option in ("concepts", "hints") else task)


def _pin_metrics(stage: Stored) -> None:
    """Give a stage's metrics their former options, in each SPEC or sum that names them."""
    used, options = stage.get("metrics", ()), stage["options"]
    for name, settings in used:
        settings |= _FORMER_METRIC_OPTIONS.get(name, {})
    for name in _FORMER_METRIC_OPTIONS.keys() & dict(used):
        texts = {key: value for key, value in options.items() if isinstance(value, str)}
        options |= {key: _pinned(text, name) for key, text in texts.items()}


def _pinned(mix: str, metric: str) -> str:
    former = _FORMER_METRIC_OPTIONS[metric].items()
    pins = ",".join(f"{key}={format_value(value)}" for key, value in former)
    term = rf"((?:^|(?<!\\)\+)\s*{metric})\s*(?:([:,])(?=\s*\w)|:?\s*(?=\+|$))"
    return re.sub(term, lambda found: f"{found[1]}:{pins}{',' if found[2] else ''}", mix)


def _fallbacks_in(warnings: Iterable[str]) -> dict[str, str]:
    """Return the models that got random weights, which release 0.1.0 recorded only by a warning."""
    return {found[1]: "fallback" for text in warnings if (found := _FALLBACK_WARNING.search(text))}


def _with_models(record: StageRecord, fallbacks: Mapping[str, str]) -> StageRecord:
    """Fill in `models`, which release 0.1.0 did not record, by asking the installed plugin."""
    from clefkit.store.stated_models import with_stated_models, without_timm  # Slow for --help.

    if record.kind in ("run", "file"):
        models = {key: format_value(value) for key, value in record.options.items() if value}
        return record.model_copy(update={"models": models})
    try:
        plugin = installed_plugin(record)
        names = [*(model.name or "" for model in stated_models(plugin)), *fetched_names(plugin)]
        own = {name: fallbacks[name] for name in map(without_timm, names) if name in fallbacks}
        return with_stated_models(record, plugin, own)
    except Exception:  # The plugin is uninstalled, or fails on the unvalidated options.
        models = {key: format_value(record.options[key]) for key in record.upstream}
        models["models"] = f"unknown without {record.package} {record.version}"
        random = [record.label] if record.facts.get("weights") == "random" else []
        return record.model_copy(update={"models": models, "random_weights": random})


def configure_as_fitted(cls: type[Plugin], options: Stored) -> Plugin:
    """Make a stored stage's plugin. Earlier releases had no limit on `patience` and the like."""
    from clefkit.loader import registry  # Slow for --help.

    try:
        return cls.model_validate(options)
    except ValidationError as error:
        above = (fault for fault in error.errors() if fault["type"] == "less_than_equal")
        limits = {str(fault["loc"][0]): fault["ctx"]["le"] for fault in above}
    stored = {key: options[key] for key in limits if isinstance(options.get(key), int | float)}
    within = {key: limits[key] for key in stored}
    return registry.configure(cls, options | within).model_copy(update=stored)


def installed_plugin(record: StageRecord) -> System:
    """Return the installed plugin with a stored stage's options, to ask it about itself."""
    from clefkit.loader import registry  # Slow for --help, as is the next.
    from clefkit.loader.origins import Origin, with_origins

    cls = registry.find(record.kind, record.plugin).cls
    if cls.revision != record.revision or not issubclass(cls, System):
        raise ClefkitError(f"Another revision of '{record.plugin}' is installed.")
    # Each option is validated alone: a run that one names may be gone, and stays as `@RUN`.
    types: Stored = {key: field.annotation for key, field in cls.model_fields.items()}
    options = {
        key: value if key in record.upstream else TypeAdapter(types[key]).validate_python(value)
        for key, value in record.options.items()
    }
    origin = Origin(path=Path(record.label), options=record.options)  # So that no code runs.
    return with_origins(cls.model_construct(**options), [origin])


# Fitted models, and the code that a run keeps


class FormerNetwork(NamedTuple):
    description: Stored
    weights: Path


def former_gru(folder: Path) -> FormerNetwork | None:
    """Return the vocabulary and weights of a `cnn-rnn` from before it was a `TorchCaptioner`."""
    if not (words := folder / "words.json").exists():
        return None
    return FormerNetwork({"vocabulary": json.loads(words.read_bytes())}, folder / "gru.safetensors")


class EmbeddingOptions(BackboneOptions):
    """A former public class, for the code of earlier runs. So are the next three."""


class OptimizerOptions(TrainingOptions):
    pass


class FineTuningOptions(OptimizerOptions):
    pass


class LoadedModel:
    """It served only the method `loaded_models`, which is no longer called."""


_FORMER = "EmbeddingOptions|OptimizerOptions|FineTuningOptions|LoadedModel"
_API_IMPORT = re.compile(r"from clefkit\.api import (\([^)]*\)|.*)")
_BUNDLED_IMPORT = re.compile(r"from (clefkit_plugins\.\w+)[\w.]* import")


def _migrated_code(text: str) -> str:
    """Return a module of a run's `code` with today's names. Its lines keep their numbers."""

    def bundled_import(found: re.Match[str]) -> str:
        with suppress(ImportError):
            if find_spec(found[0].split()[1]):
                return found[0]
        return f"from {found[1]} import"  # The package of each kind has all its plugins.

    def api_import(found: re.Match[str]) -> str:
        if not re.search(_FORMER, found[1]):
            return found[0]
        names = (name.strip() for name in re.sub(r"#.*|[()]", "", found[1]).split(","))
        imports = (
            f"from {__name__ if re.match(_FORMER, name) else 'clefkit.api'} import {name}"
            for name in filter(None, names)
        )
        return "; ".join(imports) + "\n" * found[0].count("\n")

    text = _BUNDLED_IMPORT.sub(bundled_import, _API_IMPORT.sub(api_import, text))
    here = f"__import__('importlib').import_module('{__name__}')"
    text = re.sub(rf"\b(?:clefkit\.)?api(?=\.(?:{_FORMER})\b)", here, text)
    # A plugin that states only names has its backbone stated for it.
    return text.replace("self.backbone_models()", "[]")


_MEMORY_FIELD = re.compile(
    "overrides|trained|frozen_layers|precision|quantize|lora_rank|alone|adapts_images"
)


def _without_memory_fields(text: str) -> str:
    """Return a module of a run's `code` with `**{}` for each former field of `PretrainedModel`."""
    with suppress(SyntaxError):  # The import reports it.
        fields = [
            field
            for call in ast.walk(ast.parse(text))
            if isinstance(call, ast.Call)
            and ast.unparse(call.func).endswith(("PretrainedModel", "stated_backbone"))
            for field in call.keywords
            if _MEMORY_FIELD.fullmatch(field.arg or "")
        ]
        lines = text.encode().splitlines(keepends=True)  # Columns count bytes.
        for field in sorted(fields, key=lambda one: (one.lineno, one.col_offset), reverse=True):
            first, last = field.lineno - 1, (field.end_lineno or field.lineno) - 1
            empty = b"**{}" + b"\n" * (last - first)
            kept = lines[first][: field.col_offset] + empty + lines[last][field.end_col_offset :]
            lines[first : last + 1] = [kept]
        return b"".join(lines).decode()
    return text


CODE_MIGRATIONS.extend([_migrated_code, _without_memory_fields])


# step.json and images.json


def _merge_basis(stored: Stored, _: Path) -> None:
    """Move a step's dependencies, which release 0.1.0 did not record, among its other fields."""
    step = stored["step"]
    step |= stored.pop("basis", None) or {"models": _fallbacks_in(step["warnings"])}
    step.pop("code", None)
    step["reads"] = step.get("reads") or {}


def former_shared_key(kind: str, key: Stored, source: Stored, used: Iterable[str]) -> Stored | None:
    """Return the key under which a fit has `used` its plugin's shared work, if it is a former one.

    Such steps do not say which files they read, so only that fit may use them.
    """
    names = {name.partition("/")[2][:64] for name in used if name.startswith(f"shared-{kind}/")}
    return next((old for old in (key, {"key": key, **source}) if digest(old) in names), None)


def _add_images_of_final_fit(images: Stored, _: Path) -> None:
    images.setdefault("final", [])


# recipe.toml, clefkit.toml, sweep.json, exports and scores files


def _rename_in_recipe(recipe: Stored, _: Path) -> None:
    entries = [*recipe.get("captioners", ()), *recipe.get("post", ()), recipe.get("ensemble")]
    tables = [table for entry in entries if (table := _as_table(entry))]
    plugins = {table["plugin"] for table in tables}
    if settings := recipe.get("settings"):
        keys = [key for table in (*tables, dict(_flat(settings))) for key in table]
        guided = any(key.rpartition(".")[2] == "guide" for key in keys)
        hinted, vlm = not plugins.isdisjoint(_RENAMED_OPTIONS), "vlm" in plugins
        recipe["settings"] = _renamed_settings(settings, hinted=hinted, vlm=vlm, guided=guided)
        if hinted and not any(map(_takes_concepts, plugins)):
            recipe["settings"].pop("concepts", None)
    for key in ("captioners", "post"):
        if isinstance(recipe.get(key), list):
            recipe[key] = list(map(_renamed_entry, recipe[key]))
    # clefkit wrote these two keys, and in such a recipe it spelled out the idle options too.
    if {"sample", "skip_bad_images"} <= recipe.keys():
        recipe["skip_idle_options"] = True


def _as_table(entry: object) -> Stored | None:
    """Return an entry that names a plugin as a table. The recipe's reader explains a faulty one."""
    if isinstance(entry, str) and not entry.startswith("@"):
        with suppress(UsageError):
            spec = parse_spec(entry)
            return {"plugin": spec.name, **spec.options}
    return entry if isinstance(entry, dict) and isinstance(entry.get("plugin"), str) else None


def _renamed_entry(entry: object) -> object:
    if not (table := _as_table(entry)):
        return entry
    family = _family(table, default=table["plugin"])
    renamed = _escaped_specs(_renamed(table, family))
    if family == "vlm" and table.get("init") and str(table.get("lora_rank")) == "16":
        del renamed["lora_rank"]  # The default stood for the rank of that run's adapters.
    if isinstance(entry, dict):
        return renamed
    options = ",".join(f"{key}={value}" for key, value in renamed.items() if key != "plugin")
    return entry if renamed == table else f"{table['plugin']}:{options}"


def _takes_concepts(plugin: str) -> bool:
    """Say whether a plugin has the option `concepts` today. One that is not installed may."""
    from clefkit.loader import registry  # Slow for --help.

    for kind in ("captioner", "ensembler", "post-processor"):
        with suppress(ClefkitError):
            return "concepts" in registry.find(kind, plugin).cls.model_fields
    return True


def _rename_in_config(config: Stored, _: Path) -> None:
    if settings := config.get("settings"):
        config["settings"] = renamed = _renamed_settings(
            settings, hinted=True, vlm=True, guided=True
        )
        if renamed.get("finetune") in ("none", "lora", "whole"):  # Taggers had no such option.
            renamed.setdefault("vlm.finetune", renamed.pop("finetune"))


def _rename_in_sweep(sweep: Stored, file: Path) -> None:
    """Rename the keys of the grid. What `concepts` meant depends on the runs' plugins."""
    plugins: set[str] = set()
    for run in (run for point in sweep["points"] for run in point["runs"]):
        with suppress(OSError, ValueError, KeyError):
            manifest = read_json(file.parents[1] / run["name"] / "manifest.json")
            plugins.update(
                _family(stage["options"], stage["plugin"]) for stage in manifest["stages"]
            )
    plain = {} if plugins.isdisjoint(_RENAMED_OPTIONS) else {"concepts": "hints"}
    for point in sweep["points"]:
        options = point["options"].items()
        point["options"] = {plain.get(key) or _renamed_setting(key): item for key, item in options}


def _drop_caption_counts(index: Stored, _: Path) -> None:
    """Name the models that hold captions. The one caption of a baseline was counted among them."""
    contents = index["contents"]
    models = list(contents["training_captions"])
    contents["baseline_captions"] = [model for model in models if " (baseline) of " in model]
    contents["training_captions"] = [model for model in models if " (baseline) of " not in model]


def migrated_decision_rule(stored: Stored, scores_format: int) -> Stored:
    """Return a scores file's decision options. Format 1 omitted those at their defaults."""
    omitted = {"decide": "threshold", "threshold_range": [0.1, 0.7], "min_concepts": 0}
    return omitted | stored if scores_format == 1 else stored


RUN_FORMAT = Format(_mark_as_unchecked_for_leaks, _complete_stages)
STEP_FORMAT = Format(_merge_basis)
IMAGES_FORMAT = Format(_add_images_of_final_fit)
RECIPE_FORMAT = Format(_rename_in_recipe)
CONFIG_FORMAT = Format(_rename_in_config)
SWEEP_FORMAT = Format(_rename_in_sweep)
LADDER_FORMAT = Format()
AUTO_FORMAT = Format()
EXPORT_FORMAT = Format(_drop_caption_counts)


def read_toml(file: Path, form: Format) -> Stored:
    """Read a recipe or a `clefkit.toml`. One that states no `format` is taken for today's."""
    try:
        content = read_toml_file(file)
    except OSError as error:
        raise ClefkitError(f"{file} cannot be read: {error.strerror}.") from error
    except (TOMLDecodeError, UnicodeError) as error:
        raise ClefkitError(f"{file} is not valid TOML in UTF-8: {error}.") from error
    except ValueError as error:
        raise ClefkitError(f"{file} cannot be read: {error}.") from error
    content = {"format": form.number} | content
    try:
        return form.migrated(content, file)
    except (TypeError, AttributeError):  # A key has the wrong type, which validation explains.
        return content
