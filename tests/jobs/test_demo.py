import re
import runpy
from pathlib import Path


def test_prints_held_out_sentences_with_spaces_put_in(capsys):
    demo = runpy.run_path(str(Path(__file__).parents[2] / "jobs" / "demo.py"))
    rows = demo["sentences"]()
    assert len({row["text"] for row in rows}) == len(rows) > 1000
    demo["main"](rows[:400], workers=0)
    shown = re.findall(r"    (\w+)\n -> (.+)", capsys.readouterr().out)
    assert len(shown) == 6 and all(spaced.replace(" ", "") == text for text, spaced in shown)
    assert not {text for text, _ in shown} & {row["text"] for row in rows[300:]}
