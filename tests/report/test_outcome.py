import pytest

from onnxprune.cuts.resolution import ResolutionCuts, SetSize
from onnxprune.notes import EditList
from onnxprune.report.outcome import Outcome, Size


@pytest.mark.parametrize("is_resized", [False, True])
def test_a_table_of_the_board_holds_only_for_the_size_that_was_probed(is_resized):
    before, after = (Size(1, 1, 0, target_latency_ms=ms) for ms in (10, 5))
    outcome = Outcome("met", "", "", {}, before, after)
    if is_resized:
        outcome.notes.add(EditList.of(ResolutionCuts.listing, [SetSize("x", 32, 64, "input")]))
    assert "timings of the board" in outcome.frame_rate()
    assert ("estimated" in outcome.frame_rate()) == is_resized
