"""`make gpu-rehearsal` puts this directory on PYTHONPATH to emulate a GPU in every process."""

import functools

import emulation

from stainline.engine.common import optional_imports

optional_imports.import_optional = functools.partial(emulation.import_emulated, backends=False)
