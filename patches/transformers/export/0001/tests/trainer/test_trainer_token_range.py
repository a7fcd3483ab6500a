import tempfile
import unittest

from transformers import BertConfig, TrainingArguments, is_torch_available
from transformers.testing_utils import require_accelerate, require_torch

if is_torch_available():
    from transformers import BertForSequenceClassification, Trainer


@require_torch
@require_accelerate
class TrainerTokenRangeTest(unittest.TestCase):
    def get_trainer(self, input_ids: list[int], label: int = 0) -> "Trainer":
        config = BertConfig(
            vocab_size=16,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
        )
        tmp_dir = tempfile.TemporaryDirectory()
        self.addCleanup(tmp_dir.cleanup)
        # On a GPU, a regression would kill the CUDA context of every later test.
        args = TrainingArguments(tmp_dir.name, max_steps=1, use_cpu=True, report_to="none")
        dataset = [{"input_ids": input_ids, "labels": label}]
        model = BertForSequenceClassification(config)
        return Trainer(model, args, train_dataset=dataset, eval_dataset=dataset)

    def test_id_beyond_the_embedding_table(self) -> None:
        with self.assertRaisesRegex(ValueError, r"input_ids\[0, 2\].* is 16.* has 16 rows"):
            self.get_trainer([1, 2, 16]).train()

    def test_label_beyond_the_classes(self) -> None:
        with self.assertRaisesRegex(ValueError, r"labels\[0\].* is 2"):
            self.get_trainer([1, 2, 3], label=2).evaluate()

    def test_last_id_trains(self) -> None:
        self.assertEqual(self.get_trainer([1, 2, 15]).train().global_step, 1)
