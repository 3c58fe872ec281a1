from forge_lab.training.loop import Engine as Engine
