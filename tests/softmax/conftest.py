import pytest

from jdrop._softmax import chunks, linear


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 16 rows, so that tiny problems take several."""
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 16)
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", 0)
    linear._linear_softmax_loss.clear_cache()
    yield
    linear._linear_softmax_loss.clear_cache()
