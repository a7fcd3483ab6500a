"""The fused path against DotProductAttention's own, which `attention_backend=unfused` keeps."""

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.fusions import fused_softmax
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig

LENGTH, BATCH, HEADS, WIDTH = 32, 2, 4, 32


def attention(kind="causal", dropout=0.0, **settings):
    config = TransformerConfig(
        num_layers=3,
        hidden_size=HEADS * WIDTH,
        num_attention_heads=HEADS,
        attention_dropout=dropout,
        cuda_graph_scope=[],
        **settings,
    )
    return DotProductAttention(config, 3, AttnMaskType[kind], "self")


def inputs(device, queries=LENGTH, groups=HEADS, dtype=torch.float32):
    shapes = [(queries, BATCH, HEADS, WIDTH), *[(LENGTH, BATCH, groups, WIDTH)] * 2]
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def run(module, tensors, mask):
    """The output, the gradients, and whether the scores were computed."""
    calls, softmax = [], module.scale_mask_softmax.forward
    module.scale_mask_softmax.forward = lambda *args: calls.append(1) or softmax(*args)
    output = module(*tensors, mask)
    return (output, *torch.autograd.grad(output.sin().sum(), tensors)), bool(calls)


def future(queries=LENGTH):
    return torch.ones(1, 1, queries, LENGTH, dtype=torch.bool).triu(1)


def with_blind_row():
    mask = torch.rand(BATCH, 1, LENGTH, LENGTH) < 0.3
    mask[0, 0, 5] = True
    return mask


FUSED = {
    "causal": {},
    "causal mask given": {"mask": future},
    "documents kept apart": {"mask": lambda: future() | future().mT.tril(-8)},
    "padding": {"kind": "padding", "mask": lambda: torch.rand(BATCH, 1, 1, LENGTH) < 0.3},
    "wholly masked row": {"kind": "padding", "mask": with_blind_row},
    "no mask": {"kind": "no_mask"},
    "cross attention": {"kind": "padding", "queries": 8, "mask": lambda: future(8)},
    "one query": {"queries": 1},
    "grouped queries": {"num_query_groups": 2},
    "layer scaling": {"apply_query_key_layer_scaling": True},
}


@pytest.mark.parametrize("name", FUSED)
def test_outputs_and_gradients_match(megatron_device, name):
    settings = dict(FUSED[name])
    mask = settings.pop("mask")().to(megatron_device) if "mask" in settings else None
    groups = settings.get("num_query_groups", HEADS)
    tensors = inputs(megatron_device, settings.pop("queries", LENGTH), groups)
    expected, unfused = run(
        attention(attention_backend=AttnBackend.unfused, **settings), tensors, mask
    )
    actual, stored_scores = run(attention(**settings), tensors, mask)
    assert (unfused, stored_scores) == (True, False)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("mask", [future, with_blind_row])
def test_half_precision_is_no_further_from_the_truth(megatron_device, precision, mask):
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    tensors, mask = inputs(megatron_device, dtype=dtype), mask().to(megatron_device)
    unfused = {"attention_backend": AttnBackend.unfused}
    truth, _ = run(attention(**unfused), [tensor.float() for tensor in tensors], mask)

    def error(**settings):
        results, _ = run(attention(**{precision: True}, **settings), tensors, mask)
        return sum((a - b).norm() for a, b in zip(results, truth, strict=True))

    assert error() < 1.5 * error(**unfused)


def test_a_mask_that_is_changed_in_place_is_read_again(megatron_device):
    tensors, mask = inputs(megatron_device), future().to(megatron_device)
    attention()(*tensors, mask)
    mask[..., 1:, 0] = True
    expected = attention(attention_backend=AttnBackend.unfused)(*tensors, mask)
    torch.testing.assert_close(attention()(*tensors, mask), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"softmax_type": "off-by-one"}, {"window_size": (4, 0)}, {"deterministic_mode": True}],
    ids=str,
)
def test_what_would_differ_takes_the_original_path(megatron_device, settings, monkeypatch):
    if megatron_device == "cpu":
        monkeypatch.setattr(fused_softmax, "get_sliding_window_causal_mask", lambda *_: future())
    assert run(attention(**settings), inputs(megatron_device), None)[1]


def test_what_the_original_refuses_is_still_refused(megatron_device):
    with pytest.raises(AssertionError, match="only for self attention"):
        attention()(*inputs(megatron_device, queries=8), None)
    with pytest.raises(RuntimeError, match=r"(?i)bool"):
        attention()(*inputs(megatron_device), future().float().to(megatron_device))


def test_a_hook_still_sees_the_probabilities(megatron_device):
    module, seen = attention(), []
    module.attention_dropout.register_forward_hook(lambda _, args, __: seen.append(args[0].shape))
    module(*inputs(megatron_device), None)
    assert seen == [(BATCH, HEADS, LENGTH, LENGTH)]


def probabilities(module, device, dtype=torch.float32):
    """With equal scores and the identity as values, the output is the probabilities."""
    query = torch.zeros(LENGTH, 16, HEADS, WIDTH, device=device, dtype=dtype)
    value = torch.eye(LENGTH, device=device, dtype=dtype)[:, None, None].expand_as(query)
    return module(query, query, value.contiguous(), None) * LENGTH


def test_dropout_keeps_its_rate_and_scale_and_is_off_in_evaluation(megatron_device):
    module = attention("no_mask", dropout=0.25)
    dtype = torch.float16 if megatron_device == "cuda" else torch.float32
    kept = probabilities(module, megatron_device, dtype)
    assert (kept == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert kept[kept != 0].unique().tolist() == pytest.approx([4 / 3], rel=0.01)
    assert probabilities(module.eval(), megatron_device).unique().tolist() == pytest.approx([1])


@pytest.mark.gpu
@pytest.mark.parametrize("megatron_device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
class TestTheGenerators:
    def test_dropout_draws_from_the_tensor_parallel_stream(self, megatron_device, dtype):
        def dropped(rank):
            tensor_parallel.model_parallel_cuda_manual_seed(0, tp_rank=rank)
            shared = torch.cuda.get_rng_state()
            module = attention("no_mask", dropout=0.5)
            first, second = (probabilities(module, "cuda", dtype) for _ in range(2))
            assert torch.equal(shared, torch.cuda.get_rng_state())
            assert not torch.equal(first, second)
            return first

        assert torch.equal(dropped(0), dropped(0))
        assert not torch.equal(dropped(0), dropped(1))

    def test_recomputation_drops_the_same_elements(self, megatron_device, dtype):
        module, tensors = attention(dropout=0.5), inputs("cuda", dtype=dtype)

        def gradients(forward):
            tensor_parallel.model_parallel_cuda_manual_seed(0)
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            output = forward(*leaves, None)
            module(*tensors, None)  # a later layer moves the generator on
            output.sin().sum().backward()
            return [leaf.grad for leaf in leaves]

        recomputed = gradients(lambda *args: tensor_parallel.checkpoint(module, False, *args))
        torch.testing.assert_close(recomputed, gradients(module), atol=2e-3, rtol=2e-3)
