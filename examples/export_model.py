"""Export a model from Python, stage by stage, and classify a picture with the result.

python examples/export_model.py MODEL BUNDLE IMAGE_FOLDER [PREPROCESS]

PREPROCESS, such as timm or squash, is needed unless the checkpoint states its preprocessing.
"""

import sys
from pathlib import Path

import vitforge
from vitforge import pipeline
from vitforge.data.folders import find_images


def main(model: str, bundle: str, images: str, preprocess: str | None = None) -> int:
    # fp32.onnx and fp16.onnx, checked against PyTorch
    pipeline.export(model, bundle, preprocess=preprocess)
    pipeline.build(bundle)
    result = pipeline.parity(bundle, images)
    for report in result.reports:
        print(f"{report.target}, {report.precision}: {report.verdict} ({report.reason})")

    picture = find_images(Path(images))[0]
    with vitforge.load(bundle) as classifier:
        (prediction,) = classifier.predict([picture], top_k=1)
    print(f"{picture.name}: {prediction.labels[0]} ({prediction.probabilities[0]:.0%})")
    return 0 if result.verdict == "pass" else 1


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
