# Cross-entropy on {inputs, label}. Evaluates accuracy, macro F1 and a confusion matrix.
_target_: starter.${backend.framework}.classify.Classify
