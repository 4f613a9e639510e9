"""The run that made checkpoint-2 and smartpad_report.json at commit c4b5e7c."""

from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.models import build_model, build_tokenizer

SHAPE = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def build_trainer(folder):
    rows = [[3 + (7 * row + 5 * at) % 29 for at in range(4 + 11 * row % 37)] for row in range(30)]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        max_steps=5,
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = build_model(vocab_size=32, num_key_value_heads=2, **SHAPE)
    data = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows]
    return Trainer(model, arguments, DataCollatorForSeq2Seq(build_tokenizer(["a"])), data)
