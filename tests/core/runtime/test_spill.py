import numpy as np
import psutil
import pyarrow as pa
import pytest

from leaffold import LeaffoldError
from leaffold.core.data import values
from leaffold.core.runtime import spill
from leaffold.core.runtime.communicator import Communicator
from leaffold.core.text.char_table import build_char_table
from leaffold.core.text.tfidf import Tokenizer, fit_tfidf


@pytest.mark.parametrize("seed", range(5))
def test_rows_come_back_from_disk_as_arrow_would_give_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(1, 200))
    table = pa.table(
        {
            "text": pa.array(rng.choice(np.array([None, "", "é", "two words"]), row_count), pa.string()),
            "nothing": pa.nulls(row_count, pa.string()),
            "number": pa.array(rng.random(row_count), mask=rng.random(row_count) < 0.3),
            "list": [[1.5] * length for length in rng.integers(0, 3, row_count)],
        }
    )
    indices = rng.integers(0, row_count, row_count * (seed % 3))
    with spill.spill_to(str(tmp_path)):
        assert spill.store_batches([]) is None
        taken = spill.take_rows(spill.store_batches(table.to_batches(7)), indices)
    assert taken.to_pydict() == table.take(indices).to_pydict()
    assert values.to_texts(taken["text"][1:]).to_pylist() == [text or "" for text in taken["text"].to_pylist()[1:]]
    assert list(tmp_path.iterdir()) == []


def test_spilled_matrix_is_memory_mapped_and_unchanged(tmp_path):
    table = pa.table({"text": ["red fox", None, "red red hen"] * 50})

    def build_matrix():
        tokenizer = Tokenizer(build_char_table(), 0, False, 1, 2, 12)
        return fit_tfidf(table, "text", tokenizer, Communicator(), sublinear=True, min_df=1, max_terms=100)[1]

    with spill.spill_to(str(tmp_path)):
        spilled = build_matrix()
    assert sum(str(tmp_path) in region.path for region in psutil.Process().memory_maps()) >= 2
    assert (spilled.to_scipy() != build_matrix().to_scipy()).nnz == 0


def test_error_names_an_unwritable_spill_directory(tmp_path):
    with spill.spill_to(str(tmp_path / "gone")), pytest.raises(LeaffoldError, match=r"gone.*spark\.local\.dir"):
        spill.allocate(10, np.float32)
