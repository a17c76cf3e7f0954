"""Trains UniVL to caption images, on an in-memory dataset and with a callback."""

from typing import Any

from datasets import Dataset
from sample_data import make_caption_rows
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, pipeline

from mapvl import MapvlTrainer, MapvlTrainingArguments


class PrintStepCount(TrainerCallback):
    """Callbacks are those of Transformers' `Trainer`."""

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        print(f"trained for {state.global_step} steps")


def main(checkpoint: str | None = None, max_steps: int = 400, row_count: int = 6000) -> None:
    """Fine-tunes `checkpoint`, such as `runs/univl-tiny`. Without one, the run starts from the recipe's towers."""
    # The columns are `image` and `caption`.
    train_dataset = Dataset.from_list(make_caption_rows("train", row_count))
    eval_dataset = Dataset.from_list(make_caption_rows("validation", row_count // 20))

    args = MapvlTrainingArguments.from_recipe(
        "univl-tiny", task="caption", output_dir="runs/example-univl", overwrite=True, max_steps=max_steps
    )
    trainer = MapvlTrainer(
        model=checkpoint,
        args=args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        callbacks=[PrintStepCount()],
    )
    trainer.train()
    print(f"CIDEr: {trainer.evaluate()['eval_cider']:.1f}")

    captioner = pipeline(model=args.output_dir, trust_remote_code=True)
    row = eval_dataset[0]
    print(f"caption: {captioner(row['image'])[0]['generated_text']}\nreference: {row['caption']}")


if __name__ == "__main__":
    main()
