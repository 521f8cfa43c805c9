"""An ordinary fine-tuning script, which names no backend. Takes a folder and `compile` or not."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

folder, how = sys.argv[1:]
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, 20000, (6, 13))]
arguments = TrainingArguments(
    folder,
    per_device_train_batch_size=2,
    num_train_epochs=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    torch_compile=how == "compile",
)
loss = Trainer(model, arguments, train_dataset=rows).train().training_loss
torch.save((loss, model.state_dict()), f"{folder}/{how}.pt")
