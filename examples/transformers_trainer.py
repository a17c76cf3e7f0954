"""Continues MAP's pre-training with Transformers' own `Trainer`."""

from datasets import Dataset
from sample_data import make_caption_rows
from transformers import Trainer, TrainingArguments

from mapvl import MapvlDataCollator
from mapvl.modeling import MapForPreTraining
from mapvl.processing import MapProcessor


def main(max_steps: int = 100, row_count: int = 2000) -> None:
    model = MapForPreTraining.from_pretrained("runs/quickstart")
    processor = MapProcessor.from_pretrained("runs/quickstart")

    args = TrainingArguments(
        output_dir="runs/example-trainer",
        max_steps=max_steps,
        per_device_train_batch_size=32,
        learning_rate=1e-4,
        remove_unused_columns=False,  # The collator needs the `image` and `caption` columns.
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=Dataset.from_list(make_caption_rows("train", row_count)),
        eval_dataset=Dataset.from_list(make_caption_rows("validation", row_count // 20)),
        data_collator=MapvlDataCollator(processor, model),
        processing_class=processor,
    )
    trainer.train()
    print(f"loss: {trainer.evaluate()['eval_loss']:.2f}")
    trainer.save_model()  # Unlike `MapvlTrainer`, it fits no calibration.


if __name__ == "__main__":
    main()
