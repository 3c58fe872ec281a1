"""The examples of a tuning run: the user's data set or the built-in pairs, in the base's tokens."""

import logging
from collections.abc import Iterable, Iterator

from forge_lab.data.conversations.chat import exchange, heading_template
from forge_lab.data.examples import TrainingData
from forge_lab.data.loaders.tuning import settle_layout, tuning_data
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.documents import Document
from forge_lab.data.text.turns import Conversation
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.migration import pairs
from forge_lab.recipes.loading import (
    tokenizer_of,
)
from forge_lab.recipes.resumed_data import as_the_run_began, recorded_fingerprint
from forge_lab.recipes.tune_base import base_for
from forge_lab.settings import TuneSettings
from forge_lab.training.resume import resumed_checkpoint

logger = logging.getLogger(__name__)


def load_data(settings: TuneSettings) -> TrainingData:
    """Tokenise `dataset`, or the kit's training pairs, with the base's tokenizer. `settings` are resolved."""
    folder = resumed_checkpoint(settings) or base_for(settings).folder
    if (tokenizer := tokenizer_of(folder, settings.trust_remote_code)) is None:
        raise ForgeError(f"{settings.model} has no tokenizer. Save one in its folder.")
    settle_layout(tokenizer, settings.chat_template)
    if settings.full and "chat_template" not in tokenizer.config:  # other software needs one to chat
        tokenizer.config["chat_template"] = heading_template(tokenizer)
    resumed = recorded_fingerprint(settings)
    return as_the_run_began(settings, lambda legacy: _tokenise(settings, tokenizer, resumed, legacy))


def _tokenise(
    settings: TuneSettings, tokenizer: Tokenizer, resumed: str | None, legacy: bool
) -> TrainingData:
    """Tokenise the data set or the pairs. `resumed` and `legacy` are as in `tuning_data`."""
    if dataset := settings.dataset:
        corpus = Corpus([dataset], legacy=legacy)
        train = list(_conversations(corpus, dataset))
        val = list(_conversations(corpus.validation(), dataset))
        for note, count in (+corpus.notes).items():
            logger.warning("%s: %d %s.", dataset, count, note)
        return tuning_data(train, tokenizer, settings, val, resumed=resumed, legacy=legacy)

    def tokenised(chosen: list[pairs.Pair]) -> TrainingData:
        parts = pairs.split(chosen)
        train, val = (
            [exchange(pair.instruction, pair.input, pair.output) for pair in parts[name]]
            for name in ("train", "val")
        )
        return tuning_data(train, tokenizer, settings, val, resumed=resumed, legacy=legacy)

    generated = list(pairs.generate())
    data = tokenised([*generated, *pairs.leftovers()])
    if legacy and resumed != data.fingerprint:  # a run of the first release had no leftovers
        return tokenised(generated)
    return data


def _conversations(documents: Iterable[Document], dataset: str) -> Iterator[Conversation]:
    for document in documents:
        if not isinstance(document, list):
            raise ForgeError(
                f"{dataset} holds {'plain text' if isinstance(document, str) else 'token ids'}. "
                "Give JSON Lines with the fields instruction, input and output."
            )
        yield document
