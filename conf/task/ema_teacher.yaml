# Classification by a student, and a teacher that is its moving average. The teacher is exported.
_target_: starter.jax.ema_teacher.EmaTeacher
_framework_: jax
decay: 0.99 # how much of itself the teacher keeps at each step
consistency: 1.0 # the weight of the student's disagreement with the teacher in the loss
