"""Trains SwinPDE to caption videos, on an in-memory dataset."""

from datasets import Dataset
from sample_data import make_video_rows
from transformers import pipeline

from mapvl import MapvlTrainer, MapvlTrainingArguments


def main(max_steps: int = 800, row_count: int = 3000) -> None:
    # The columns are `video` and `caption`. A video is the path of a file, or its bytes.
    train_dataset = Dataset.from_list(make_video_rows("train", row_count))
    eval_dataset = Dataset.from_list(make_video_rows("validation", row_count // 20))

    args = MapvlTrainingArguments.from_recipe(
        "swinpde-tiny", task="caption", output_dir="runs/example-swinpde", overwrite=True, max_steps=max_steps
    )
    # SwinPDE has no pre-training, so `model=None` builds it from the recipe.
    trainer = MapvlTrainer(model=None, args=args, train_dataset=train_dataset, eval_dataset=eval_dataset)
    trainer.train()
    print(f"CIDEr: {trainer.evaluate()['eval_cider']:.1f}")

    # Each caption is conditioned on its own sample of the video's Gaussians.
    captioner = pipeline(model=args.output_dir, trust_remote_code=True)
    row = eval_dataset[0]
    for answer in captioner(row["video"], num_captions=3):
        print(f"caption: {answer['generated_text']}")
    print(f"reference: {row['caption']}")


if __name__ == "__main__":
    main()
