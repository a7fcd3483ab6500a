"""Where Triton cannot run, the scripts take their plain path and say why."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fixed_scripts.common import triton_support


def triton(version, target=lambda: None):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=target))
    return SimpleNamespace(__version__=version, runtime=SimpleNamespace(driver=driver))


def no_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("module", "capability", "cuda", "usable", "said"),
    [
        (triton("3.10.0"), (9, 0), "13.0", True, ""),
        (triton("3.6.0"), (7, 5), "13.0", False, ""),
        (triton("3.6.0"), (9, 4), None, False, ""),
        (triton("3.5.1"), (9, 0), "13.0", False, "3.5.1 is older than 3.6"),
        (triton("3.6.0", no_compiler), (9, 0), "13.0", False, "C compiler"),
        (None, (9, 0), "13.0", False, "triton"),
    ],
)
def test_it_needs_a_recent_nvidia_gpu_and_a_triton_that_works(
    monkeypatch, caplog, module, capability, cuda, usable, said
):
    monkeypatch.setitem(sys.modules, "triton", module)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert triton_support.is_usable.__wrapped__(torch.device("cuda")) == usable
    assert said in caplog.text if said else not caplog.text
