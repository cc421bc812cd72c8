"""Running a checkpoint on new files."""

from layerzoo.inference.predictor import Classified, Predictor, Segmented

__all__ = ["Classified", "Predictor", "Segmented"]
