# Next-token prediction on {inputs, targets}. The loss is in nats a token.
_target_: starter.${backend.framework}.language_model.LanguageModel
