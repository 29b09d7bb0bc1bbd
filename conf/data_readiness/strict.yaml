# No rank starts a step until every rank has its batch.
_target_: trainkeel.safety.DataReadiness
timeout: 7200 # seconds to wait for one batch
warn_after: 30 # seconds until the slow rank is named
