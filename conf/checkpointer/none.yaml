# With no store nothing is saved, and a stopped run starts again. The other options build on this.
store: null
every: 500 # steps; a step that is evaluated, and the last, are always saved
every_seconds: null # also save when this long has passed since the last save
keep: 3 # the newest ones, and the best besides
keep_every: null # steps between checkpoints that are never pruned
