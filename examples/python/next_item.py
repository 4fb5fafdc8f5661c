"""Trains a recommender that predicts a user's next film, on a GPU if there is one, from MovieLens' `ratings.csv`.

To run it with PyTorch's own table, change the two lines that import hotrow to `from torch.nn import Embedding` and
`from torch.optim import Adagrad`.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

import torch
from hotrow.torch.nn import Embedding
from hotrow.torch.optim import Adagrad
from torch import Tensor, nn

WIDTH, LENGTH, USERS_A_BATCH, NEGATIVES = 32, 50, 32, 256
PADDING = 0


def read_histories(path: Path) -> list[list[int]]:
    """Each user's films, oldest first, numbered from 1. The file has a header, and then user, film, rating and time."""
    ratings: dict[str, list[tuple[int, str]]] = defaultdict(list)
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.reader(file)
        if len(header := next(rows, [])) != 4 or header[3].strip().isdigit():
            raise ValueError("it must start with a header of four columns: user, film, rating and time")
        for row in filter(any, rows):
            if len(row) != 4 or not row[3].strip().isdigit():
                raise ValueError(f"line {rows.line_num} must have a user, a film, a rating and a time in whole seconds")
            ratings[row[0].strip()].append((int(row[3]), row[1].strip()))
    numbers: dict[str, int] = {}
    histories = (sorted(ratings[user]) for user in sorted(ratings) if len(ratings[user]) >= 3)
    return [[numbers.setdefault(film, len(numbers) + 1) for _, film in history] for history in histories]


def padded(sequences: list[list[int]]) -> Tensor:
    """A row for each sequence of at most `LENGTH + 1` films, with padding in front."""
    return torch.tensor([[PADDING] * (LENGTH + 1 - len(films)) + films for films in sequences])


class NextItem(nn.Module):
    def __init__(self, films: int) -> None:
        super().__init__()
        weights = torch.cat([torch.zeros(1, WIDTH), 0.1 * torch.randn(films, WIDTH)])
        self.films = Embedding.from_pretrained(weights, freeze=False, padding_idx=PADDING, sparse=True)
        self.taste = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, sequences: Tensor, negatives: Tensor) -> Tensor:
        """After each film but the last, the score of the film that followed, and then the score of each negative."""
        rows = self.films(sequences)
        taste, _ = self.taste(rows[:, :-1])
        return torch.cat([(taste * rows[:, 1:]).sum(2, keepdim=True), taste @ self.films(negatives).T], 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    try:
        histories = read_histories(arguments.ratings)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"cannot read {arguments.ratings}: {error}")
    if not histories:
        sys.exit(f"no user in {arguments.ratings} has rated three films")

    torch.manual_seed(0)
    device, films = torch.device("cuda" if torch.cuda.is_available() else "cpu"), max(map(max, histories))
    # Each user's last film is held out.
    windows = (each[max(end - LENGTH - 1, 0) : end] for each in histories for end in range(len(each) - 1, 1, -LENGTH))
    training, held_out = padded(list(windows)).to(device), padded([each[-LENGTH - 1 :] for each in histories]).to(device)
    model = NextItem(films).to(device)
    optimizers = Adagrad(model.films.parameters(), lr=0.1, eps=1e-6), torch.optim.Adam(model.taste.parameters(), lr=0.01)
    for epoch in range(arguments.epochs):
        losses = []
        for batch in training[torch.randperm(len(training))].split(USERS_A_BATCH):
            scores = model(batch, torch.randint(1, films + 1, (NEGATIVES,)).to(device))
            is_real = batch[:, :-1] != PADDING
            loss = -(scores.log_softmax(2)[..., 0] * is_real).sum() / is_real.sum()
            model.zero_grad()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(loss.detach())
        with torch.no_grad():
            negatives = torch.randint(1, films + 1, (100,)).to(device)
            last = torch.cat([model(batch, negatives)[:, -1] for batch in held_out.split(USERS_A_BATCH)])
        hits = ((last[:, 1:] > last[:, :1]).sum(1) < 10).float().mean()
        print(f"epoch {epoch} loss {torch.stack(losses).mean():.6f} in the top 10 of 101 films {hits:.3f}")


if __name__ == "__main__":
    main()
