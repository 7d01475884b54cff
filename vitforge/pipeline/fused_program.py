"""Put the fused program in a bundle."""

from typing import TYPE_CHECKING

from vitforge import __version__
from vitforge.bundle import Draft
from vitforge.bundle.manifest import recipe_of
from vitforge.engines.fused.program_file import serialise_program

if TYPE_CHECKING:
    from vitforge.models.pixels import PixelModel

RECIPE = recipe_of("program", __version__)


def add_program(draft: Draft, folded: "PixelModel | None" = None) -> None:
    """Unless it is up to date, make it from `folded` or the bundle's weights, which needs torch."""
    if draft.reusable("program", None, RECIPE):
        return
    from vitforge.export.program import write_program
    from vitforge.models.reference import folded_model

    data = serialise_program(write_program(folded or folded_model(draft)))
    draft.add("program", "program.safetensors", data, [draft.require("weights")], recipe=RECIPE)
