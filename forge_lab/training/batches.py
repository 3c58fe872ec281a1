from forge_lab.models.logits import target_positions as target_positions
from forge_lab.training.loop import Batch as Batch
from forge_lab.training.loop import make_batch as make_batch
from forge_lab.training.loop import step_batches as step_batches
