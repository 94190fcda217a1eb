"""What neither paper is about. The scripts call it, and it knows nothing of them."""

import sys


class UserError(Exception):
    """Something that the user can put right. The command line prints it as one sentence."""


def note(text: str) -> None:
    """Remarks go to standard error, which leaves standard output to results."""
    print(text, file=sys.stderr, flush=True)
