"""An id or label that is out of range is named, with its module and the table's size."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from guarded import CLASSES, ROWS, Tagger, batch, loss_of
from trainmend.guard import OutOfRangeError, last_words, mirrors


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.ones(7, 2))

    def forward(self, ids):
        return functional.embedding(ids, self.rows * 1)


TABLES = {
    "plain": lambda: nn.Embedding(7, 2),
    "sparse": lambda: nn.Embedding(7, 2, sparse=True),
    "renormed": lambda: nn.Embedding(7, 2, max_norm=1),
    "frozen": lambda: nn.Embedding.from_pretrained(torch.ones(7, 2)),
    "bag": lambda: nn.EmbeddingBag(7, 2),
    "frozen bag": lambda: nn.EmbeddingBag.from_pretrained(torch.ones(7, 2), mode="max"),
    "subclass": lambda: Scaled(7, 2),
    "functional": Functional,
}


@pytest.mark.parametrize("value", [7, -1, 2**31 - 1])
@pytest.mark.parametrize("kind", TABLES)
def test_any_kind_of_table_refuses_an_id_beyond_it(watch, kind, value):
    model = nn.ModuleDict({"other": nn.Embedding(7, 2), "table": TABLES[kind]()})
    watch(model)
    for dtype in (torch.int64, torch.int32):
        model.table(torch.tensor([[0, 6]], dtype=dtype))
        with pytest.raises(IndexError, match=rf"id {value} .* of table \(\w+\), which has 7 rows"):
            model.table(torch.tensor([[3, value]], dtype=dtype))


@pytest.mark.parametrize("value", [CLASSES, -1])
@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, labels: functional.cross_entropy(scores, labels),
        lambda scores, labels: functional.cross_entropy(scores, labels, label_smoothing=0.1),
        lambda scores, labels: functional.nll_loss(scores.T[None], labels[None], reduction="none"),
        lambda scores, labels: functional.multi_margin_loss(scores, labels),
    ],
)
def test_a_label_beyond_the_classes_is_refused_in_the_loop_too(watch, loss, value):
    watch(model := Tagger())
    scores = model(batch()[0])[0]
    loss(scores, torch.tensor([0, 1, CLASSES - 1]))
    with pytest.raises(OutOfRangeError, match=rf"label {value} .* 5 classes that head \(Linear\)"):
        loss(scores, torch.tensor([0, 1, value]))


def test_only_the_losss_own_ignore_index_is_let_through(watch):
    watch(model := nn.ModuleDict({"loss": nn.CrossEntropyLoss(ignore_index=255)}))
    for dtype in (torch.int64, torch.uint8):
        model.loss(torch.ones(2, 3), torch.tensor([2, 255], dtype=dtype))
    functional.cross_entropy(torch.ones(2, 3), torch.full((2, 3), 1 / 3))
    with pytest.raises(OutOfRangeError, match=r"label -100 .* in loss \(CrossEntropyLoss\)"):
        model.loss(torch.ones(2, 3), torch.tensor([255, -100]))


def test_a_table_is_judged_by_its_present_size(watch):
    watch(model := Tagger())
    ids = torch.tensor([[ROWS]])
    with pytest.raises(OutOfRangeError, match=f"at least {ROWS + 1} rows"):
        model(ids)
    model.words = nn.Embedding(ROWS + 1, 8)
    assert model(ids).isfinite().all()


def test_a_compiled_model_names_the_table_too(watch):
    watch(model := Tagger())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.raises(OutOfRangeError, match=rf"id {ROWS} .* of words \(Embedding\),"):
        compiled(torch.tensor([[1, ROWS]]))


def test_removing_the_last_guard_gives_torch_its_own_error_back(watch):
    hook, model, ids = sys.excepthook, Tagger(), torch.tensor([[ROWS]])
    first, second = watch(model), watch(other := Tagger())
    first.remove()
    first.remove()
    with pytest.raises(OutOfRangeError):
        other(ids)
    second.remove()
    with pytest.raises(IndexError, match=r"^index out of range in self"):
        model(ids)
    assert sys.excepthook is hook


def test_a_failure_of_the_guard_costs_one_line_and_not_the_run(
    watch, mirrored, monkeypatch, capsys
):
    watch(model := Tagger())
    monkeypatch.setattr(mirrors, "note", lambda *_: 1 / 0)
    monkeypatch.setattr("trainmend.guard.errors._told", set())
    assert loss_of(model, *batch()).isfinite()
    assert capsys.readouterr().err.count("skipped the check of ids and labels") == 1


def test_the_mirrors_explain_an_error_after_the_event(watch, mirrored, monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "excepthook", lambda *error: printed.append(error[1]))
    watch(model := Tagger())
    with torch.inference_mode():
        loss_of(model, *batch())
    loss_of(model, *batch())
    sys.excepthook(KeyError, unrelated := KeyError(), None)
    with pytest.raises(IndexError, match="in self") as bare:
        model(torch.tensor([[1, 40]]))
    sys.excepthook(bare.type, bare.value, bare.tb)
    assert printed[0] is unrelated and printed[1].__cause__ is bare.value
    assert "id 40 is out of range for the embedding table of words (Embedding)" in str(printed[1])


@pytest.mark.parametrize("count", [1, 1024, 1025, 5000])
def test_a_mirror_of_any_size_holds_the_bad_label_and_not_the_ignored(watch, mirrored, count):
    scores, labels = torch.randn(count, 5), torch.full((count,), -100)
    with watch(model := Tagger()):
        torch.nn.functional.cross_entropy(scores, labels)
    labels[-1] = 7
    with pytest.raises(OutOfRangeError, match=r"label 7 .* 5 classes"), watch(model):
        torch.nn.functional.cross_entropy(scores, labels)


def test_a_with_block_and_a_loop_that_catches_get_the_explanation(watch, mirrored, capsys):
    model, (ids, labels) = Tagger(), batch()
    labels[2, 2] = -1
    with pytest.raises(OutOfRangeError, match=r"label -1 .* 5 classes"), watch(model):
        loss_of(model, ids, labels)
    with pytest.raises(IndexError, match="Target -1"):
        watch(model)
        loss_of(model, ids, labels)
    last_words._tell()
    assert "OutOfRangeError: label -1" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_the_gpu_the_check_never_waits(watch):
    watch(model := Tagger().cuda())
    data = batch("cuda")
    loss_of(model, *data)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_of(model, *data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    highest = {mirror.max().item() for mirror in mirrors._mirrors.values()}
    assert {ROWS - 1, CLASSES - 1} <= highest


@pytest.mark.parametrize("arguments", [("model",), (Tagger(), "optimizer")])
def test_the_wrong_kind_of_argument_is_refused(watch, arguments):
    with pytest.raises(TypeError, match="not str"):
        watch(*arguments)
