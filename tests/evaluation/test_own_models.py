"""A researcher's own model is sampled, chatted with and scored as its `forward` says, stored or in memory."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_families import roughened
from torch import nn

import forge_lab as fl
from forge_lab import ForgeError
from forge_lab.decoding import generate_batch
from forge_lab.errors import warn_once
from forge_lab.evaluation import Scorer, continuation_row
from forge_lab.models import Transformer
from forge_lab.scores import latest_scores
from forge_lab.settings import EvalSettings, GenerateSettings

from support import small_model, write_jsonl

PROMPTS = [[5, 6, 7, 8, 9], [11], [12, 13]]
JOB = {"max_steps": 3, "batch_size": 2, "grad_accum": 1, "num_workers": 0, "device": "cpu"}
SHAPE = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "mlp_size": 32, "context": 64}


def with_previous(x):
    return x + F.pad(x, (0, 0, 1, -1))


class SquaredRelu(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu().square()


class TokenShift(nn.Linear):
    """It reads the previous position, which a KV cache does not hold."""

    def forward(self, x):
        return super().forward(with_previous(x))


class Capped(Transformer):
    def forward(self, input_ids, **options):
        return super().forward(input_ids, **options).tanh() - 3 * F.one_hot(input_ids, self.vocab_size)


class Recurrent(nn.Module):
    """It names no context, and its table of positions has one."""

    def __init__(self, size=400):
        super().__init__()
        self.embed, self.places, self.dropout = nn.Embedding(size, 16), nn.Embedding(64, 16), nn.Dropout(0.5)
        self.gru, self.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, size)

    def forward(self, ids):
        return self.head(self.gru(self.dropout(self.embed(ids) + self.places.weight[: ids.shape[1]]))[0])


def squared_relu(model):
    model.model.layers[0].mlp = SquaredRelu(32, 32)
    return model


def token_shift(model):
    model.model.layers[0].mlp = TokenShift(32, 32)
    return model


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: with_previous(output))
    return model


def looped(model):
    model.model.layers.append(model.model.layers[0])
    return model


def with_heads(model, count):
    model.model.layers[1].self_attn = small_model(num_key_value_heads=count).model.layers[1].self_attn
    return model


def recurrent():
    return Recurrent()


def llama():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=400, **shape))


def edited_llama():
    return token_shift(llama())


# Each model, and whether it is told that it decodes without a batch or a cache.
IN_MEMORY = {
    "swapped": (lambda: squared_relu(small_model()), False),
    "subclass": (lambda: Capped(small_model().config), False),
    "mixes positions": (lambda: token_shift(small_model()), True),
    "hook that mixes positions": (lambda: hooked(small_model()), True),
    "looped": (lambda: looped(small_model()), False),
    # One head broadcasts in the cache.
    "one layer has fewer heads": (lambda: with_heads(small_model(), 1), False),
    "one layer has more heads": (lambda: with_heads(small_model(num_key_value_heads=1), 2), True),
    "plain": (recurrent, False),
    "transformers": (lambda: squared_relu(llama()), False),
    "transformers that mixes positions": (edited_llama, True),
}


@torch.no_grad()
def logits_of(model, ids):
    output = model.eval()(torch.tensor([ids]))
    return getattr(output, "logits", output)[0]


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_tokens_and_likelihoods_are_those_of_forward(kind, caplog):
    torch.manual_seed(0)
    warn_once.cache_clear()
    build, is_told = IN_MEMORY[kind]
    model, settings = roughened(build()).train(), GenerateSettings(gen_length=6)
    together = [result.tokens for result in generate_batch(model, PROMPTS, settings)]
    alone = generate_batch(model, PROMPTS[:1], settings)[0].tokens
    scores = Scorer(model, None).likelihoods([continuation_row(prompt, [3]) for prompt in PROMPTS])
    assert all(module.training for module in model.modules())
    assert together == [greedy(model, prompt, 6) for prompt in PROMPTS] and alone == together[0]
    expected = [float(logits_of(model, prompt)[-1].log_softmax(-1)[3]) for prompt in PROMPTS]
    assert [score.log_prob for score in scores] == pytest.approx(expected, abs=1e-4)
    assert caplog.text.count("a batch or a cache") == is_told


@pytest.mark.parametrize("block_size", [None, 4])
def test_a_diffusion_model_is_bounded_through_its_own_forward(block_size):
    class Doubled(Transformer):
        def forward(self, input_ids, **options):
            return 2 * super().forward(input_ids, **options)

    twin = roughened(small_model(mask_token_id=2, block_size=block_size, tie_word_embeddings=False))
    (model := Doubled(twin.config)).load_state_dict(twin.state_dict())
    twin.lm_head.weight.data *= 2
    rows = [continuation_row(prompt, [3, 4, 5]) for prompt in PROMPTS]
    found, expected = (Scorer(each, None, EvalSettings(draws=2)).likelihoods(rows) for each in (model, twin))
    assert [score.log_prob for score in found] == pytest.approx(
        [score.log_prob for score in expected], abs=1e-3
    )


def test_an_approximate_cache_is_refused_for_a_layer_that_it_would_change():
    model = token_shift(roughened(small_model(mask_token_id=2)))
    with pytest.raises(ForgeError, match="dual cache would change"):
        generate_batch(model, [[5]], GenerateSettings(gen_length=4, cache="dual"))


def test_a_wrapped_diffusion_model_does_not_pass_for_a_next_token_one():
    with pytest.raises(ForgeError, match="wraps a diffusion model"):
        fl.load(nn.Sequential(small_model(mask_token_id=2))).complete([5])


def test_without_a_cache_each_pass_gets_the_whole_text():
    model, widths = roughened(small_model()), []
    expected = fl.load(model).complete([5, 6], gen_length=3)
    model.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert fl.load(model).complete([5, 6], gen_length=3, cache="none") == expected and widths == [2, 3, 4]


@pytest.mark.parametrize("build", [squared_relu, hooked, recurrent, edited_llama])
def test_a_run_is_loaded_by_its_builder_and_then_used_like_any_other(build, shards, tmp_path):
    run, shape = tmp_path / "mine", SHAPE if build in (squared_relu, hooked) else {"context": 64}
    fl.pretrain(run_dir=run, data_dir=shards.path, build=build, fim_rate=0.5, **JOB, **shape)
    with pytest.raises(ForgeError, match="build="):
        fl.load(run)
    with pytest.raises(ForgeError):
        fl.load(run, build=lambda: squared_relu(token_shift(small_model(num_hidden_layers=3))))
    mine = fl.load(run, build=build, device="cpu")
    assert mine.run.path == run and "step_00000003" in repr(mine)
    result = mine.complete("def ", gen_length=70)
    assert result.tokens[:5] == greedy(mine.model, mine.prompt_ids("def "), 5)[: len(result.tokens)]
    assert fl.generate(run, prompt="def ", gen_length=70, build=build, device="cpu") == result
    assert mine.complete("def ", suffix=":", gen_length=3).text is not None
    assert isinstance(mine.chat(gen_length=3).send("Hi"), str)

    problem = {"prompt": "def f():\n", "canonical_solution": "    pass\n", "test": "", "entry_point": "f"}
    code = write_jsonl(tmp_path / "code.jsonl", [problem])
    assert [score.metric for score in mine.score(code=code, gen_length=3).scores] == ["exact_match"]
    in_memory = mine.score(limit=1).scores
    assert latest_scores(run) == (None, [])
    assert fl.eval(run, build=build, limit=1, device="cpu").scores == in_memory == latest_scores(run)[1]


def test_a_module_in_memory_takes_the_tokenizer_of_shards_or_a_run(shards, pretrained):
    model = Recurrent()
    with pytest.raises(ForgeError, match="no tokenizer"):
        fl.load(model).complete("def ")
    with pytest.raises(ForgeError, match="in memory"):
        fl.load(model, build=recurrent)
    for source in (shards.tokenizer, shards.path, pretrained.path):
        llm = fl.load(model, tokenizer=source)
        assert llm.tokenizer.sha256 == shards.tokenizer.sha256 and llm.model.end_ids == [llm.tokenizer.eos_id]
    text = llm.complete("def ", gen_length=12, temperature=1).text
    assert (
        llm.complete("def ", gen_length=12, temperature=1, stop=text[3:6]).text
        == text.partition(text[3:6])[0]
    )
    assert fl.eval(llm, data_dir=shards.path, limit=1, context=32).scores
