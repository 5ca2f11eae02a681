import copy
import pickle
import threading
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from rehit.core.entry import Selector
from rehit.core.errors import ConfigError, InputError
from rehit.stores.factory import open_store
from rehit.training import FrozenFeatures, cache_lower_layers
from tests.training.conftest import tiny_decoder

pytestmark = pytest.mark.filterwarnings("error::rehit.library.notices.CacheWarning")


def frozen(module):
    return module.requires_grad_(False).eval()


@dataclass
class Settings:
    scale: float = 1.0


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.dropout, self.scale, self.seen = nn.Linear(4, 3), nn.Dropout(0.5), 1.0, 0

    def forward(self, inputs, shift=0):
        self.seen += len(inputs)
        return self.dropout(self.linear(inputs)) * self.scale + shift


@pytest.fixture
def inputs():
    return torch.arange(24.0).view(6, 4)


def padded(lengths, width):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    ids = (torch.arange(width) + 7 * torch.tensor(lengths)[:, None]) * mask
    return {"input_ids": ids, "attention_mask": mask}


def test_each_example_passes_through_once_across_batches_runs_and_inference(tmp_path, inputs):
    cached = FrozenFeatures(frozen(Encoder()), tmp_path)
    for rows in ([0, 1, 1], [2, 0], [5, 4, 3, 2, 1, 0]):
        torch.testing.assert_close(cached(inputs[rows]), frozen(Encoder())(inputs[rows]))
    assert (cached.module.seen, cached.misses, cached.hits) == (6, 6, 4)
    with torch.inference_mode():
        later = FrozenFeatures(frozen(Encoder()), tmp_path)
        assert torch.equal(later(inputs), cached(inputs))
    assert later.module.seen == 0
    for duplicate in (copy.deepcopy(later), pickle.loads(pickle.dumps(later))):
        assert torch.equal(duplicate(inputs), cached(inputs))
        assert duplicate.module.seen == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.linear.weight[2, 1].add_(1),
        lambda module: module.linear.weight.data.mul_(0.99),
        lambda module: module.load_state_dict({"linear.bias": torch.ones(3)}, strict=False),
        lambda module: setattr(module, "scale", 2.0),
        lambda module: setattr(module, "dropout", nn.Tanh()),
        lambda module: module.linear.register_forward_hook(lambda _, __, output: -output),
    ],
    ids=["one weight", "through .data", "loaded", "attribute", "layer", "hook"],
)
def test_a_changed_module_is_not_served_old_features(inputs, change):
    module = frozen(Encoder())
    cached = FrozenFeatures(module, "memory")
    before = cached(inputs)
    change(module)
    assert torch.equal(cached(inputs), module(inputs))
    assert not torch.equal(cached(inputs), before)


def test_a_module_that_takes_the_first_ones_place_has_features_of_its_own(inputs):
    cached = FrozenFeatures(frozen(Encoder()), "memory")
    cached(inputs)
    for wrapper in (cached, copy.deepcopy(cached)):
        wrapper.module = frozen(nn.Linear(4, 3))
        assert torch.equal(wrapper(inputs), wrapper.module(inputs))


