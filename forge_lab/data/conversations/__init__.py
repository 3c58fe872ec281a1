"""Chat data: applying a chat template, labelling the answers, and the tokens that end a turn."""
