"""Why a snapshot is skipped."""


class MeshError(Exception):
    """This mesh cannot be drawn, though the next one may."""
