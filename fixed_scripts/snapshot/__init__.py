"""The parts of `render_snapshot`. They run on Python 3.10 too, which TRELLIS.2 installs."""
