"""Follows docs/tutorial.md: writes the files that it shows, and runs its commands."""

import re

from tests.harness import Run

BLOCK = re.compile(r"(?:`(?P<path>[^`\n]+)`:\n\n)?```(?P<kind>\w+)\n(?P<body>.*?)```", re.DOTALL)


def follow(checkout, leave_out=(), env=None):
    """Returns what was printed. Blocks with any of the phrases in `leave_out` aren't run."""
    checkout.borrow_environment()
    output = ""
    for block in BLOCK.finditer(checkout.read("docs/tutorial.md")):
        if block["kind"] != "bash":
            checkout.write(block["path"], block["body"])
        elif not any(phrase in block["body"] for phrase in leave_out):
            script = f"source .venv/bin/activate\n{block['body']}"
            output += checkout.run("bash", "-e", "-c", script, env=env, deadline=1500)
    return output


def runs_in(checkout, sweep):
    return [Run(path.parent) for path in checkout.path.glob(f"{sweep}/*/result.json")]
