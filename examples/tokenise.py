"""Tokenise in the workers with SentencePiece, and cap each batch's tokens. Needs the sentencepiece package.

python examples/tokenise.py shards/train bpe.model
"""

import argparse

import numpy as np
import sentencepiece

import streamload


class Tokenise:
    """A per-sample transform. Its array arrives padded with zeros as `tokens`, with `tokens_lens`.

    With `alternatives` above 1, which needs a unigram model, it draws one of that many best segmentations.
    SentencePiece's own sampling is not repeatable, while a draw from `rng` is, also after a resume.
    """

    def __init__(self, model, alternatives=1):
        self.pieces = sentencepiece.SentencePieceProcessor(model_file=model)
        self.alternatives = alternatives

    def segmentations(self, text):
        if self.alternatives > 1:
            return self.pieces.nbest_encode(text, nbest_size=self.alternatives)
        return [self.pieces.encode(text)]

    def count(self, text):
        """For the planner, which must know the most tokens that a text can get."""
        return max(map(len, self.segmentations(text)))

    def __call__(self, sample, rng):
        choices = self.segmentations(sample["text"])
        return sample | {"tokens": np.array(choices[rng.integers(len(choices))], np.int64)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("model", help="a SentencePiece model")
    parser.add_argument("--alternatives", type=int, default=1)
    parser.add_argument("--max-duration", type=float, default=100)
    parser.add_argument("--max-tokens", type=int, default=500)
    args = parser.parse_args(arguments)

    tokenise = Tokenise(args.model, args.alternatives)
    dataset = streamload.ShardDataset(
        args.shards,
        max_duration=args.max_duration,
        max_tokens=args.max_tokens,
        count_tokens=tokenise.count,
        transforms=[tokenise],
    )
    loader = streamload.Loader(dataset, num_workers=2)
    for batch in loader:
        first = batch["tokens"][0, : batch["tokens_lens"][0]].tolist()
        print(tuple(batch["tokens"].shape), batch["id"][0], *tokenise.pieces.id_to_piece(first))
    return loader


if __name__ == "__main__":
    main()
