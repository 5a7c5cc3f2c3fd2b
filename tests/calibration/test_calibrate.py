import numpy
import pytest
import torch
from threadpoolctl import threadpool_limits

from oscar_eval.fidelity.candidates import Candidate
from oscar_eval.fidelity.measure import measure
from oscar_eval.fidelity.passages import read_passages
from oscar_kv import OscarCache, OscarError, calibrate
from oscar_kv.attention import Windows
from oscar_kv.calibration import fit, run
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.moments import RefinedMoments
from oscar_kv.calibration.replay import replays, rounding_errors
from oscar_kv.calibration.sequences import pieces, sequences
from oscar_kv.calibration.settings import Settings
from oscar_kv.calibration.upgrade import upgrade
from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.models import cache_argument
from tests.tiny_models import FAMILIES, random_profile, tiny_model

_IDS = torch.randint(3, 259, (400,), generator=torch.Generator().manual_seed(0))


def _activations(model, sequences):
    seen = []
    for ids in sequences:
        watch(model, ids, seen.append)
    return seen


def _same(first, second):
    pairs = zip(first.codecs(), second.codecs(), strict=True)
    return all(torch.equal(a.forward, b.forward) and a.step == b.step for (*_, a), (*_, b) in pairs)


def _kls(model, tokenizer, *profiles):
    passages = read_passages([], tokenizer, model.config, Windows(4, 16), context=384, count=1)
    report = measure(model, passages, [Candidate(profile) for profile in profiles], Windows(4, 16), far=False)
    return [result.near.kl for result in report.results]


def test_paper_is_the_published_recipe(model, tokenizer):
    profile = calibrate(model, tokenizer, method="paper", tokens=1500)
    seen = _activations(model, run.CalibrationText(model.config, tokenizer, None, Settings("paper", 1500)))
    hadamard = numpy.array([[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]) / 32**0.5
    for index, layer in profile.layers.items():
        q, k, v = (
            numpy.concatenate([getattr(one, name).double() for one in seen if one.layer == index], 1)
            for name in ("queries", "keys", "values")
        )
        keys = [vectors.T @ vectors / len(vectors) for vectors in q.reshape(2, -1, 32)]
        weights = [numpy.einsum("ti,ij,tj->t", k[h], keys[h], k[h]) for h in range(2)]
        values = [(v[h].T * weights[h] / weights[h].mean()) @ v[h] / 1500 for h in range(2)]
        for side, covariances, clip in (("key", keys, 0.96), ("value", values, 0.92)):
            codec, covariance = getattr(layer, side), numpy.mean(covariances, 0)
            eigenvalues = numpy.linalg.eigvalsh(covariance)
            assert (codec.rounding, codec.bits, codec.clip, codec.mean) == ("minmax", 2, clip, None)
            numpy.testing.assert_allclose(profile.statistics[f"layers.{index}.{side}.eigenvalues"], eigenvalues, 1e-4)
            # Undoing P and H must leave the eigenvectors in ascending order, whatever their signs.
            columns = codec.forward[0].double().numpy()[:, [int(f"{i:05b}"[::-1], 2) for i in range(32)]]
            basis = columns[:, ::-1] @ hadamard.T
            numpy.testing.assert_allclose(basis.T @ covariance @ basis, numpy.diag(eigenvalues), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_is_the_attention_of_the_packed_cache(family):
    model, windows, outputs = tiny_model(family), Windows(4, 16), []
    profile, seen = random_profile(model), _activations(model, [_IDS])[0]
    seen = seen.parts[0] if seen.parts else seen
    cache = StepwiseCache(model, profile, sink=4, recent=16)
    with torch.no_grad(), seen.projection.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])):
        model(_IDS[None], **cache_argument(model, cache))
    layer, gates = profile.layers[seen.layer], seen.gated / seen.output
    packed, exact = (vectors[0].transpose(0, 1) for vectors in (outputs[0].view_as(gates) / gates, seen.output))
    errors = seen.expanded(*map(rounding_errors, (layer.key, layer.value), seen.cached))
    tiles = list(replays(seen, windows))
    assert torch.cat([tile.positions for tile in tiles]).tolist() == list(range(20, 400))
    for tile in tiles:
        torch.testing.assert_close(tile.output.flatten(0, 1), exact[:, tile.positions], atol=1e-4, rtol=0)
        moved = tile.output + tile.output_error(*errors)
        torch.testing.assert_close(moved.flatten(0, 1), packed[:, tile.positions], atol=1e-3, rtol=0)


def test_layers_that_read_one_cache_count_as_more_query_heads():
    model, moments = tiny_model("gemma4"), RefinedMoments()
    (seen,) = _activations(model, [_IDS])
    assert (seen.layer, len(seen.parts), len(seen.queries)) == (1, 2, 8)
    for tile in replays(seen, Windows(4, 16)):
        expected = seen.output[0, tile.positions].transpose(0, 1)
        torch.testing.assert_close(tile.output.flatten(0, 1), expected, atol=1e-4, rtol=0)
    moments.add(seen)
    weight = model.model.layers[3].self_attn.o_proj.weight[:, :64]  # of the reader's first head, which is the third
    torch.testing.assert_close(moments.output_costs()[2], weight.T @ weight, atol=1e-4, rtol=0)


