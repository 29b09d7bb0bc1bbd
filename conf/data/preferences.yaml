# For task=dpo: lines with a prompt, and a chosen and a rejected answer, as text or as messages.
defaults: [prompts, _self_]

form: preferences
