"""Run options that suit the size of the training data."""

import math

_FEWEST_ROWS_A_STEP, _FEWEST_STEPS_AN_EPOCH = 16, 4


def run_defaults(tokens: int, *, rows: int | None = None) -> dict[str, int]:
    """`epochs` and `batch_tokens` for so many training tokens. Give `rows` if a row has only one target."""
    tokens = max(tokens, 1)
    batch_tokens = min(2 ** round(math.log2(2 * math.sqrt(tokens))), 16384)
    if rows:
        batch_tokens = max(batch_tokens, tokens // max(rows // _FEWEST_ROWS_A_STEP, _FEWEST_STEPS_AN_EPOCH))
    epochs = min(max(round(15 * (200_000 / tokens) ** 0.3), 1), 60)
    return {"epochs": epochs, "batch_tokens": batch_tokens}