def test_a_closed_output_gate_makes_a_value_channel_cheap():
    model, moments = tiny_model("qwen3_5"), RefinedMoments()
    projection = model.model.layers[1].self_attn.q_proj

    def close(module, inputs, output):
        output.unflatten(-1, (4, 2, 32))[..., 1, :8] = -8

    with projection.register_forward_hook(close):
        watch(model, _IDS, moments.add)
    costs = moments.value_stats().cost.diagonal(0, 1, 2)
    assert costs[:, :8].max() < 1e-4 * costs[:, 8:].min()


@pytest.mark.parametrize(("method", "step"), [("refined", "key_codec"), ("paper", "paper_rotation")])
def test_the_fit_takes_one_thread_and_shows_progress(model, tokenizer, monkeypatch, capsys, method, step):
    """More threads take minutes on a busy host, and `torch.set_num_threads` can make a later fork crash."""
    threads, real = set(), getattr(fit, step)

    def counted(*arguments, **options):
        threads.add(torch.get_num_threads())
        return real(*arguments, **options)

    monkeypatch.setattr(fit, step, counted)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: pytest.fail("torch.set_num_threads was called"))
    torch.get_num_threads()  # the first call applies OMP_NUM_THREADS
    with threadpool_limits(2):
        calibrate(model, tokenizer, method=method, tokens=512)
        assert (threads, torch.get_num_threads()) == ({1}, 2)
    assert any("Fitting rotations" in line and "100%" in line for line in capsys.readouterr().err.splitlines())


def test_the_seed_decides_the_profile(model, tokenizer):
    first, again, other = (calibrate(model, tokenizer, tokens=1024, seed=seed) for seed in (1, 1, 2))
    assert _same(first, again) and not _same(first, other)


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(tokenizer, interrupted):
    model = tiny_model(attention_dropout=0.5).train()

    def interrupt(*_):
        raise KeyboardInterrupt

    def state():
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        weights = [(w.sum().item(), w.requires_grad, w.grad) for w in model.parameters()]
        return modules, weights, model.config._attn_implementation, torch.get_rng_state().tolist()

    if interrupted:
        model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(interrupt)
    before = state()
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            calibrate(model, tokenizer, tokens=512)
    else:
        calibrate(model, tokenizer, tokens=512, bits=3)
    assert state() == before


def test_refined_holds_no_more_for_more_tokens(model, tokenizer, monkeypatch):
    def held(thing):
        if isinstance(thing, torch.Tensor):
            return thing.untyped_storage().nbytes()
        parts = thing.values() if isinstance(thing, dict) else getattr(thing, "__dict__", {}).values()
        return sum(map(held, parts))

    sizes, lengths, add = [], [], RefinedMoments.add
    monkeypatch.setattr(RefinedMoments, "add", lambda self, seen: (add(self, seen), sizes.append(held(self))))
    with model.model.embed_tokens.register_forward_hook(lambda _, ids, rows: lengths.append(rows.shape[1])):
        profile = calibrate(model, tokenizer, tokens=4500)
    assert [length for length in lengths if length > 64] == [512, 2048, 2048, 404, 2048, 2048]
    assert profile.origin["tokens"] == 4500 and len(set(sizes)) == 1 and sizes[0] > 0


def test_offloaded_weights_give_the_same_profile(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path / "model")
    placement = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    placement |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    spread = type(model).from_pretrained(tmp_path / "model", device_map=placement, offload_folder=tmp_path / "disk")
    assert spread.model.layers[1].self_attn.o_proj.weight.is_meta
    assert _same(*(calibrate(one, tokenizer, tokens=512, bits=3) for one in (model, spread)))


@pytest.mark.parametrize("method", ["refined", "paper"])
def test_a_budget_goes_where_it_helps(tokenizer, method):
    """Layer 0's output is all but switched off, so its errors are large and harmless."""
    model = tiny_model().requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.mul_(1e-3)
    least = 2.5 if method == "refined" else 3.0
    with torch.inference_mode():
        profiles = [calibrate(model, tokenizer, method=method, tokens=512, bits=least + n) for n in (0, 1.2, 2)]
    widths = [[codec.mean_bits for *_, codec in profile.codecs()] for profile in profiles]
    assert widths == [[2, 2, 2, 2] if method == "paper" else [1, 1, 2, 4], [2, 2, 4, 4], [4, 4, 4, 4]]
    assert [profile.bits_per_element for profile in profiles] == [least, least + 1, least + 2]
    narrow, mixed, wide = _kls(model, tokenizer, *profiles)
    assert mixed < narrow / (5 if method == "paper" else 2) and mixed < 1.1 * wide


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5", "qwen3_moe", "gemma2"])
def test_a_budget_works_through_other_kinds_of_layer(tokenizer, family):
    assert calibrate(tiny_model(family), tokenizer, tokens=512, bits=3.5).bits_per_element == 3.5


