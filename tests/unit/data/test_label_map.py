from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_trainer.data.labels import LabelMap

VALUES = st.integers(0, 6)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(VALUES, VALUES), st.sets(VALUES))
def test_what_is_written_for_a_class_is_that_class_again_and_no_other(pairs, in_files):
    label_map = LabelMap(pairs)
    written = label_map.undo(range(7), in_files)
    assert len(set(written.values())) == len(written)
    for value in {label_map(each) for each in in_files}:
        assert label_map(written[value]) == value


def test_a_single_origin_comes_back_and_a_merged_class_keeps_a_value_that_is_free():
    assert LabelMap({255: 1}).undo([0, 1], [0, 255]) == {0: 0, 1: 255}
    assert LabelMap({4: 1, 5: 1}).undo([0, 1], [0, 4, 5]) == {0: 0, 1: 1}
    assert LabelMap({1: 2, 3: 2, 2: 1}).undo([0, 1, 2], [0, 1, 2, 3]) == {0: 0, 1: 2, 2: 1}
