"""Fine-tunes a pre-trained MAP for visual question answering, on an in-memory dataset."""

from datasets import Dataset
from sample_data import make_question_rows
from transformers import pipeline

from mapvl import MapvlTrainer, MapvlTrainingArguments


def main(max_steps: int = 300, row_count: int = 6000) -> None:
    # The columns are `image`, `question` and `answer`.
    train_dataset = Dataset.from_list(make_question_rows("train", row_count))
    eval_dataset = Dataset.from_list(make_question_rows("validation", row_count // 20))

    args = MapvlTrainingArguments.from_recipe(
        "map-tiny", task="vqa", output_dir="runs/example-map", overwrite=True, max_steps=max_steps
    )
    trainer = MapvlTrainer(model="runs/quickstart", args=args, train_dataset=train_dataset, eval_dataset=eval_dataset)
    trainer.train()
    print(f"accuracy: {trainer.evaluate()['eval_accuracy']:.1f}")

    # The output directory is a complete checkpoint, with a calibration.
    vqa = pipeline(model=args.output_dir, trust_remote_code=True)
    row = eval_dataset[0]
    best = vqa(row["image"], row["question"])[0]
    print(f"{row['question']} {best['answer']} (confidence: {best['confidence']}, reference: {row['answer']})")


if __name__ == "__main__":
    main()