def test_fitted_clips_beat_poor_ones_and_leave_given_ones(model, tokenizer):
    settings = {"method": "paper", "tokens": 1024, "value_clip": 0.9}
    fitted = calibrate(model, tokenizer, fit_clips=True, **settings)
    assert {layer.value.clip for layer in fitted.layers.values()} == {0.9}
    assert {layer.key.clip for layer in fitted.layers.values()} != {0.96}
    ours, published = _kls(model, tokenizer, fitted, fitted.with_settings(key_clip=0.96))
    assert ours < published


def test_the_baselines_are_as_documented():
    config = tiny_model(head_dim=128).config
    profiles = {name: baseline_profile(name, config) for name in ("naive", "quarot", "saw-int4", "turboquant")}
    assert [profile.bits_per_element for profile in profiles.values()] == [2.125, 2.25, 4.25, 3.125]
    vectors = torch.randn(2, 500, 128, generator=torch.Generator().manual_seed(0))
    vectors[..., 0] *= 12  # an outlier channel, which only `naive` does not spread
    errors = {
        name: float(rounding_errors(profile.layers[0].key, vectors).square().sum() / vectors.square().sum())
        for name, profile in profiles.items()
    }
    assert errors["naive"] > 3 * errors["quarot"] > 9 * errors["turboquant"] > 27 * errors["saw-int4"]
    assert errors["turboquant"] == pytest.approx(0.0345, rel=0.1)  # the Lloyd-Max error of a Gaussian


def test_an_upgrade_needs_only_eigenvalues_and_beats_paper(model, tokenizer, tmp_path):
    paper = calibrate(model, tokenizer, method="paper", tokens=1024)
    upgraded = upgrade(paper, model.config)
    upgraded.save(tmp_path / "profile")
    before, after = _kls(model, tokenizer, paper, upgraded)
    assert upgraded.method == "refined" and after < 0.8 * before
    with pytest.raises(OscarError, match="eigenvalues"):
        upgrade(random_profile(model, "minmax"), model.config)


def test_pieces_join_up_to_the_text_and_every_sequence_starts_as_a_prompt(tokenizer):
    text = "one two three " * 2000
    assert "".join(pieces(tokenizer, [text])) == text + "\n\n"
    assert sorted(pieces(tokenizer, [text], 1)) == sorted(pieces(tokenizer, [text]))

    chat = [{"role": "user", "content": text * 50}]  # the tokenizer must never see a huge one whole
    cut = list(pieces(tokenizer, [chat]))
    assert "".join(cut) == tokenizer.apply_chat_template(chat, tokenize=False) and max(map(len, cut)) <= 2**19

    class Prefixing:
        bos_token_id = 1

        def __call__(self, text, add_special_tokens=True, **_):
            return {"input_ids": [1] * add_special_tokens + [int(letter, 16) for letter in text]}

    found = [ids.tolist() for ids in sequences(Prefixing(), ["1234", "567", "89999"], 4, 11)]
    assert found == [[1, 2, 3, 4], [1, 5, 6, 7], [1, 8, 9]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": []}, "0 tokens"),
        ({"texts": "Hello."}, "8 tokens"),
        ({"texts": [3]}, "no text"),
        ({"texts": {"text": "a" * 600}}, "no text"),
        ({"method": "quarot"}, "needs no calibration"),
        ({"method": "best"}, "no method"),
        ({"tokens": 10}, "at least 512"),
        ({"group_size": 48}, "group size"),
        ({"bits": 1.4}, "take 1.5 here"),
        ({"bits": 2.5, "method": "paper"}, "take 3 here"),
        ({"bits": float("nan")}, "not a number"),
        ({"key_clip": 0.9}, "does not clip"),
        ({"fit_clips": True}, "does not clip"),
        ({"method": "paper", "value_clip": 0}, "out of range"),
        ({"seed": -1}, "seed"),
    ],
)
def test_wrong_arguments_are_refused(model, tokenizer, arguments, message):
    with pytest.raises(OscarError, match=message):
        calibrate(model, tokenizer, **arguments)


def test_a_folded_model_is_refused(tokenizer):
    model = tiny_model()
    OscarCache(model, random_profile(model), fold_values=True)
    with pytest.raises(OscarError, match="Load the model again"):
        calibrate(model, tokenizer)


def test_an_overflow_is_refused(tokenizer):
    model = tiny_model(dtype=torch.float16)
    model.model.layers[1].self_attn.k_proj.weight.data.mul_(1e5)
    with pytest.raises(OscarError, match=r"layer 1 overflows in torch\.float16"):
        calibrate(model, tokenizer, tokens=512)
