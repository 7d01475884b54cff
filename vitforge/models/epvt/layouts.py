"""How each library names an EPVT's or PVTv2's tensors."""

from vitforge.models.family import Layout, Rename

_PVT_STAGE_ONE: Rename = (r"^stages\.0\.downsample", "patch_embed")
_PVT_DWCONV: Rename = (r"dwconv\.dwconv", "dwconv")
_PVT_AUTHORS: tuple[Rename, ...] = (
    (r"^patch_embed(\d+)", lambda m: f"stages.{int(m[1]) - 1}.downsample"),
    (r"^block(\d+)", lambda m: f"stages.{int(m[1]) - 1}.blocks"),
    (r"^norm(\d+)", lambda m: f"stages.{int(m[1]) - 1}.norm"),
    _PVT_STAGE_ONE,
    _PVT_DWCONV,
)
_TRANSFORMERS_PVT: tuple[Rename, ...] = (
    (r"^(pvt_v2\.)?encoder\.layers", "stages"),
    (r"patch_embedding", "downsample"),
    (r"layer_norm_?", "norm"),
    (r"attention\.query", "attn.q"),
    (r"attention\.(?:(k)ey|(v)alue)", r"attn.kv#\1\2"),
    (r"attention", "attn"),
    (r"spatial_reduction", "sr"),
    (r"mlp\.dense", "mlp.fc"),
    (r"^classifier", "head"),
    _PVT_STAGE_ONE,
    _PVT_DWCONV,
)

LAYOUTS = (
    Layout("transformers", "pvt_v2.encoder.layers.0.layer_norm.weight", _TRANSFORMERS_PVT),
    Layout("transformers", "encoder.layers.0.patch_embedding.proj.weight", _TRANSFORMERS_PVT),
    Layout("timm", "stages.0.blocks.0.attn.kv.weight"),
    # timm's features_only
    Layout("timm", "stages_0.blocks.0.attn.kv.weight", ((r"^stages_", "stages."),)),
    Layout("pvt", "block1.0.attn.kv.weight", _PVT_AUTHORS),
)
