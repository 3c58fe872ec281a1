from forge_lab.training.trainer import deferred_signals as deferred_signals
