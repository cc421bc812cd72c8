_target_: support.training_parts.PointMlp
