from forge_lab.errors import warn_once as warn_once
from forge_lab.training.checkpoints import latest_valid_checkpoint as latest_valid_checkpoint
from forge_lab.training.checkpoints import set_aside_after as set_aside_after
