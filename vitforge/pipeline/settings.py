"""The settings that a user has given for a bundle. Each stays until it is given again."""

import hashlib
import logging
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from vitforge.bundle import Bundle, Draft
from vitforge.data.output_recipe import RecipeMismatchError
from vitforge.data.preprocess import Preprocess
from vitforge.data.recipe_options import as_flags, options_for
from vitforge.errors import InputError
from vitforge.options import GEOMETRY_OPTIONS, RECIPE_OPTIONS, ExportOptions

if TYPE_CHECKING:
    from vitforge.models.loading.sources import Loaded, ModelInput, Source

log = logging.getLogger(__name__)

T = TypeVar("T")

# The manifest's model holds the names themselves, so this setting only says that they were given.
CLASSES = "classes"
# Asking for random weights names another model. The others are evidence of a recipe, and it is
# the recipe found from them that is kept.
_NOT_SETTINGS = {"random_weights", "transform", "expect", "expect_folders"}
_EXPORT = {each.name for each in fields(ExportOptions)} - _NOT_SETTINGS
_INFERRED = "inferred"
_ALTERNATIVES = {"resize", "crop"}


@dataclass(frozen=True)
class ExportSettings:
    """Export options by keyword: this command's, over earlier commands', over `inferred`.

    Only a bundle from format 1 has any that are inferred: see bundle/migration.py.
    """

    given: dict[str, Any]
    earlier: dict[str, Any] = field(default_factory=dict)
    inferred: dict[str, Any] = field(default_factory=dict)

    @property
    def kept(self) -> dict[str, Any]:
        """Those of the bundle that this command does not replace."""
        return _without(_without(self.inferred, self.earlier) | self.earlier, self.given)

    @property
    def options(self) -> ExportOptions:
        kept: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in self.kept.items() if k != CLASSES
        }
        return ExportOptions(**kept, **self.given)

    def with_recipe(self, recipe: Preprocess) -> "ExportSettings":
        """These settings, with options that give `recipe` in place of all those about one."""
        given, earlier = (
            {name: value for name, value in each.items() if name not in RECIPE_OPTIONS}
            for each in (self.given, self.earlier)
        )
        size = {"size": recipe.size} if "transform" in given else {}
        return replace(self, given=given | options_for(recipe) | size, earlier=earlier)

    def store_in(self, draft: Draft) -> None:
        stored = {
            k: v for k, v in draft.manifest.settings.items() if k not in (*_EXPORT, _INFERRED)
        }
        for name, value in (_without(self.earlier, self.given) | self.given).items():
            if name in _EXPORT:
                stored[name] = True if name == CLASSES else np.asarray(value).tolist()
        if self.inferred:
            stored[_INFERRED] = self.inferred
        draft.manifest = replace(draft.manifest, settings=stored)


def resolve_with_settings(
    model: "ModelInput", old: Bundle | None, given: dict[str, Any]
) -> tuple["Source", ExportSettings]:
    """Load `model` with the options `given`, and with those of the bundle that it will replace."""
    from vitforge.models.loading.sources import read_model

    loaded = read_model(model, ExportOptions(**given))
    if loaded.transform:
        given = {"transform": loaded.transform} | given
    loaded = replace(loaded, transform=None)
    settings = _settings_that_hold(loaded, old, given) if old else ExportSettings(given)
    source, settings = _resolve_and_keep_recipe(loaded, settings)
    if old and settings.kept:
        log.info(
            "Keeping the bundle's settings: %s.", ", ".join(sorted(settings.kept)).replace("_", " ")
        )
        if CLASSES in settings.kept and source.spec.classes.names and old.model.classes.names:
            source = replace(source, spec=replace(source.spec, classes=old.model.classes))
    return source, settings


def _settings_that_hold(loaded: "Loaded", old: Bundle, given: dict[str, Any]) -> ExportSettings:
    """`given` with as many of the old bundle's settings as are about this model."""
    stored, alone = old.manifest.settings, ExportSettings(given)
    earlier = {name: value for name, value in stored.items() if name in _EXPORT}
    candidates = [(ExportSettings(given, earlier), _has_the_architecture)]
    if _INFERRED in stored:
        candidates.insert(0, (ExportSettings(given, earlier, stored[_INFERRED]), _has_the_weights))
    for settings, holds_for in candidates:
        if settings.kept:
            try:
                source = _resolve_model_only(loaded, settings.options)
            except InputError:  # perhaps only because the settings were another model's
                source = _resolve_model_only(loaded, alone.options)
            if holds_for(old, source):
                return settings
    return alone


def _resolve_model_only(loaded: "Loaded", options: ExportOptions) -> "Source":
    """Resolve with a recipe that suits any model, so that the real one need not be sought."""
    from vitforge.models.loading.recipes import input_size
    from vitforge.models.loading.sources import resolve

    any_recipe: dict[str, Any] = dict.fromkeys((*RECIPE_OPTIONS, "transform", "expect"))
    any_recipe |= {"preprocess": "squash", "mean": 0.5, "std": 0.5, "size": input_size(options)}
    return resolve(loaded, replace(options, **any_recipe))


def _resolve_and_keep_recipe(
    loaded: "Loaded", settings: ExportSettings
) -> tuple["Source", ExportSettings]:
    """A recipe that was found from a transform or saved outputs is kept as if it had been given."""
    from vitforge.models.loading.sources import resolve

    given = settings.given
    try:
        source = resolve(loaded, settings.options)
    except RecipeMismatchError as error:
        if error.found is None or given.keys() & {*RECIPE_OPTIONS, "transform"}:
            raise
        # The recipe that failed was only the bundle's old one.
        source = resolve(loaded, settings.with_recipe(error.found).options)
    if given.keys() & {"transform", "expect"}:
        settings = settings.with_recipe(source.spec.preprocess)
        flags = as_flags(options_for(source.spec.preprocess))
        log.info("Preprocessing: %s. As options, that is %s.", source.spec.preprocess, flags)
    return source, settings


def _has_the_architecture(bundle: Bundle, source: "Source") -> bool:
    """At any input size. Settings that were given for one model say nothing about another."""
    return bundle.model.architecture | {"size": None} == source.spec.architecture | {"size": None}


def _has_the_weights(bundle: Bundle, source: "Source") -> bool:
    from vitforge.models.loading.checkpoints import serialise_weights

    digest = hashlib.sha256(serialise_weights(source.model)).hexdigest()
    return any(artifact.sha256 == digest for artifact in bundle.manifest.artifacts)


def _without(settings: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    replaced = later.keys() | (_ALTERNATIVES if later.keys() & _ALTERNATIVES else set())
    if later.get("preprocess") not in (None, settings.get("preprocess")):
        replaced |= set(GEOMETRY_OPTIONS)  # they adjusted another recipe
    if "transform" in later:
        replaced |= {*RECIPE_OPTIONS, "size"}
    return {name: value for name, value in settings.items() if name not in replaced}


def setting(draft: Draft, name: str, given: T | None, default: T) -> T:
    """`given`, which the bundle then keeps; else what it kept before; else `default`."""
    if given is None:
        return draft.manifest.settings.get(name, default)
    draft.manifest = replace(draft.manifest, settings=draft.manifest.settings | {name: given})
    return given
