import pytest

from book import lessons, runs


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_one_bit_lesson_runs_on_gpus():
    lesson = lessons.find()[2]
    notebook = lessons.read(lesson)
    start = next(cell for cell in notebook.cells if "= collab.start(" in cell.source)
    start.source += "\nassert cluster.device == 'cuda'"
    runs.execute(notebook, lesson)
    assert lessons.pictures(lesson, notebook)
