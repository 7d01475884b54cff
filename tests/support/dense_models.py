"""Small transformers models for segmentation and detection, with random weights."""

import torch
import transformers

STAGES = ["stage1", "stage2", "stage3", "stage4"]


def _backbone(stages=STAGES):
    sizes = {"embed_dim": 32, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 4, 8]}
    return transformers.SwinConfig(**sizes, out_features=stages)


@torch.no_grad()
def _with_even_weights(model):
    """transformers starts with weights so small that every layer is close to doing nothing."""
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=random)
        weight.add_(noise / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1 * noise)
    return model.eval()


def upernet(classes=5):
    config = transformers.UperNetConfig(
        backbone_config=_backbone(),
        hidden_size=32,
        auxiliary_in_channels=128,
        auxiliary_channels=16,
        id2label={index: f"thing {index}" for index in range(classes)},
    )
    torch.manual_seed(0)
    return _with_even_weights(transformers.UperNetForSemanticSegmentation(config))


def mask2former():
    config = transformers.Mask2FormerConfig(
        backbone_config=_backbone(),
        **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 32),
        **dict.fromkeys(("encoder_feedforward_dim", "dim_feedforward"), 64),
        encoder_layers=1,
        decoder_layers=2,
        num_attention_heads=2,
        num_queries=10,
        num_labels=5,
    )
    torch.manual_seed(0)
    return transformers.Mask2FormerForUniversalSegmentation(config).eval()


def deformable_detr():
    config = transformers.DeformableDetrConfig(
        backbone_config=_backbone(STAGES[1:]),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        num_queries=10,
        num_labels=5,
    )
    torch.manual_seed(0)
    return _with_even_weights(transformers.DeformableDetrForObjectDetection(config))
