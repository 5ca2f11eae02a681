"""AQUA-KV's predictors and AnchorCoder's adapter: making them, keeping them and using them."""

import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rehit.core.errors import InputError
from rehit.kv import compress
from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import held_bytes
from rehit.kv.compression.recording import Recording
from rehit.kv.fitting import calibration, finetuning
from rehit.kv.methods.anchorcoder import AnchorAdapter
from rehit.kv.methods.aqua import Aqua, Predictor
from tests.kv import tiny
from tests.kv.tiny import assert_close, full_bytes, generated_logits, left_padded, text_ids

SAMPLES = [text_ids(160, seed)[0].tolist() for seed in range(6)]


def saved_predictors(path, model):
    decoder = Decoder(model)
    calibration.save_predictors(path, decoder, calibration.calibrate(decoder, SAMPLES))
    return path


def test_aqua_calibrates_once_on_first_use_and_says_so():
    model = tiny.new_model()
    with pytest.warns(UserWarning, match="calibrating briefly.*rehit kv calibrate") as caught:
        compress(model, "aqua")
        compress(model, "aqua")
    assert [warning.filename for warning in caught] == [__file__]


def test_saved_predictors_are_found_in_any_precision_and_counted():
    model = tiny.new_model()
    decoder = Decoder(model)
    path = saved_predictors(calibration.default_path(decoder), model)
    with warnings.catch_warnings(action="error"), compress(model.bfloat16(), "aqua") as kv:
        cache = model(text_ids(400)).cache
    predictor_bytes = sum(tensor.nbytes for tensor in load_file(path).values())
    assert (
        kv.nbytes - predictor_bytes == held_bytes([cache.layers[0].history]) < 0.25 * full_bytes(model, 400)
    )


def test_prediction_lowers_the_error_and_keys_return_to_their_positions():
    decoder = Decoder(tiny.model())
    recording = Recording.of(decoder, text_ids(200, seed=20)[0].tolist())

    def error(across_layers):
        aqua = Aqua(calibration.calibrate(decoder, SAMPLES, across_layers=across_layers), 32, decoder.rotate)
        restored = [
            cache.read(aqua)[0][0] for cache in recording.compressed(Compressor(decoder, None, aqua)).layers
        ]
        keys = torch.stack([layer.keys for layer in recording.layers])
        return float((torch.stack(restored) - keys).square().mean() / keys.square().mean())

    assert error(True) < 0.8 * error(False) < 0.1


def test_a_predictor_fitted_on_few_tokens_does_not_magnify_noise():
    torch.manual_seed(0)
    predictor = Predictor.fit(torch.randn(128, 128), torch.randn(128, 64))
    assert predictor(torch.randn(500, 128)).std() < 0.5


def test_a_wrong_file_is_refused_with_the_remedy(tmp_path):
    model = tiny.model()
    good = saved_predictors(tmp_path / "good", model)
    with safe_open(good, "pt") as file:
        save_file(load_file(good), tmp_path / "newer", file.metadata() | {"version": "2"})
        save_file({"other": torch.ones(1)}, tmp_path / "emptied", file.metadata())
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    torch.save({"pickled": 1}, tmp_path / "pickle")
    saved_predictors(tmp_path / "foreign", tiny.new_model(seed=1))
    problems = {"newer": "version 2", "emptied": "damaged", "foreign": "other weights"}
    for name in ("newer", "emptied", "foreign", "cut", "pickle", "missing", ""):
        with pytest.raises(InputError, match=problems.get(name, "Cannot read.*rehit kv calibrate")):
            compress(model, "aqua", predictors=tmp_path / name)
    with pytest.raises(InputError, match="not a rehit adapter file"):
        compress(model, "anchor", adapter=good)


def test_damaged_default_predictors_cost_a_calibration_not_an_error():
    model = tiny.new_model()
    path = saved_predictors(calibration.default_path(Decoder(model)), model)
    path.write_bytes(b"junk")
    with pytest.warns(UserWarning, match="Cannot read.*calibrating briefly"):
        compress(model, "aqua")


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def anchored(request, tmp_path_factory):
    """A model, the losses of a short training, and a maker of blocks that use its adapter."""
    model, path = tiny.model(request.param), tmp_path_factory.mktemp("anchors") / "adapter"
    decoder = Decoder(model, tiny.tokenizer())
    adapter = finetuning.new_adapter(decoder, SAMPLES[:1], rank=8, window=8, num_whole=1)
    losses = list(finetuning.train(decoder, adapter, SAMPLES[:1], steps=12, learning_rate=3e-3))
    finetuning.save_adapter(path, decoder, adapter)
    return model, losses, lambda: compress(model, "anchor", adapter=path, tokenizer=tiny.tokenizer())


def test_training_lowers_the_loss_and_leaves_the_model_alone(anchored):
    model, losses, block = anchored
    assert 0 < losses[-1] < 0.8 * losses[0]
    with block():
        model(text_ids(20))
    assert torch.equal(
        model(text_ids(40)).logits, tiny.new_model(model.config.model_type)(text_ids(40)).logits
    )


def test_decoding_with_evicted_lines_equals_the_masked_pass_of_training(anchored):
    model, _, block = anchored
    ids, limit = text_ids(300), 0.45 * full_bytes(model, 300)
    with block() as kv:
        expected = model(ids).logits
        assert kv.nbytes < limit
        cache = model(ids[:, :200]).cache
        steps = [
            model(part, cache=cache).logits for part in ids[:, 200:].split([1] * 15 + [40, 1, 44], dim=1)
        ]
    assert kv.nbytes < limit
    assert_close(torch.cat(steps, dim=1), expected[:, 200:])


def test_anchors_in_a_padded_batch_act_as_they_do_alone(anchored):
    model, _, block = anchored
    rows = [text_ids(90), text_ids(47, seed=6)]
    with block():
        alone = torch.cat([generated_logits(model, input_ids=row) for row in rows])
        assert_close(generated_logits(model, **left_padded(rows)), alone)


def test_an_untrained_adapter_with_all_layers_whole_changes_nothing(tmp_path):
    model = tiny.model()
    decoder = Decoder(model, tiny.tokenizer())
    adapter = AnchorAdapter(decoder, rank=2, window=4, whole_layers=list(range(tiny.NUM_LAYERS)))
    finetuning.save_adapter(tmp_path / "adapter", decoder, adapter)
    expected = model(text_ids(70)).logits
    with compress(model, "anchor", adapter=tmp_path / "adapter", tokenizer=tiny.tokenizer()):
        assert_close(model(text_ids(70)).logits, expected)
