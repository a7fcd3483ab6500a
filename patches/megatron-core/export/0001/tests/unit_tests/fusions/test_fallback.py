import subprocess
import sys

# A process of its own, since megatron.core looks for the extensions when it is imported.
WITHOUT_KERNELS = """
import sys
import torch

for name in ("scaled_masked_softmax_cuda", "fused_layer_norm_cuda"):
    sys.modules[name] = None

from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 2, 32, 32, device=device)
"""


def run_without_kernels(code: str) -> str:
    command = [sys.executable, "-c", WITHOUT_KERNELS + code]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stderr


class TestFallback:
    def test_softmax(self) -> None:
        log = run_without_kernels("""
softmax = FusedScaleMaskSoftmax(False, True, AttnMaskType.padding, True, None, True, None)
for _ in range(2):
    torch.testing.assert_close(softmax(x.bfloat16(), None), x.bfloat16().softmax(-1))
""")
        assert log.count("fused softmax falls back") == 1

    def test_layer_norm(self) -> None:
        log = run_without_kernels("""
config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=2)
norm = FusedLayerNorm(config, 32).to(device)
torch.testing.assert_close(norm(x), torch.nn.functional.layer_norm(x, (32,)))
""")
        assert log.count("fused layer norm falls back") == 1
