"""Put the fused program in a bundle."""

from vitforge import __version__
from vitforge.bundle import Draft
from vitforge.bundle.manifest import recipe_of
from vitforge.engines.fused.program_file import serialise_program

RECIPE = recipe_of("program", __version__)


def add_program(draft: Draft) -> None:
    """It is made from the bundle's own weights, which needs torch, unless it is up to date."""
    if draft.reusable("program", None, RECIPE):
        return
    from vitforge.export.program import write_program
    from vitforge.models.reference import folded_model

    data = serialise_program(write_program(folded_model(draft)))
    draft.add("program", "program.safetensors", data, [draft.require("weights")], recipe=RECIPE)
