"""Image classifiers made from a folder of examples, to use here or to export."""

from dcn_meta.prediction.classifier import Classifier
from dcn_meta.prediction.export import check_export, export

__all__ = ["Classifier", "check_export", "export"]
