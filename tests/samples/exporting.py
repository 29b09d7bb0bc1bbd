class AtTheEnd:
    """A hook that exports the weights that `on_finish` sees."""

    def on_finish(self, run):
        run.export("end", run.weights)
