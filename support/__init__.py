"""What neither paper is about: run folders, figures, file formats and scene generators."""


class UserError(Exception):
    """Something that the user can put right. The command line prints it as one sentence."""
