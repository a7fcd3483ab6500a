import unittest

from transformers import EsmConfig, is_torch_available
from transformers.testing_utils import require_torch

if is_torch_available():
    import torch
    from transformers import EsmForMaskedLM


@require_torch
class EsmHeadBiasTest(unittest.TestCase):
    def test_resize_token_embeddings_resizes_the_bias(self) -> None:
        config = EsmConfig(
            vocab_size=16,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
            pad_token_id=1,
        )
        model = EsmForMaskedLM(config)
        bias = torch.nn.init.normal_(model.lm_head.bias).detach().clone()

        model.resize_token_embeddings(17)

        self.assertEqual(model(torch.tensor([[0, 16]])).logits.shape, (1, 2, 17))
        torch.testing.assert_close(model.lm_head.bias[:16], bias)
