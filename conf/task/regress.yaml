# Mean squared error on {inputs, label}. Evaluates mae and r2 too, all in the label's own units.
_target_: starter.${backend.framework}.regress.Regress
_regress_: true # tells data=table and data=arrays that the label is a number, and not a class
