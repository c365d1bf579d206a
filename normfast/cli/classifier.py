"""`normfast classifier`."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from normfast.cli.terminal import DeviceOption, say

app = Typer(help="Sentence classifiers, for use as rewards.", no_args_is_help=True)


@app.command()
def train(
    data: Annotated[list[Path], Option(help="JSONL or CSV with text and label (1 = acceptable).")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    eval_data: Annotated[list[Path] | None, Option(help="Labelled files to measure on.")] = None,
    encoder: Annotated[str, Option(help="A hub name or folder.")] = "FacebookAI/roberta-base",
    lora_rank: Annotated[int, Option(help="0 trains the whole encoder.")] = 8,
    epochs: int = 1,
    batch_size: int = 32,
    learning_rate: Annotated[float | None, Option(help="5e-4, or 1e-4 with no LoRA.")] = None,
    seed: int = 0,
    device: DeviceOption = None,
) -> None:
    """Train a classifier of acceptable sentences."""
    from normfast.train.classifier import train_classifier

    accuracies = train_classifier(
        data,
        output_dir,
        eval_data=eval_data or (),
        encoder=encoder,
        lora_rank=lora_rank,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
    )
    say(f"Saved {output_dir}")
    for path, accuracy in accuracies.items():
        say(f"Accuracy on {path}: {accuracy:.1%}")