def test_other_arguments_precision_and_code_count_in_the_key(tmp_path, inputs):
    cached = FrozenFeatures(frozen(Encoder()), tmp_path)
    plain = cached(inputs)
    torch.testing.assert_close(cached(inputs, shift=1), plain + 1)
    torch.testing.assert_close(cached(inputs, shift=torch.ones(1, 3) * 2), plain + 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(cached(inputs), cached.module(inputs))
        assert cached(inputs).dtype == torch.bfloat16

    def with_code(factor):
        class Scaled(nn.Module):
            def forward(self, inputs):
                return inputs * factor

        return FrozenFeatures(Scaled(), tmp_path)

    assert [with_code(factor)(inputs).sum() for factor in (1, 2)] == [276, 552]


def test_a_trainable_or_random_module_is_refused(inputs):
    class Noisy(nn.Module):
        def forward(self, inputs):
            return inputs + torch.rand_like(inputs)

    for module, cause in [
        (Encoder().eval(), r"linear \(Linear\) is trainable"),
        (frozen(Encoder()).train(), r"dropout \(Dropout\) has dropout on"),
        (frozen(nn.BatchNorm1d(4)).train(), "normalises over the batch"),
        (Noisy().eval(), "drew random numbers"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            FrozenFeatures(module, "memory")(inputs)
    cached = FrozenFeatures(frozen(Encoder()), "memory")
    nn.Sequential(cached).train()(inputs)
    with pytest.raises(ConfigError, match="something below it is being trained"):
        cached(inputs.clone().requires_grad_())
    cached.module.requires_grad_(True)
    with pytest.raises(ConfigError, match="is trainable"):
        cached(inputs)


def test_an_attribute_with_no_stable_hash_warns_and_is_not_shared_unless_versioned(tmp_path, inputs):
    def misses(**version):
        module = frozen(Encoder())
        module.helper = threading.Event()
        cached = FrozenFeatures(module, tmp_path, **version)
        cached(inputs), cached(inputs)
        return cached.misses

    with pytest.warns(UserWarning, match=r"Encoder\.helper .* no stable hash.*version="):
        assert [misses(), misses()] == [6, 6]
    with warnings.catch_warnings(action="error"):
        assert [misses(version=name) for name in "aab"] == [6, 0, 6]


@pytest.mark.parametrize("width", [9, 16])  # 16 is also the hidden size
def test_padding_is_ignored_and_a_model_output_keeps_its_type(width):
    model = frozen(tiny_decoder(kind="Bert", head="Model"))
    cached = FrozenFeatures(model, "memory", ignore_padding=True)
    cached(**padded([3, 9, 5], width))
    batch = padded([5, 3], 6)
    output, truth = cached(**batch), model(**batch)
    assert (type(output), cached.misses) == (type(truth), 3)
    torch.testing.assert_close(output.pooler_output, truth.pooler_output)
    torch.testing.assert_close(output[0], truth[0] * batch["attention_mask"][..., None])


def test_a_decoders_kv_cache_is_left_out_of_its_features():
    model, batch = frozen(tiny_decoder(head="Model")), padded([4, 4], 4)
    output = FrozenFeatures(model, "memory")(**batch)
    assert list(output) == ["last_hidden_state"]
    torch.testing.assert_close(output[0], model(**batch)[0])


@pytest.mark.parametrize("lengths", [[4, 2], [4, 4]])
def test_arguments_that_mark_tokens_are_padded_as_the_batch_pads_them(lengths):
    class Scoring(nn.Module):
        def forward(self, input_ids, attention_mask, is_answer, labels):
            return is_answer.sum(1) + (labels != -100).sum(1)

    batch = padded(lengths, 4)
    batch["is_answer"] = batch["attention_mask"] == 1
    batch["labels"] = batch["input_ids"].where(batch["is_answer"], -100)
    assert FrozenFeatures(Scoring(), "memory", ignore_padding=True)(**batch).tolist() == [8, 2 * lengths[1]]


def test_unfit_inputs_and_outputs_name_the_cause(inputs):
    class Calling(nn.Module):
        def forward(self, input_ids, attention_mask=None):
            return input_ids.sum() if attention_mask is None else input_ids.float().mean(1)

    cached = FrozenFeatures(Calling(), "memory", ignore_padding=True)
    with pytest.raises(ConfigError, match=r"output is a tensor of shape \(\)"):
        cached(inputs)
    with pytest.raises(ConfigError, match="changes with padding"):
        cached(**padded([2, 3], 3))
    with pytest.raises(InputError, match=r"not \[2, 6\] rows"):
        cached(inputs, inputs[:2])


def test_damaged_entries_are_misses_and_a_purge_reaches_features(tmp_path, inputs):
    def misses():
        cached = FrozenFeatures(frozen(Encoder()), tmp_path, tags=["run-7"])
        torch.testing.assert_close(cached(inputs), frozen(Encoder())(inputs))
        return cached.misses

    assert misses() == 6
    with open_store(tmp_path) as store:
        first, second, *_ = store.scan(Selector(layer="feature"))
        store.put_many([replace(first, value=pickle.dumps(inputs)), replace(second, value=second.value[:-1])])
    assert misses() == 2
    with open_store(tmp_path) as store:
        assert store.purge(Selector(tags=("run-7",))) == {"feature": 6}


def test_outgrowing_the_store_is_said_and_results_stay_right():
    cached, inputs = FrozenFeatures(nn.Tanh(), "memory", max_size="20KB"), torch.rand(40, 256)
    with pytest.warns(UserWarning, match="outgrown the store's 20 KB"):
        assert torch.equal(cached(inputs), inputs.tanh())


def with_frozen_bottom(model, num_layers=2):
    frozen(model)
    stack = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    stack[num_layers:].requires_grad_(True).train()
    return model, stack


@pytest.mark.parametrize(
    ("kind", "head", "checkpointing"),
    [
        ("Llama", "ForCausalLM", False),
        ("Llama", "ForCausalLM", True),
        ("Qwen2", "ForCausalLM", False),
        ("GPT2", "LMHeadModel", False),
        ("Bert", "ForMaskedLM", False),
    ],
)
def test_cached_lower_layers_give_the_same_losses(kind, head, checkpointing):
    def train(is_cached):
        model, stack = with_frozen_bottom(tiny_decoder(kind=kind, head=head))
        names = list(model.state_dict())
        if checkpointing:
            model.activation_checkpointing_enable()
        cache = cache_lower_layers(model, 2, "memory") if is_cached else None
        if is_cached and kind == "Llama":
            model.train()
        passes = []
        stack[0].register_forward_hook(lambda _, args, __: passes.append(len(args[0])))
        optimiser, losses = torch.optim.SGD(stack[2].parameters(), 1.0), []
        for lengths in ([3, 9, 5], [5, 3], [4, 9], [9, 4, 3]):
            batch = padded(lengths, max(lengths))
            loss = model(**batch, labels=batch["input_ids"].where(batch["attention_mask"] == 1, -100)).loss
            loss.backward(), optimiser.step(), optimiser.zero_grad()
            losses.append(loss.item())
        assert list(model.state_dict()) == names
        return losses, sum(passes), cache and cache.misses

    (truth, *_), (losses, passes, misses) = train(False), train(True)
    assert losses == pytest.approx(truth, rel=1e-5)
    assert (misses, passes) == (4, 5)  # one more checks that padding changes nothing


def test_lower_layers_are_shared_between_tasks_and_leave_generation_alone(tmp_path):
    model, batch = with_frozen_bottom(tiny_decoder())[0].eval(), padded([6, 6], 6)
    generated = model.generate(**batch, max_new_tokens=4, do_sample=False)
    with cache_lower_layers(model, 2, tmp_path) as cache:
        model(**batch)
        assert torch.equal(model.generate(**batch, max_new_tokens=4, do_sample=False), generated)
        assert len(model(**batch, output_hidden_states=True).hidden_states) == 4
    assert "forward" not in vars(model.model)
    classifier = tiny_decoder(1, head="ForSequenceClassification", num_labels=5)
    classifier.model.load_state_dict(model.model.state_dict())
    with_frozen_bottom(classifier)[1][2].mlp.up_proj.weight.data.add_(1)
    truth = classifier(**batch).logits
    with cache_lower_layers(classifier, 2, tmp_path) as cache:
        torch.testing.assert_close(classifier(**batch).logits, truth)
    assert cache.misses == 0


def test_whatever_is_trained_below_the_cut_is_refused():
    from peft import LoraConfig, get_peft_model

    def with_adapters(layers):
        config = LoraConfig(target_modules=["q_proj"], layers_to_transform=layers, init_lora_weights=False)
        return get_peft_model(tiny_decoder(), config).eval()

    tied = with_frozen_bottom(tiny_decoder(tie_word_embeddings=True))[0]
    tied.lm_head.requires_grad_(True)
    for model, cause in [
        (tied, "embed_tokens .* is trainable"),
        (with_adapters([1, 2]), "lora_A.* is trainable"),
        (frozen(tiny_decoder(attention_dropout=0.1)).train(), "has dropout on"),
        (nn.Linear(1, 1), "wrap that in FrozenFeatures"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            cache_lower_layers(model, 2, "memory")
    model, batch = with_adapters([2]), padded([4], 4)
    truth = model(**batch).logits
    with cache_lower_layers(model, 2, "memory"):
        torch.testing.assert_close(model(**batch).logits, truth)


def test_a_cache_of_the_library_serves_as_the_store(tmp_path, inputs):
    import rehit

    with rehit.Cache(tmp_path) as cache:
        FrozenFeatures(frozen(Encoder()), cache, tags=["run"])(inputs)
        assert cache.purge(tag="run") == 6


def test_a_change_inside_an_attribute_is_seen(inputs):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.settings, self.shift = Settings(), np.zeros(4, np.float32)

        def forward(self, inputs):
            return inputs * self.settings.scale + torch.from_numpy(self.shift)

    cached = FrozenFeatures(Scaled(), "memory")
    cached(inputs)
    cached.module.settings.scale = 2.0
    assert torch.equal(cached(inputs), inputs * 2)
    cached.module.shift[1] = 1
    assert torch.equal(cached(inputs), cached.module(inputs))


def steer(_, __, output, by):
    return output + by


class Steering:
    def __init__(self, by):
        self.by, self.calls = by, 0

    def __call__(self, _, __, output):
        self.calls += 1
        return output + self.by


@pytest.mark.parametrize(
    "hook",
    [lambda by: lambda _, __, output: output + by, lambda by: partial(steer, by=by), Steering],
    ids=["closure", "partial", "object"],
)
def test_what_a_hook_adds_counts_in_the_key(tmp_path, inputs, hook):
    misses = []
    for by in (1.0, 2.0, torch.ones(3), torch.zeros(3), 2.0):
        module = frozen(Encoder())
        module.linear.register_forward_hook(hook(by))
        cached = FrozenFeatures(module, tmp_path)
        assert torch.equal(cached(inputs), module(inputs))
        misses.append(cached.misses)
    assert misses == [6, 6, 6, 6, 0]


SETTINGS = {"by": 1.0}


def test_one_element_written_through_data_or_numpy_is_seen():
    module, inputs = frozen(nn.Linear(300, 300)), torch.ones(2, 300)
    cached, shared = FrozenFeatures(module, "memory"), module.weight.numpy()
    for weights in (module.weight.data, shared):
        cached(inputs)
        weights[123, 77] += 1
        torch.testing.assert_close(cached(inputs), module(inputs))


def test_dicts_globals_and_files_that_hooks_and_layers_read_count(tmp_path, inputs, monkeypatch):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.nested = {"a": {"b": {"c": [np.zeros(50_000, np.float32)]}}}

        def forward(self, inputs):
            return inputs + SETTINGS["by"] + float(file.read_text()) + self.nested["a"]["b"]["c"][0].sum()

    (file := tmp_path / "shift.txt").write_text("0")
    module, steering, recorded = Shifted(), {"scale": 1.0}, {}
    module.register_forward_hook(lambda _, __, output: output * steering["scale"])
    module.register_forward_hook(lambda _, __, output: recorded.update(last=output))
    cached = FrozenFeatures(module, "memory")
    for change in (
        lambda: None,
        lambda: steering.update(scale=2.0),
        lambda: monkeypatch.setitem(SETTINGS, "by", 5.0),
        lambda: file.write_text("30"),
        lambda: module.nested["a"]["b"]["c"][0].put(31_337, 4),
    ):
        change()
        first, misses = cached(inputs), cached.misses
        assert torch.equal(first, cached(inputs)) and cached.misses == misses
        assert torch.equal(first, module(inputs))


def test_time_steps_are_not_taken_for_examples():
    def layer(batch_first):
        return frozen(nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first))

    class Transposing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer(False)

        def forward(self, inputs):
            return self.layer(inputs.transpose(0, 1)).transpose(0, 1)

    inputs = torch.randn((5, 3, 4), generator=torch.Generator().manual_seed(0))
    with pytest.raises(ConfigError, match="batch_first=True"):
        FrozenFeatures(layer(False), "memory")(inputs)
    for module in (layer(True), Transposing()):
        torch.testing.assert_close(FrozenFeatures(module, "memory")(inputs), module(inputs))


@pytest.mark.parametrize("shifts", [[1.0, 2.0], {"by": torch.tensor([1.0, 2.0])}], ids=["list", "nested"])
def test_an_argument_with_an_item_an_example_stays_with_its_examples(inputs, shifts):
    class Shifted(nn.Module):
        def forward(self, inputs, shifts):
            return inputs + torch.as_tensor(shifts["by"] if isinstance(shifts, dict) else shifts)[:, None]

    cached = FrozenFeatures(Shifted(), "memory")
    for rows in ([0, 1], [1, 0], [2, 2], [0, 1]):
        assert torch.equal(cached(inputs[rows], shifts), Shifted()(inputs[rows], shifts))
    assert cached.hits == 2


def test_recurrent_and_compiled_modules_share_their_features_between_runs(tmp_path, inputs):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.lstm = nn.LSTM(4, 3, batch_first=True)

        def forward(self, inputs):
            return self.lstm(inputs[:, None])[0]

    for make in (lambda: frozen(Recurrent()), lambda: torch.compile(frozen(nn.Tanh()), backend="eager")):
        first, second = FrozenFeatures(make(), tmp_path), FrozenFeatures(make(), tmp_path)
        assert torch.equal(first(inputs), second(inputs))
        assert (first.misses, second.misses) == (6, 0)
